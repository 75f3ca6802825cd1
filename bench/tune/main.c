/* comm-tune: checks a machine's results and links, and writes the tuning file for it. */
#include "../driver/command_line.h"
#include "../driver/fatal.h"
#include "../driver/launcher.h"
#include "../driver/number.h"
#include "base/text.h"
#include "checks.h"
#include "comparison.h"
#include "links.h"
#include "progress.h"
#include "report.h"
#include "rules.h"
#include "trials.h"
#include <errno.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STATUS_SLOW = 5, LEAST_BYTES = 1 << 10, HOST_LARGEST_BYTES = 32 << 20, MOST_GPUS = 64 };
enum step { STEP_CHECK, STEP_LINKS, STEP_TUNE, STEP_COUNT };

static const char purpose[] =
    "Checks this machine's results and links, and writes the tuning file that jobs follow.\n"
    "Start it like a job, under mpirun, srun or torchrun. Alone, it takes a rank for each GPU.\n";
static const char help[] =
    "Ranks\n"
    "      --ranks N           start N processes\n"
    "  -t, --nthreads N        threads in each process (1)\n"
    "      --hosts N           spread the processes over N emulated hosts\n"
    "      --model-wire N      the same, joined by emulated NICs\n"
    "      --memory KIND       gpu or host\n"
    "Work\n"
    "      --steps LIST        check, links, tune (all)\n"
    "      --collectives LIST  allreduce allgather reducescatter broadcast reduce (all)\n"
    "  -e, --maxbytes SIZE     the largest message (256M; in host memory at most 32M)\n"
    "  -d, --datatype TYPE     the type that is timed (float)\n"
    "      --layouts N         time at most N layouts of ranks; the first has all of them (8)\n"
    "      --launch KIND       eager or graph (graph on GPUs)\n"
    "      --budget MS         time for each figure (5)\n"
    "      --sleep             sleep while waiting for a stream, where CUDA would spin\n"
    "  -T, --timeout SECONDS   give up after this long without progress; 0 for never (60)\n"
    "      --compare nccl      also time NCCL\n"
    "      --nccl FILE         the NCCL to load (libnccl.so.2)\n"
    "Output\n"
    "      --tuning-file FILE  (COMM_TUNING_FILE, or ~/.config/libcomm/tuning.conf)\n"
    "  -J, --json FILE         also write all results as JSON\n"
    "  -h, --help\n"
    "      --version\n\n"
    "Exit status: 0 for a healthy machine, 1 for a wrong result, 2 for bad usage, 3 for an error,\n"
    "4 for a hang, 5 for a slow GPU, NIC, host or link.\n";

static unsigned steps = (1U << STEP_COUNT) - 1;
static int most_layouts = MAX_LAYOUTS;
static char tuning_path[PATH_TEXT_BYTES];
static atomic_bool is_slow;

/* ---- The command line ---- */

static const char *step_name(int step) {
    static const char *const names[] = {"check", "links", "tune"};
    return names[step];
}

static void take_steps(char *text) {
    steps = command_line_parse_set("--steps", text, STEP_COUNT, step_name, NULL);
}

static void take_layouts(char *text) {
    most_layouts = (int)number_parse("--layouts", text, 1, MAX_LAYOUTS);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the type of own_flag.take
static void take_tuning_file(char *text) {
    if (!*text) fatal(STATUS_USAGE, "--tuning-file needs a name");
    setenv("COMM_TUNING_FILE", text, 1);
}

static void check_usage(const struct options *options) {
    if (options->sizes[0] < LEAST_BYTES) fatal(STATUS_USAGE, "-e must be at least 1K");
    if (__builtin_popcount(options->types) > 1 || __builtin_popcount(options->launches) > 1)
        fatal(STATUS_USAGE, "-d and --launch take one value here");
    if (options->collectives && !(options->collectives & ((1U << TUNED_COLLECTIVES) - 1)))
        fatal(STATUS_USAGE, "--collectives: sends and receives have no algorithms to choose from");
    if (!internals_find_file(tuning_path) && steps >> STEP_TUNE & 1)
        fatal(STATUS_USAGE, "there is no place for the tuning file. Name one with --tuning-file, "
                            "or leave the step out with --steps check,links.");
}

/* CUDA does not survive a fork, so a child counts the GPUs. */
static int count_gpus(void) {
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        int count = device_gpu_count();
        _exit(MOST_GPUS + MIN(count, MOST_GPUS));
    }
    if (child < 0 || waitpid(child, &status, 0) != child || WEXITSTATUS(status) < MOST_GPUS)
        fatal(STATUS_FAILED, "cannot count the GPUs");
    return WEXITSTATUS(status) - MOST_GPUS;
}

/* One GPU gets two threads, since processes on it would need MPS. */
static void choose_ranks(struct options *options) {
    if (options->processes || options->threads > 1 || team_has_launcher()) return;
    int gpus = options->memory == COMM_MEMORY_HOST ? 0 : count_gpus();
    if (gpus == 1 && !options->variants->hosts)
        options->threads = 2;
    else
        options->processes = MAX(MAX(gpus, 2), options->variants->hosts);
}

/* ---- The steps ---- */

/* Makes the file's folder, and fails now and not after minutes of timing. */
static void prepare_folder(void) {
    char path[PATH_TEXT_BYTES];
    struct stat status;
    memcpy(path, tuning_path, sizeof path);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        fatal(STATUS_USAGE, "%s is not a plain file", tuning_path);
    if (access(dirname(path), W_OK | X_OK) != 0)
        fatal(STATUS_FAILED, "cannot write %s: %s", tuning_path, strerror(errno));
}

/* Communicators that are split off read the settings again, so the emulated host must stay set. */
static void keep_emulated_host(const struct worker *worker) {
    int hosts = worker->options->variants->hosts;
    char host[32] = "";
    if (hosts && worker->member->thread == 0) {
        text_append(host, sizeof host, "host%d", team_emulated_host(worker->member, hosts));
        setenv("COMM_HOST_ID", host, 1);
    }
    team_barrier(worker->member);
}

static struct session *open_session(struct contender *contenders) {
    struct session *session = allocate_or_die(1, sizeof *session);
    struct worker *worker = session->worker = contenders->worker;
    const struct options *options = worker->options;
    bool on_gpu = worker_on_gpu(worker);
    if (worker->nranks < 2) worker_usage_error(worker, "it takes two ranks or more");
    session->contenders = contenders;
    session->reports = worker->member->index == 0;
    session->launch = options->launches ? __builtin_ctz(options->launches)
                      : on_gpu          ? LAUNCH_GRAPH
                                        : LAUNCH_EAGER;
    session->collectives =
        (options->collectives ? options->collectives : ~0U) & ((1U << TUNED_COLLECTIVES) - 1);
    session->largest_bytes =
        on_gpu ? options->sizes[0] : MIN(options->sizes[0], HOST_LARGEST_BYTES);
    keep_emulated_host(worker);
    internals_name_device(session_world(session), session->device);
    links_find_ranks(session);
    if (session->reports && steps >> STEP_TUNE & 1) prepare_folder();
    return session;
}

static bool has_one_device(const struct session *session) {
    char first[DEVICE_TEXT_BYTES];
    memcpy(first, session->device, sizeof first);
    team_broadcast(session->worker->member, first, sizeof first);
    return team_sum(session->worker->member, strcmp(first, session->device) != 0) == 0;
}

/* Gives the tuning that it wrote. */
static struct tuning *save(struct session *session) {
    struct tuning *tuning = rules_derive(session->layouts, session->layout_count, session->device);
    watchdog_activity("writing the tuning file");
    if (session->reports) internals_write_file(tuning, tuning_path);
    if (!session->written_path) progress_print(session, "Wrote %s\n", tuning_path);
    session->written_path = tuning_path;
    report_json(session, false);
    team_barrier(session->worker->member);
    return tuning;
}

/* Multicast is tried once the file is safe without it. Gives NULL if no file was written. */
static struct tuning *tune(struct session *session) {
    bool has_one = has_one_device(session);
    if (has_one && !session->wrong) trials_run(session, most_layouts);
    if (!has_one || session->wrong) {
        progress_print(session, "No tuning file is written, since %s.\n",
                       session->wrong ? "results were wrong" : "the ranks' devices differ");
        return NULL;
    }
    struct tuning *tuning = save(session);
    if (session->health.finding_count)
        progress_print(session, "It was measured with slow parts. Tune again without them.\n");
    if (!trials_run_multicast(session)) return tuning;
    free(tuning);
    return save(session);
}

static uint64_t measure(struct contender *contenders, void **state) {
    struct session *session = *state = open_session(contenders);
    progress_print(session, "libcomm %s: %d ranks on %d host%s, with %s\n", contenders->version,
                   session->health.nranks, session->health.hosts,
                   session->health.hosts > 1 ? "s" : "", session->device);
    report_json(session, false);
    if (steps >> STEP_LINKS & 1) {
        links_measure(session);
        report_links(session);
        report_json(session, false);
    }
    if (steps >> STEP_CHECK & 1) checks_run(session);
    struct tuning *tuning = steps >> STEP_TUNE & 1 ? tune(session) : NULL;
    if (tuning || options_compare(session->worker->options)) comparison_run(session, tuning);
    free(tuning);
    return session->wrong;
}

static void finish(void *state, uint64_t wrong) {
    struct session *session = state;
    (void)wrong;
    report_verdict(session);
    report_json(session, true);
    is_slow = session->health.finding_count > 0;
    health_free(&session->health);
    free(session);
}

int main(int argc, char **argv) {
    static const struct own_command_line own = {
        purpose,
        help,
        COMM_FLOAT32,
        {{"steps", take_steps}, {"layouts", take_layouts}, {"tuning-file", take_tuning_file}},
        " ranks nthreads hosts model-wire memory collectives maxbytes datatype launch budget "
        "sleep timeout compare nccl json version ",
        .last_bytes = 256 << 20,
        .budget_ms = 5};
    static struct options options;
    command_line_parse(&options, &own, argc, argv);
    check_usage(&options);
    internals_clear_choices();
    choose_ranks(&options);
    int status = launcher_run(&options, &(struct benchmark){measure, finish});
    return status == 0 && is_slow ? STATUS_SLOW : status;
}
