#include "options.h"
#include "../model-wire/fabric.h"
#include "base/text.h"
#include "base/types.h"
#include "fatal.h"
#include "library.h"
#include "variant.h"
#include "workload.h"
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MOST_BYTES ((size_t)1 << 46)
enum { MOST_REPEATS = 1 << 24, MOST_BEHIND_MS = 10000 };

const char *const launch_names[] = {"eager", "graph"};
const char *const op_names[] = {"sum", "prod", "max", "min", "avg"};
const char *const short_type_names[] = {"int8", "uint8", "int32",  "uint32",   "int64",  "uint64",
                                        "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"};

static const char usage[] =
    "Times and checks a collective, on GPUs if there are any, else on host memory.\n"
    "Sizes are such as 8, 64K, 1.5G or 2GiB. A LIST is separated by commas, or is 'all'.\n\n"
    "Ranks (under mpirun, its processes)\n"
    "      --ranks N          start N processes; needs no MPI\n"
    "  -t, --nthreads N       threads in each process (1)\n"
    "  -g, --ngpus N          ranks driven by each thread (1)\n"
    "      --hosts N          the processes pose as N hosts\n"
    "      --model-wire N     the same, joined by modelled 400G NICs, one for each rank\n"
    "      --memory KIND      gpu or host\n"
    "Work\n"
    "  -b, --minbytes SIZE    first size (32M)\n"
    "  -e, --maxbytes SIZE    last size (32M)\n"
    "  -i, --stepbytes SIZE   add this between sizes (1M)\n"
    "  -f, --stepfactor N     or multiply by this\n"
    "      --sizes SIZE,...   or use exactly these\n"
    "      --collectives LIST allreduce allgather reducescatter broadcast reduce alltoall\n"
    "                         sendrecv (the program's own)\n"
    "  -d, --datatype LIST    int8 uint8 int32 uint32 int64 uint64 half float double bfloat16\n"
    "                         f8e4m3 f8e5m2 (float)\n"
    "  -o, --op LIST          sum prod max min avg (sum)\n"
    "  -r, --root N|all       root of broadcast and reduce (0)\n"
    "      --placement LIST   out, in (both; out when comparing)\n"
    "  -R, --local_register N if N is not 0, register the buffers\n"
    "  -u, --offset N         misalign the buffers by N elements (--unalign too)\n"
    "Timing\n"
    "  -n, --iters N          calls in a batch, or in a graph (as many as fit the budget)\n"
    "      --budget MS        time for the five batches behind one figure (10)\n"
    "  -N, --run_cycles N     go through the sizes N times; 0 for ever (1)\n"
    "  -z, --blocking N       wait after each call; with 1 or 3, for all ranks (0)\n"
    "  -w, --warmup_iters N   untimed calls first (1)\n"
    "  -c, --check N          checked calls on fresh inputs for each figure (1)\n"
    "  -G, --cudagraph N      capture the calls in a graph; a batch replays it N times\n"
    "      --launch LIST      eager, graph (eager)\n"
    "      --behind MS        time single calls, each queued behind this much other work\n"
    "      --hop-us N         add libcomm's predicted times to the JSON, for RDMA hops of N us\n"
    "  -T, --timeout SECONDS  give up after this long without progress; 0 for never (60)\n"
    "Comparing (each --with and --compare adds a column)\n"
    "      --with WORDS       libcomm again, with NAME=VALUE, registered, offset=N or hosts=N,\n"
    "                         joined by commas\n"
    "      --compare PEER[,WORDS]  nccl, mpi, or a bare limit: empty-kernel, zero-copy, pcie\n"
    "      --nccl FILE        the NCCL to load (libnccl.so.2)\n"
    "Output\n"
    "  -C, --report_cputime N if N is not 0, give the time until a call returns\n"
    "  -J, --json FILE        also write the results as JSON (--output_file too)\n"
    "  -h, --help\n"
    "      --version\n\n"
    "The other flags of nccl-tests are taken too; the table's heading says what became of them.\n"
    "Exit status: 1 for a wrong result, 2 for bad usage, 3 for an error, 4 for a hang.\n";

enum {
    RANKS = 256,
    HOSTS,
    MODEL_WIRE,
    MEMORY,
    SIZES,
    COLLECTIVES,
    PLACEMENT,
    BUDGET,
    LAUNCH,
    BEHIND,
    HOP,
    WITH,
    COMPARE,
    NCCL,
    VERSION
};

#define VALUE(name, key)                                                                           \
    { name, required_argument, NULL, key }
static const struct option long_options[] = {VALUE("ranks", RANKS),
                                             VALUE("nthreads", 't'),
                                             VALUE("ngpus", 'g'),
                                             VALUE("hosts", HOSTS),
                                             VALUE("model-wire", MODEL_WIRE),
                                             VALUE("memory", MEMORY),
                                             VALUE("minbytes", 'b'),
                                             VALUE("maxbytes", 'e'),
                                             VALUE("stepbytes", 'i'),
                                             VALUE("stepfactor", 'f'),
                                             VALUE("sizes", SIZES),
                                             VALUE("collectives", COLLECTIVES),
                                             VALUE("datatype", 'd'),
                                             VALUE("op", 'o'),
                                             VALUE("root", 'r'),
                                             VALUE("placement", PLACEMENT),
                                             VALUE("local_register", 'R'),
                                             VALUE("offset", 'u'),
                                             VALUE("unalign", 'u'),
                                             VALUE("output_file", 'J'),
                                             VALUE("agg_iters", 'm'),
                                             VALUE("run_cycles", 'N'),
                                             VALUE("blocking", 'z'),
                                             VALUE("report_cputime", 'C'),
                                             VALUE("parallel_init", 'p'),
                                             VALUE("stream_null", 'y'),
                                             VALUE("report_timestamps", 'S'),
                                             VALUE("average", 'a'),
                                             VALUE("cta_policy", 'x'),
                                             VALUE("device_implementation", 'D'),
                                             VALUE("device_cta_count", 'V'),
                                             VALUE("per_iter_timing", 'I'),
                                             VALUE("per_iter_skip", 'K'),
                                             VALUE("iters", 'n'),
                                             VALUE("budget", BUDGET),
                                             VALUE("warmup_iters", 'w'),
                                             VALUE("check", 'c'),
                                             VALUE("cudagraph", 'G'),
                                             VALUE("launch", LAUNCH),
                                             VALUE("behind", BEHIND),
                                             VALUE("hop-us", HOP),
                                             VALUE("timeout", 'T'),
                                             VALUE("with", WITH),
                                             VALUE("compare", COMPARE),
                                             VALUE("nccl", NCCL),
                                             VALUE("json", 'J'),
                                             {"help", no_argument, NULL, 'h'},
                                             {"version", no_argument, NULL, VERSION},
                                             {0}};

/* What the flags say that only takes effect once all are read. */
struct draft {
    size_t first_bytes, last_bytes, step_bytes, factor;
    int aggregated;
    struct variant common;
    struct {
        bool is_peer;
        const char *text;
    } columns[MOST_VARIANTS - 1];
    int column_count;
};

size_t options_number(const char *what, const char *text, size_t lowest, size_t highest) {
    static const char units[] = "KMG";
    char *end;
    double value = strtod(text, &end);
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, toupper(*end)) : NULL;
    if (unit) value *= (double)(1 << 10 * (unit - units + 1));
    end += unit != NULL;
    bool has_stray_text = *end && strcasecmp(end, "B") != 0 && strcasecmp(end, "iB") != 0;
    if (!(isdigit(*text) || *text == '.') || has_stray_text || value > (double)highest ||
        value < (double)lowest || (!unit && value != (double)(size_t)value))
        fatal(STATUS_USAGE, "%s: '%s' is not a number from %zu to %zu", what, text, lowest,
              highest);
    return (size_t)value;
}

void options_suggest(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 0);
}

static const char *collective_name(int value) { return shapes[value].name; }
static const char *short_op_name(int value) { return op_names[value]; }
static const char *short_type_name(int value) { return short_type_names[value]; }
static const char *launch_name(int value) { return launch_names[value]; }
static const char *placement_name(int value) { return value == IN_PLACE ? "in" : "out"; }

static unsigned parse_set(const char *flag, char *text, int count, const char *(*name)(int),
                          const char *(*other_name)(int)) {
    if (strcmp(text, "all") == 0) return (1U << count) - 1;
    unsigned set = 0;
    while (text) {
        const char *word = strsep(&text, ",");
        int value = 0;
        while (value < count && strcasecmp(word, name(value)) != 0 &&
               (!other_name || strcasecmp(word, other_name(value)) != 0))
            value++;
        if (value == count) fatal(STATUS_USAGE, "%s: unknown value '%s'; see --help", flag, word);
        set |= 1U << value;
    }
    return set;
}

static void add_size(struct options *options, size_t bytes) {
    if (options->size_count == LIST_ITEMS)
        fatal(STATUS_USAGE, "more than %d sizes; use -f or a larger -i", LIST_ITEMS);
    options->sizes[options->size_count++] = bytes;
}

static comm_memory_t parse_memory(const char *text) {
    if (strcmp(text, "host") == 0) return COMM_MEMORY_HOST;
    if (strcmp(text, "gpu") == 0) return COMM_MEMORY_GPU;
    fatal(STATUS_USAGE, "--memory: '%s' is neither gpu nor host", text);
}

/* The flags of nccl-tests that do not do here what they do there. */
static void answer(struct options *options, int key, const char *text) {
    static const struct {
        int key;
        const char *harmless, *fate;
    } answers[] = {{'m', "1", "its calls are issued one by one, not as a group"},
                   {'o', "", "the plain sum is timed"},
                   {'p', "0", "each thread always makes its own communicators"},
                   {'y', "0", "each rank has a stream of its own"},
                   {'S', "0", "rows have no time of day"},
                   {'a', "3", "the time is always the slowest rank's"},
                   {'x', "0", "libcomm has no CTA policies"},
                   {'D', "0", "libcomm has no device API, so the library's call is timed"},
                   {'V', "", "libcomm has no device API"},
                   {'I', "0", "the JSON has the fastest and the slowest batch instead"},
                   {'K', "0", "no single calls are timed"},
                   {'M', "0", "GPU memory is always reported"}};
    for (size_t i = 0; i < sizeof answers / sizeof *answers; i++) {
        if (answers[i].key != key) continue;
        if (strcmp(text, answers[i].harmless) != 0)
            text_append(options->notices, sizeof options->notices,
                        "# -%c has no meaning here: %s.\n", key, answers[i].fate);
        return;
    }
    fatal(STATUS_USAGE, "see --help");
}

static void take_flag(struct options *options, struct draft *draft, int key, char *text) {
    switch (key) {
    case RANKS: options->processes = options_number("--ranks", text, 1, MOST_RANKS); break;
    case 't': options->threads = options_number("-t", text, 1, MOST_RANKS); break;
    case 'g': options->ranks_per_thread = options_number("-g", text, 1, MOST_LOCAL_RANKS); break;
    case HOSTS: draft->common.hosts = options_number("--hosts", text, 1, MOST_RANKS); break;
    case MODEL_WIRE:
        options->wire_hosts = options_number("--model-wire", text, 2, FABRIC_MAX_HOSTS);
        draft->common.hosts = options->wire_hosts;
        break;
    case MEMORY:
        if (isdigit(*text))
            answer(options, 'M', text);
        else
            options->memory = parse_memory(text);
        break;
    case 'b': draft->first_bytes = options_number("-b", text, 0, MOST_BYTES); break;
    case 'e': draft->last_bytes = options_number("-e", text, 0, MOST_BYTES); break;
    case 'i': draft->step_bytes = options_number("-i", text, 1, MOST_BYTES); break;
    case 'f': draft->factor = options_number("-f", text, 1, 1 << 16); break;
    case SIZES:
        while (text)
            add_size(options, options_number("--sizes", strsep(&text, ","), 0, MOST_BYTES));
        break;
    case COLLECTIVES:
        options->collectives =
            parse_set("--collectives", text, COLLECTIVE_COUNT, collective_name, NULL);
        break;
    case 'd': options->types = parse_set("-d", text, TYPE_COUNT, short_type_name, type_name); break;
    case 'o':
        if (strcmp(text, "mulsum") == 0)
            answer(options, key, text);
        else
            options->ops = parse_set("-o", text, COMM_AVG + 1, short_op_name, NULL);
        break;
    case 'r':
        options->root = strcmp(text, "all") == 0 ? EVERY_ROOT
                                                 : (int)options_number("-r", text, 0, MOST_REPEATS);
        break;
    case PLACEMENT:
        options->placements = parse_set("--placement", text, PLACEMENT_COUNT, placement_name, NULL);
        break;
    case 'R': draft->common.registered = options_number("-R", text, 0, 2); break;
    case 'u': draft->common.offset = options_number("--offset", text, 0, MOST_OFFSET); break;
    case 'm':
        draft->aggregated = options_number("-m", text, 1, 1 << 16);
        answer(options, key, text);
        break;
    case 'N': options->cycles = options_number("-N", text, 0, MOST_REPEATS); break;
    case 'z': options->blocking = options_number("-z", text, 0, 3); break;
    case 'C': options->reports_host_time = options_number("-C", text, 0, 1); break;
    case 'n': options->calls = options_number("-n", text, 1, MOST_REPEATS); break;
    case BUDGET: options->budget_ms = options_number("--budget", text, 1, MOST_REPEATS); break;
    case 'w': options->warmups = options_number("-w", text, 0, MOST_REPEATS); break;
    case 'c': options->checks = options_number("-c", text, 0, MOST_REPEATS); break;
    case 'G': options->replays = options_number("-G", text, 0, MOST_REPEATS); break;
    case LAUNCH:
        options->launches = parse_set("--launch", text, LAUNCH_COUNT, launch_name, NULL);
        break;
    case BEHIND: options->behind_ms = options_number("--behind", text, 1, MOST_BEHIND_MS); break;
    case HOP: options->hop_us = options_number("--hop-us", text, 1, MOST_REPEATS); break;
    case 'T': options->timeout_seconds = options_number("-T", text, 0, MOST_REPEATS); break;
    case WITH:
    case COMPARE:
        if (draft->column_count == MOST_VARIANTS - 1)
            fatal(STATUS_USAGE, "more than %d columns", MOST_VARIANTS);
        draft->columns[draft->column_count].is_peer = key == COMPARE;
        draft->columns[draft->column_count++].text = text;
        break;
    case NCCL: options->nccl_path = text; break;
    case 'J': options->json_path = text; break;
    case 'h': printf("Usage: %s [OPTION]...\n%s", program_invocation_short_name, usage); exit(0);
    case VERSION:
        printf("%s (libcomm) %d.%d.%d\n", program_invocation_short_name, COMM_VERSION_MAJOR,
               COMM_VERSION_MINOR, COMM_VERSION_PATCH);
        exit(0);
    default: answer(options, key, text);
    }
}

static void list_sizes(struct options *options, const struct draft *draft) {
    if (draft->first_bytes > draft->last_bytes)
        fatal(STATUS_USAGE, "-b %zu is above -e %zu", draft->first_bytes, draft->last_bytes);
    for (size_t bytes = draft->first_bytes; bytes <= draft->last_bytes;) {
        add_size(options, bytes);
        if (draft->factor > 1)
            bytes = bytes ? bytes * draft->factor : 1;
        else
            bytes += draft->step_bytes;
    }
}

static void add_variant(struct options *options, const struct draft *draft, const char *text) {
    struct variant *variant = &options->variants[options->variant_count++];
    *variant = draft->common;
    variant_parse(variant, text);
    if (options->wire_hosts && variant->hosts != options->wire_hosts)
        fatal(STATUS_USAGE, "--model-wire gives every column the same hosts");
    if (variant->library != &library_nccl) return;
    for (const struct variant *other = options->variants; other < variant; other++)
        if (other->library == &library_nccl && !variant_same_settings(variant, other))
            fatal(STATUS_USAGE, "NCCL reads its settings once: '%s' and '%s' need separate runs",
                  other->name, variant->name);
}

/* libcomm's come first: NCCL's settings stay in the environment, where libcomm might read them. */
static void list_variants(struct options *options, const struct draft *draft) {
    add_variant(options, draft, library_comm.name);
    for (int i = 0; i < draft->column_count; i++) {
        char text[2 * VARIANT_TEXT_BYTES];
        snprintf(text, sizeof text, "%s,%s", library_comm.name, draft->columns[i].text);
        if (!draft->columns[i].is_peer) add_variant(options, draft, text);
    }
    for (int i = 0; i < draft->column_count; i++)
        if (draft->columns[i].is_peer) add_variant(options, draft, draft->columns[i].text);
}

static unsigned collective_of_program(void) {
    for (int i = 0; i < COLLECTIVE_COUNT; i++) {
        char name[32];
        snprintf(name, sizeof name, "%s_perf", shapes[i].name);
        if (strcmp(name, program_invocation_short_name) == 0) return 1U << i;
    }
    return 1U << ALL_REDUCE;
}

bool options_compare(const struct options *options) { return options->variant_count > 1; }

void options_parse(struct options *options, int argc, char **argv) {
    struct draft draft = {.first_bytes = 32 << 20, .last_bytes = 32 << 20, .step_bytes = 1 << 20};
    *options = (struct options){.collectives = collective_of_program(),
                                .types = 1U << COMM_FLOAT32,
                                .ops = 1U << COMM_SUM,
                                .warmups = 1,
                                .cycles = 1,
                                .checks = 1,
                                .budget_ms = 10,
                                .timeout_seconds = 60,
                                .threads = 1,
                                .ranks_per_thread = 1,
                                .nccl_path = "libnccl.so.2"};
    static const char flags[] = "t:g:b:e:i:f:d:o:r:R:n:w:c:G:T:J:u:m:N:z:C:p:y:S:a:x:D:V:I:K:M:h";
    for (int key; (key = getopt_long(argc, argv, flags, long_options, NULL)) != -1;)
        take_flag(options, &draft, key, optarg);
    if (optind < argc) fatal(STATUS_USAGE, "unexpected argument '%s'; see --help", argv[optind]);
    if (draft.aggregated)
        options->calls = (int)MIN((long)options->calls * draft.aggregated, MOST_REPEATS);
    if (options->behind_ms) options->calls = 1;
    if (options->behind_ms && options->replays > 1) options->replays = 1;
    if (options->size_count == 0) list_sizes(options, &draft);
    list_variants(options, &draft);
    if (!options->launches)
        options->launches = 1U << (options->replays ? LAUNCH_GRAPH : LAUNCH_EAGER);
    if (!options->placements)
        options->placements = 1U << OUT_OF_PLACE | (options_compare(options) ? 0 : 1U << IN_PLACE);
}
