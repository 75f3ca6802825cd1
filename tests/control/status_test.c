/* comm-status on seeded jobs, each with one planted fault or none. The job's last rank is not in
 * it, but watches. TEST_RUNS is the number of jobs, drawn at random; without it, one of each sort
 * runs. Runs beside background tests. */
#include "base/system.h"
#include "base/text.h"
#include "status_jobs.h"
#include "support/outcome.h"
#include "support/rig.h"
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS_A_HOST = 4, ALARM_LIMIT_MS = 20000 };

static const char *const kinds[] = {"dead",    "silent", "slow rank", "deadlock", "slow link",
                                    "healthy", "absent", "healthy",   "absent",   "absent"};

/* ---- The job ---- */

static void place_on_host(int rank, const void *unused) {
    char host[16];
    snprintf(host, sizeof host, "host%d", rank / RANKS_A_HOST);
    setenv("COMM_HOST_ID", host, 1);
}

static void train_or_watch(struct rank *rank) {
    const struct scene *scene = rank->argument;
    comm_t world = rank_connect(rank, rank->count - 1, NULL);
    if (world) scene_run(rank, world);
    const struct progress *progress = rank->shared;
    while (!progress->is_ready) system_sleep_us(10000);
    system_sleep_us(scene_goes_on(scene) ? scene->seed % 20 * 10000L
                                         : 1600000L * outcome_slowdown());
    scene->watch(rank);
}

static void run(struct scene scene) {
    if (!option_allows("TEST_MODE", "processes")) skip_because("its ranks are processes");
    int nranks = scene_ranks(&scene);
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

static bool is_healthy(enum trouble fault) { return fault == HEALTHY || fault == CHECKPOINTED; }

/* A hang in a pipeline may pass for a bubble for a while, and a slow rank among uneven loads shows
 * once there are enough steps. In those cases the first alarm counts. */
static bool may_show_late(const struct scene *scene) {
    return scene->fault == SLOW ? scene->program != MESH
                                : scene->program == BUBBLES && scene->fault == ABSENT;
}

/* Leaves the verdict in the shared memory if it is wrong. */
static void judge(struct rank *rank) {
    const struct scene *scene = rank->argument;
    struct progress *progress = rank->shared;
    int status = ask(scene, "--json");
    for (int64_t end_ms = system_now_ms() + ALARM_LIMIT_MS;
         !status && may_show_late(scene) && system_now_ms() < end_ms; status = ask(scene, "--json"))
        system_sleep_us(300000);
    char *ranks = strstr(output, "\"ranks\"");
    CHECK_THAT(ranks, "%s", output);
    *ranks = '\0';
    char shares[256] = "";
    for (const char *at = ranks + 1; (at = strstr(at, "\"wait_percent\"")); at++)
        text_append(shares, sizeof shares, " %ld", strtol(strchr(at, ' '), NULL, 10));
    bool is_named =
        is_healthy(scene->fault) ||
        ((scene->fault == DISORDERED || has("\"culprit\": %d,", scene->victim)) &&
         has("job rank %d (", scene->victim) && has("pid %d", rank_process(scene->victim)));
    if (!is_named || !has("\"kind\": \"%s\"", kinds[scene->fault]) ||
        status != !is_healthy(scene->fault))
        snprintf(progress->verdict, sizeof progress->verdict, "%.700s waits in %%:%s", output,
                 shares);
}

static const struct sort {
    enum program program;
    enum trouble fault;
    bool always_runs;
} sorts[] = {
    {MESH, KILLED, true},          {MESH, STOPPED, true},           {MESH, SLOW, true},
    {MESH, DISORDERED, true},      {MESH, THROTTLED, true},         {MESH, HEALTHY, true},
    {BUBBLES, HEALTHY, true},      {BUBBLES, ABSENT, false},        {BUBBLES, SLOW, false},
    {EXPERTS, HEALTHY, false},     {EXPERTS, SLOW, true},           {EXPERTS, ABSENT, false},
    {EXPERTS, CHECKPOINTED, true}, {SIGNALS, HEALTHY, false},       {SIGNALS, SLOW, false},
    {SIGNALS, ABSENT, true},       {RECOVERY, HEALTHY, false},      {RECOVERY, SLOW, false},
    {RECOVERY, ABSENT, false},     {RECOVERY, CHECKPOINTED, false}, {RECOVERY, MISSES_SHRINK, true},
    {RECOVERY, MISSES_INIT, true}, {SEPARATE, HEALTHY, false},      {SEPARATE, SLOW, true},
    {SEPARATE, ABSENT, false},     {SEPARATE, CHECKPOINTED, false}, {PAIRS, HEALTHY, false},
    {PAIRS, SLOW, false},
};

/* Of the jobs that are drawn at random, every fourth is healthy. */
static struct scene draw_scene(int seed, const struct sort *sort) {
    static const int meshes[][3] = {{2, 4, 1}, {4, 2, 1}, {4, 2, 2}, {2, 4, 2},
                                    {4, 2, 3}, {4, 4, 2}, {4, 2, 4}, {2, 4, 4}},
                     others[][3] = {{2, 2, 1}, {2, 3, 1}, {4, 2, 1}};
    srandom(seed);
    int mesh = (int)(random() % (sort ? 4 : COUNT_OF(meshes)));
    while (!sort) {
        sort = &sorts[random() % COUNT_OF(sorts)];
        if (is_healthy(sort->fault) != (seed % 4 == 0)) sort = NULL;
    }
    const int *shape = sort->program == MESH ? meshes[mesh] : others[random() % COUNT_OF(others)];
    struct scene scene = {sort->program, sort->fault,  shape[0], shape[1],
                          shape[2],      .seed = seed, judge};
    /* With two ranks of a data group on a host, only the second sends to another. */
    scene.victim = (int)(random() % scene_ranks(&scene)) |
                   (scene.fault == THROTTLED && scene.tensor == 2) << 1;
    return scene;
}

static void verdicts_name_the_planted_cause(void **state) {
    int first = (int)option_number("TEST_SEED", 1), runs = (int)option_number("TEST_RUNS", 0);
    int faulty = 0, healthy = 0, missed = 0, false_alarms = 0;
    for (int i = 0; i < (runs ? runs : COUNT_OF(sorts)); i++) {
        if (!runs && !sorts[i].always_runs) continue;
        struct scene scene = draw_scene(first + i, runs ? NULL : &sorts[i]);
        run(scene);
        const char *verdict = ((const struct progress *)job_shared())->verdict;
        if (*verdict)
            print_message("seed %d, program %d, %dx%dx%d, rank %d, fault %d (%s): %s\n", scene.seed,
                          scene.program, scene.tensor, scene.data, scene.stages, scene.victim,
                          scene.fault, kinds[scene.fault], verdict);
        ++*(is_healthy(scene.fault) ? &healthy : &faulty);
        *(is_healthy(scene.fault) ? &false_alarms : &missed) += *verdict != '\0';
    }
    print_message("%d of %d faults missed, %d false alarms in %d healthy jobs\n", missed, faulty,
                  false_alarms, healthy);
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
    CHECK(ask(scene, "--json") == 1);
    FILE *parser = popen("python3 -m json.tool >/dev/null", "w");
    CHECK(fputs(output, parser) >= 0 && pclose(parser) == 0);
}

static void a_large_job_fits_a_screen_and_names_stay_text(void **state) {
    run((struct scene){MESH, ABSENT, 4, 2, 5, 37, .watch = read_text});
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
    run((struct scene){MESH, ABSENT, 2, 1, 1, 1, .watch = ask_as_nobody});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(verdicts_name_the_planted_cause),
        cmocka_unit_test(a_large_job_fits_a_screen_and_names_stay_text),
        cmocka_unit_test(another_user_learns_nothing),
    };
    return RUN_TESTS(tests);
}
