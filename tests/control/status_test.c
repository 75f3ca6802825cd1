/* comm-status on seeded jobs with tensor, data and pipeline groups, each with one planted fault or
 * none. The job's last rank is not in it, but watches. TEST_RUNS is the number of jobs.
 * Runs beside background tests. */
#include "base/system.h"
#include "support/outcome.h"
#include "support/rig.h"
#include <limits.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum trouble { KILLED, STOPPED, SLOW, DISORDERED, THROTTLED, HEALTHY, ABSENT };
enum { WORK_US = 60000, RANKS_A_HOST = 4, FAULT_STEP = 3, SETTLED_STEP = 70, BULK = 1 << 16 };

static const char *const kinds[] = {"dead",      "silent",  "slow rank", "deadlock",
                                    "slow link", "healthy", "absent"};

struct scene {
    enum trouble fault;
    int tensor, data, stages, victim;
    void (*watch)(struct rank *rank);
};

struct progress {
    atomic_int step; /* the victim's */
    char verdict[1024];
};

/* ---- The job ---- */

static void place_on_host(int rank, const void *unused) {
    char host[16];
    snprintf(host, sizeof host, "host%d", rank / RANKS_A_HOST);
    setenv("COMM_HOST_ID", host, 1);
}

/* The sockets that have sent the most, which are those to the next rank of the data group. */
static void throttle_link(void) {
    for (int file = 0; file < 1024; file++) {
        struct tcp_info info = {0};
        getsockopt(file, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        if (info.tcpi_bytes_acked > BULK)
            CHECK(setsockopt(file, SOL_SOCKET, SO_MAX_PACING_RATE, &(int){5 << 20}, 4) == 0);
    }
}

static comm_t split(comm_t world, int color, const char *name) {
    comm_config_t config = COMM_CONFIG_INIT;
    config.name = name;
    comm_t child;
    CHECK_OK(comm_split(world, color, 0, &child, &config));
    return child;
}

static void sum(comm_t comm, size_t count) {
    static float values[BULK];
    if (comm_all_reduce(values, values, count, COMM_FLOAT32, COMM_SUM, comm, NULL)) pause();
}

/* Each stage works on the next step's batch while the one after it has this step's. */
static void train(struct rank *rank, comm_t world) {
    const struct scene *scene = rank->argument;
    struct progress *progress = rank->shared;
    int width = scene->tensor * scene->data, stage = rank->index / width, token = 0;
    comm_t tensor = split(world, rank->index / scene->tensor, "tensor \"\\\033[2J\n%s");
    comm_t data = split(world, stage * width + rank->index % scene->tensor, "data");
    comm_t pipeline = split(world, rank->index % width, "pipeline");
    for (int step = 0;; step++) {
        enum trouble fault =
            rank->index == scene->victim && step >= FAULT_STEP ? scene->fault : HEALTHY;
        if (rank->index == scene->victim) progress->step = step;
        if (fault == KILLED || fault == STOPPED) raise(fault == KILLED ? SIGKILL : SIGSTOP);
        if (fault == ABSENT) pause();
        if (fault == THROTTLED && step == FAULT_STEP) throttle_link();
        system_sleep_us(WORK_US + (fault == SLOW) * WORK_US / 10);
        comm_group_start();
        if (stage > 0) comm_recv(&token, 1, COMM_INT32, stage - 1, pipeline, NULL);
        if (stage + 1 < scene->stages) comm_send(&step, 1, COMM_INT32, stage + 1, pipeline, NULL);
        if (comm_group_end()) pause();
        if (fault == DISORDERED) sum(data, BULK);
        sum(tensor, 64);
        sum(data, BULK);
        sum(world, 1);
    }
}

static void train_or_watch(struct rank *rank) {
    const struct scene *scene = rank->argument;
    comm_t world = rank_connect(rank, rank->count - 1, NULL);
    if (world) train(rank, world);
    const struct progress *progress = rank->shared;
    bool goes_on = scene->fault == SLOW || scene->fault == THROTTLED || scene->fault == HEALTHY;
    while (progress->step < (goes_on ? SETTLED_STEP : FAULT_STEP)) system_sleep_us(10000);
    if (!goes_on) system_sleep_us(1600000L * outcome_slowdown());
    scene->watch(rank);
}

static void run(struct scene scene) {
    if (!option_allows("TEST_MODE", "processes")) skip_because("its ranks are processes");
    int nranks = scene.tensor * scene.data * scene.stages;
    job_run(&(struct job){train_or_watch, &scene, nranks + 1, JOB_PROCESSES,
                          .prepare = place_on_host,
                          .environment = "COMM_TRANSPORT=shm,tcp COMM_DEBUG=none RANK=",
                          .doomed = (1ULL << nranks) - 1});
}

/* ---- The watcher ---- */

static char output[1 << 17];

/* Asks by way of a rank that is not the victim, and returns the exit status. */
static int ask(const struct scene *scene, const char *flags) {
    char command[2 * PATH_MAX];
    snprintf(command, sizeof command, "'%s' --pid %d %s 2>&1", rig_built_file("bin/comm-status"),
             rank_process(!scene->victim), flags);
    int64_t start_ms = system_now_ms();
    FILE *pipe = popen(command, "r");
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    int status = pclose(pipe);
    CHECK(system_now_ms() - start_ms < 2000L * outcome_slowdown());
    return WEXITSTATUS(status);
}

static bool has(const char *format, ...) {
    char wanted[256];
    va_list values;
    va_start(values, format);
    vsnprintf(wanted, sizeof wanted, format, values);
    va_end(values);
    return strstr(output, wanted);
}

/* Leaves the verdict in the shared memory if it is wrong. */
static void judge(struct rank *rank) {
    const struct scene *scene = rank->argument;
    struct progress *progress = rank->shared;
    int status = ask(scene, "--json");
    char *ranks = strstr(output, "\"ranks\"");
    CHECK_THAT(ranks, "%s", output);
    *ranks = '\0';
    bool is_named =
        scene->fault == HEALTHY ||
        ((scene->fault == DISORDERED || has("\"culprit\": %d,", scene->victim)) &&
         has("job rank %d (", scene->victim) && has("pid %d", rank_process(scene->victim)));
    if (!is_named || !has("\"kind\": \"%s\"", kinds[scene->fault]) ||
        status != (scene->fault != HEALTHY))
        snprintf(progress->verdict, sizeof progress->verdict, "%.1000s", output);
}

static void verdicts_name_the_planted_cause(void **state) {
    static const int shapes[][3] = {{2, 4, 1}, {4, 2, 1}, {4, 2, 2}, {2, 4, 2},
                                    {4, 2, 3}, {4, 4, 2}, {4, 2, 4}, {2, 4, 4}};
    long first = option_number("TEST_SEED", 1), runs = option_number("TEST_RUNS", 6);
    int faulty = 0, missed = 0, false_alarms = 0;
    for (long seed = first; seed < first + runs; seed++) {
        srandom(seed);
        const int *shape = shapes[random() % (runs > 6 ? COUNT_OF(shapes) : 4)];
        struct scene scene = {runs > 6 && seed % 4 == 0 ? HEALTHY : seed % (runs > 6 ? 5 : 6),
                              shape[0], shape[1], shape[2], .watch = judge};
        /* With two ranks of a data group on a host, only the second sends to another. */
        scene.victim = (int)(random() % (shape[0] * shape[1] * shape[2])) |
                       (scene.fault == THROTTLED && scene.tensor == 2) << 1;
        run(scene);
        const char *verdict = ((const struct progress *)job_shared())->verdict;
        if (*verdict)
            print_message("seed %ld, %dx%dx%d, rank %d %s: %s\n", seed, shape[0], shape[1],
                          shape[2], scene.victim, kinds[scene.fault], verdict);
        faulty += scene.fault != HEALTHY;
        *(scene.fault == HEALTHY ? &false_alarms : &missed) += *verdict != '\0';
    }
    print_message("%d of %d faults missed, %d false alarms in %ld healthy jobs\n", missed, faulty,
                  false_alarms, runs - faulty);
    if (outcome_slowdown() > 1 && missed + false_alarms)
        skip_because("a sanitizer upsets the ranks' times");
    assert_true(missed * 100 <= faulty && false_alarms == 0);
}

static void read_text(struct rank *rank) {
    const struct scene *scene = rank->argument;
    CHECK(ask(scene, "") == 1);
    CHECK_THAT(has("39 of 40 ranks wait") && has("job rank 37 (") && has("waits for no one") &&
                   has("more (--all)") && has("\n   37  "),
               "%s", output);
    int lines = 0;
    for (const char *at = output; *at; at++) lines += *at == '\n';
    CHECK_THAT(lines < 30, "%s", output);
    CHECK(ask(scene, "--all") == 1);
    CHECK_THAT(!has("more (--all)") && has("%%s") && !has("\033") && !has("\n%%s"), "%s", output);
    CHECK(ask(scene, "--json | python3 -m json.tool") == 0);
}

static void a_large_job_fits_a_screen_and_names_stay_text(void **state) {
    run((struct scene){ABSENT, 4, 2, 5, 37, read_text});
}

static void ask_as_nobody(struct rank *rank) {
    const struct scene *scene = rank->argument;
    CHECK(ask(scene, "") == 1);
    if (setuid(65534) != 0) rank_skip("only root can pose as another user");
    int status = ask(scene, "");
    if (status == 126) rank_skip("another user cannot run what is built here");
    CHECK_THAT(status == 3 && has("found no process of this user"), "%s", output);
}

static void another_user_learns_nothing(void **state) {
    run((struct scene){ABSENT, 2, 1, 1, 1, ask_as_nobody});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(verdicts_name_the_planted_cause),
        cmocka_unit_test(a_large_job_fits_a_screen_and_names_stay_text),
        cmocka_unit_test(another_user_learns_nothing),
    };
    return RUN_TESTS(tests);
}
