#include "command_line.h"
#include "../model-wire/fabric.h"
#include "base/text.h"
#include "base/types.h"
#include "fatal.h"
#include "library.h"
#include "number.h"
#include "variant.h"
#include "workload.h"
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MAX_BYTES ((size_t)1 << 46)
enum { MAX_REPEATS = 1 << 24, MAX_BEHIND_MS = 10000 };

static const char purpose_help[] =
    "Times and checks a collective, on GPUs if there are any, else on host memory.\n"
    "Sizes are such as 8, 64K, 1.5G or 2GiB. A LIST is separated by commas, or is 'all'.\n";
static const char ranks_help[] =
    "Ranks (under mpirun, srun or torchrun, its processes)\n"
    "      --ranks N          start N processes; needs no MPI\n"
    "  -t, --nthreads N       threads in each process (1)\n"
    "  -g, --ngpus N          ranks driven by each thread (1)\n"
    "      --hosts N          spread the processes over N emulated hosts\n"
    "      --model-wire N     the same, joined by emulated 400G NICs, one for each rank\n"
    "      --memory KIND      gpu or host\n";
static const char work_help[] =
    "  -b, --minbytes SIZE    first size (32M)\n"
    "  -e, --maxbytes SIZE    last size (32M)\n"
    "  -i, --stepbytes SIZE   add this between sizes (1M)\n"
    "  -f, --stepfactor N     or multiply by this\n"
    "      --sizes SIZE,...   or use exactly these\n"
    "      --collectives LIST allreduce allgather reducescatter broadcast reduce alltoall\n"
    "                         sendrecv, and apart from 'all' put (the program's own)\n"
    "  -d, --datatype LIST    int8 uint8 int32 uint32 int64 uint64 half float double bfloat16\n"
    "                         f8e4m3 f8e5m2 (float)\n"
    "  -o, --op LIST          sum prod max min avg (sum)\n"
    "  -r, --root N|all       root of broadcast and reduce (0)\n"
    "      --placement LIST   out, in (both; out when comparing)\n";
static const char common_help[] =
    "  -R, --local_register N register the buffers if N is 1, and make them windows if it is 2\n"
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
    "      --sleep            sleep while waiting for a stream, where CUDA would spin\n"
    "      --hop-us N         add libcomm's predicted times to the JSON, for RDMA hops of N us\n"
    "  -T, --timeout SECONDS  give up after this long without progress; 0 for never (60)\n"
    "Comparing (each --with and --compare adds a column)\n"
    "      --with WORDS       libcomm again, with NAME=VALUE, registered, windows, offset=N or "
    "hosts=N,\n"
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
    SLEEP,
    HOP,
    WITH,
    COMPARE,
    NCCL,
    VERSION,
    FIRST_OWN_FLAG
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
                                             {"sleep", no_argument, NULL, SLEEP},
                                             VALUE("hop-us", HOP),
                                             VALUE("timeout", 'T'),
                                             VALUE("with", WITH),
                                             VALUE("compare", COMPARE),
                                             VALUE("nccl", NCCL),
                                             VALUE("json", 'J'),
                                             {"help", no_argument, NULL, 'h'},
                                             {"version", no_argument, NULL, VERSION}};
enum { COMMON_FLAGS = sizeof long_options / sizeof *long_options };

/* The values of flags that take effect only when all flags have been read. */
struct deferred_flags {
    size_t first_bytes, last_bytes, step_bytes, factor;
    int aggregated;
    struct variant common;
    struct {
        bool is_peer;
        const char *text;
    } columns[MAX_VARIANTS - 1];
    int column_count;
};

static const char *collective_name(int value) { return collective_traits[value].name; }
static const char *short_op_name(int value) { return op_names[value]; }
static const char *short_type_name(int value) { return short_type_names[value]; }
static const char *launch_name(int value) { return launch_names[value]; }
static const char *placement_name(int value) { return value == IN_PLACE ? "in" : "out"; }

unsigned command_line_parse_set(const char *flag, char *text, int count, const char *(*name)(int),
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
    if (options->size_count == MAX_SIZES)
        fatal(STATUS_USAGE, "more than %d sizes; use -f or a larger -i", MAX_SIZES);
    options->sizes[options->size_count++] = bytes;
}

static comm_memory_t parse_memory(const char *text) {
    if (strcmp(text, "host") == 0) return COMM_MEMORY_HOST;
    if (strcmp(text, "gpu") == 0) return COMM_MEMORY_GPU;
    fatal(STATUS_USAGE, "--memory: '%s' is neither gpu nor host", text);
}

/* Notes, for the table's heading, a flag of nccl-tests that has no meaning here. A flag with its
 * harmless value asks for what happens anyway. */
static void report_unsupported(struct options *options, int key, const char *text) {
    static const struct {
        int key;
        const char *harmless, *reason;
    } unsupported[] = {{'m', "1", "its calls are issued one by one, not as a group"},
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
    for (size_t i = 0; i < sizeof unsupported / sizeof *unsupported; i++) {
        if (unsupported[i].key != key) continue;
        if (strcmp(text, unsupported[i].harmless) != 0)
            text_append(options->notices, sizeof options->notices,
                        "# -%c has no meaning here: %s.\n", key, unsupported[i].reason);
        return;
    }
    fatal(STATUS_USAGE, "see --help");
}

/* Returns false for any other flag. */
static bool take_timing_flag(struct options *options, int key, char *text) {
    switch (key) {
    case 'N': options->cycles = number_parse("-N", text, 0, MAX_REPEATS); break;
    case 'z': options->blocking = number_parse("-z", text, 0, 3); break;
    case 'C': options->reports_host_time = number_parse("-C", text, 0, 1); break;
    case 'n': options->calls = number_parse("-n", text, 1, MAX_REPEATS); break;
    case BUDGET: options->budget_ms = number_parse("--budget", text, 1, MAX_REPEATS); break;
    case 'w': options->warmups = number_parse("-w", text, 0, MAX_REPEATS); break;
    case 'c': options->checks = number_parse("-c", text, 0, MAX_REPEATS); break;
    case 'G': options->replays = number_parse("-G", text, 0, MAX_REPEATS); break;
    case LAUNCH:
        options->launches =
            command_line_parse_set("--launch", text, LAUNCH_COUNT, launch_name, NULL);
        break;
    case BEHIND: options->behind_ms = number_parse("--behind", text, 1, MAX_BEHIND_MS); break;
    case SLEEP: options->waits_asleep = true; break;
    case HOP: options->hop_us = number_parse("--hop-us", text, 1, MAX_REPEATS); break;
    case 'T': options->timeout_seconds = number_parse("-T", text, 0, MAX_REPEATS); break;
    default: return false;
    }
    return true;
}

static void take_flag(struct options *options, struct deferred_flags *deferred, int key,
                      char *text) {
    if (take_timing_flag(options, key, text)) return;
    switch (key) {
    case RANKS: options->processes = number_parse("--ranks", text, 1, MAX_WORKERS); break;
    case 't': options->threads = number_parse("-t", text, 1, MAX_WORKERS); break;
    case 'g': options->ranks_per_thread = number_parse("-g", text, 1, MAX_LOCAL_RANKS); break;
    case HOSTS: deferred->common.hosts = number_parse("--hosts", text, 1, MAX_WORKERS); break;
    case MODEL_WIRE:
        options->emulated_nic_hosts = number_parse("--model-wire", text, 2, FABRIC_MAX_HOSTS);
        deferred->common.hosts = options->emulated_nic_hosts;
        break;
    case MEMORY:
        if (isdigit(*text))
            report_unsupported(options, 'M', text);
        else
            options->memory = parse_memory(text);
        break;
    case 'b': deferred->first_bytes = number_parse("-b", text, 0, MAX_BYTES); break;
    case 'e': deferred->last_bytes = number_parse("-e", text, 0, MAX_BYTES); break;
    case 'i': deferred->step_bytes = number_parse("-i", text, 1, MAX_BYTES); break;
    case 'f': deferred->factor = number_parse("-f", text, 1, 1 << 16); break;
    case SIZES:
        while (text) add_size(options, number_parse("--sizes", strsep(&text, ","), 0, MAX_BYTES));
        break;
    case COLLECTIVES:
        options->collectives =
            command_line_parse_set("--collectives", text, COLLECTIVE_COUNT, collective_name, NULL);
        if (options->collectives == (1U << COLLECTIVE_COUNT) - 1) options->collectives ^= 1U << PUT;
        break;
    case 'd':
        options->types = command_line_parse_set("-d", text, TYPE_COUNT, short_type_name, type_name);
        break;
    case 'o':
        if (strcmp(text, "mulsum") == 0)
            report_unsupported(options, key, text);
        else
            options->ops = command_line_parse_set("-o", text, COMM_AVG + 1, short_op_name, NULL);
        break;
    case 'r':
        options->root =
            strcmp(text, "all") == 0 ? EVERY_ROOT : (int)number_parse("-r", text, 0, MAX_REPEATS);
        break;
    case PLACEMENT:
        options->placements =
            command_line_parse_set("--placement", text, PLACEMENT_COUNT, placement_name, NULL);
        break;
    case 'R':
        deferred->common.registered = number_parse("-R", text, 0, 2) > 0;
        deferred->common.has_windows = number_parse("-R", text, 0, 2) == 2;
        break;
    case 'u': deferred->common.offset = number_parse("--offset", text, 0, MAX_OFFSET); break;
    case 'm':
        deferred->aggregated = number_parse("-m", text, 1, 1 << 16);
        report_unsupported(options, key, text);
        break;
    case WITH:
    case COMPARE:
        if (deferred->column_count == MAX_VARIANTS - 1)
            fatal(STATUS_USAGE, "more than %d columns", MAX_VARIANTS);
        deferred->columns[deferred->column_count].is_peer = key == COMPARE;
        deferred->columns[deferred->column_count++].text = text;
        break;
    case NCCL: options->nccl_path = text; break;
    case 'J': options->json_path = text; break;
    case VERSION:
        printf("%s (libcomm) %d.%d.%d\n", program_invocation_short_name, COMM_VERSION_MAJOR,
               COMM_VERSION_MINOR, COMM_VERSION_PATCH);
        exit(0);
    default: report_unsupported(options, key, text);
    }
}

static void list_sizes(struct options *options, const struct deferred_flags *deferred) {
    if (deferred->first_bytes > deferred->last_bytes)
        fatal(STATUS_USAGE, "-b %zu is above -e %zu", deferred->first_bytes, deferred->last_bytes);
    for (size_t bytes = deferred->first_bytes; bytes <= deferred->last_bytes;) {
        add_size(options, bytes);
        if (deferred->factor > 1)
            bytes = bytes ? bytes * deferred->factor : 1;
        else
            bytes += deferred->step_bytes;
    }
}

static void add_variant(struct options *options, const struct deferred_flags *deferred,
                        const char *text) {
    struct variant *variant = &options->variants[options->variant_count++];
    *variant = deferred->common;
    variant_parse(variant, text);
    if (options->collectives >> PUT & 1) variant->registered = variant->has_windows = true;
    if (options->emulated_nic_hosts && variant->hosts != options->emulated_nic_hosts)
        fatal(STATUS_USAGE, "--model-wire gives every column the same hosts");
    if (variant->library != &library_nccl) return;
    for (const struct variant *other = options->variants; other < variant; other++)
        if (other->library == &library_nccl && !variant_can_share_nccl(variant, other))
            fatal(STATUS_USAGE, "NCCL reads its settings once: '%s' and '%s' need separate runs",
                  other->name, variant->name);
}

/* libcomm's variants come first: NCCL's settings stay in the environment, where libcomm might read
 * them. */
static void list_variants(struct options *options, const struct deferred_flags *deferred) {
    add_variant(options, deferred, library_comm.name);
    for (int i = 0; i < deferred->column_count; i++) {
        char text[2 * VARIANT_TEXT_BYTES];
        snprintf(text, sizeof text, "%s,%s", library_comm.name, deferred->columns[i].text);
        if (!deferred->columns[i].is_peer) add_variant(options, deferred, text);
    }
    for (int i = 0; i < deferred->column_count; i++)
        if (deferred->columns[i].is_peer) add_variant(options, deferred, deferred->columns[i].text);
}

static unsigned collective_of_program(void) {
    for (int i = 0; i < COLLECTIVE_COUNT; i++) {
        char name[32];
        snprintf(name, sizeof name, "%s_perf", collective_traits[i].name);
        if (strcmp(name, program_invocation_short_name) == 0) return 1U << i;
    }
    return 1U << ALL_REDUCE;
}

static bool describes_collectives(int key) {
    return key == SIZES || key == COLLECTIVES || key == PLACEMENT ||
           (key < RANKS && strchr("beifor", key));
}

static void require_taken(const struct own_command_line *own, int key) {
    char word[32];
    for (int i = 0; i < COMMON_FLAGS; i++) {
        snprintf(word, sizeof word, " %s ", long_options[i].name);
        if (long_options[i].val == key && strstr(own->common_flags, word)) return;
    }
    fatal(STATUS_USAGE, "%ssee --help", key == '?' ? "" : "that flag is only for the benchmarks; ");
}

static void take_flags(struct options *options, struct deferred_flags *deferred,
                       const struct own_command_line *own, int argc, char **argv) {
    static const char flags[] = "t:g:b:e:i:f:d:o:r:R:n:w:c:G:T:J:u:m:N:z:C:p:y:S:a:x:D:V:I:K:M:h";
    struct option all[COMMON_FLAGS + MAX_OWN_FLAGS + 1] = {0};
    memcpy(all, long_options, sizeof long_options);
    for (int i = 0; own && i < MAX_OWN_FLAGS; i++)
        all[COMMON_FLAGS + i] = (struct option)VALUE(own->flags[i].name, FIRST_OWN_FLAG + i);
    for (int key; (key = getopt_long(argc, argv, flags, all, NULL)) != -1;) {
        if (key == 'h' && own && own->common_flags) {
            printf("Usage: %s [OPTION]...\n%s\n%s", program_invocation_short_name, own->purpose,
                   own->help);
            exit(0);
        }
        if (key == 'h') {
            printf("Usage: %s [OPTION]...\n%s\n%sWork\n%s%s", program_invocation_short_name,
                   own ? own->purpose : purpose_help, ranks_help, own ? own->help : work_help,
                   common_help);
            exit(0);
        }
        if (own && own->common_flags && key < FIRST_OWN_FLAG)
            require_taken(own, key);
        else if (own && describes_collectives(key))
            fatal(STATUS_USAGE, "sizes, collectives, operators, roots and placements cannot be "
                                "chosen here; see --help");
        if (own && key >= FIRST_OWN_FLAG)
            own->flags[key - FIRST_OWN_FLAG].take(optarg);
        else
            take_flag(options, deferred, key, optarg);
    }
    if (optind < argc) fatal(STATUS_USAGE, "unexpected argument '%s'; see --help", argv[optind]);
}

void command_line_parse(struct options *options, const struct own_command_line *own, int argc,
                        char **argv) {
    struct deferred_flags deferred = {
        .first_bytes = 32 << 20, .last_bytes = 32 << 20, .step_bytes = 1 << 20};
    *options = (struct options){.collectives = collective_of_program(),
                                .types = 1U << (own ? own->type : COMM_FLOAT32),
                                .ops = 1U << COMM_SUM,
                                .has_own_work = own != NULL,
                                .warmups = 1,
                                .cycles = 1,
                                .checks = 1,
                                .budget_ms = 10,
                                .timeout_seconds = 60,
                                .threads = 1,
                                .ranks_per_thread = 1,
                                .nccl_path = "libnccl.so.2"};
    bool chooses_itself = own && own->common_flags;
    if (chooses_itself) {
        options->collectives = 0;
        options->budget_ms = own->budget_ms;
        deferred.last_bytes = own->last_bytes;
    }
    take_flags(options, &deferred, own, argc, argv);
    if (chooses_itself) add_size(options, deferred.last_bytes);
    if (deferred.aggregated)
        options->calls = (int)MIN((long)options->calls * deferred.aggregated, MAX_REPEATS);
    if (options->behind_ms) options->calls = 1;
    if (options->behind_ms && options->replays > 1) options->replays = 1;
    if (!own && options->size_count == 0) list_sizes(options, &deferred);
    list_variants(options, &deferred);
    if (!options->launches && !chooses_itself)
        options->launches = 1U << (options->replays ? LAUNCH_GRAPH : LAUNCH_EAGER);
    if (!options->placements)
        options->placements = 1U << OUT_OF_PLACE | (options_compare(options) ? 0 : 1U << IN_PLACE);
}
