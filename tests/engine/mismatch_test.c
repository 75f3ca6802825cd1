/* Ranks that disagree on an operation, or come late to it. Runs on both engines.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum { BATCH_BYTES = 25 << 20, ODD_RANK = 1 };

struct side {
    enum call call;
    size_t count;
    comm_type_t type;
    comm_op_t op;
    int root;
    const char *words;
};

struct disagreement {
    long nranks;
    struct side usual, odd;
    bool spoils_all; /* every output depends on both sides */
};

static void disagree(struct rank *rank) {
    const struct disagreement *disagreement = rank->argument;
    const struct side *side = rank->index == ODD_RANK ? &disagreement->odd : &disagreement->usual;
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 10, 0));
    batch_add(batch, comm,
              (struct trial){side->call, side->type, side->op, side->count, .root = side->root});
    batch_load(batch);
    rank_barrier();
    outcome_mark_fault(rank);
    struct outcome outcome = outcome_run(batch, /*replayed=*/rank->index % 2);
    if (disagreement->spoils_all) CHECK(outcome.result == COMM_ERROR_USAGE);
    outcome_await(rank, comm, COMM_ERROR_USAGE, disagreement->odd.words);
    CHECK_THAT(strstr(comm_get_last_error(comm), disagreement->usual.words), "%s",
               comm_get_last_error(comm));
    rank_barrier();
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void run(struct disagreement disagreement) {
    outcome_run_job((struct job){disagree, &disagreement, .nranks = disagreement.nranks});
}

#define SUM(count) CALL_ALL_REDUCE, count, COMM_FLOAT32, COMM_SUM, 0
#define FLOATS(call, count, root) call, count, COMM_FLOAT32, COMM_SUM, root

static void different_counts_are_named(void **state) {
    run((struct disagreement){4,
                              {SUM(262144), "all-reduce #2 does not match"},
                              {SUM(262140), "rank 1 passed 262140 float32"},
                              .spoils_all = true});
    run((struct disagreement){
        2, {SUM(8), "rank 0 passed 8 "}, {SUM(9), "rank 1 passed 9 "}, .spoils_all = true});
    run((struct disagreement){
        2, {SUM(8), "rank 0 passed 8 "}, {SUM(0), "rank 1 passed 0 "}, .spoils_all = false});
}

static void counts_that_pick_different_algorithms_are_named(void **state) {
    for (int layout = 0; layout < 3; layout++)
        run((struct disagreement){4,
                                  {SUM(4), "passed 4 float32"},
                                  {SUM(1 << 20), "rank 1 passed 1048576 float32"},
                                  .spoils_all = true});
}

/* Where ranks share a GPU, 12 MiB start with a gate, whose part for each rank depends on
 * the root. */
static void disagreements_at_a_gate_are_named(void **state) {
    enum { GATED = 3 << 20 };
    static const struct disagreement cases[] = {{4,
                                                 {SUM(GATED), "passed 3145728 float32"},
                                                 {SUM(GATED - 1), "rank 1 passed 3145727"},
                                                 true},
                                                {4,
                                                 {FLOATS(CALL_REDUCE, GATED, 0), "with root 0"},
                                                 {FLOATS(CALL_REDUCE, GATED, 2), "with root 2"},
                                                 false}};
    if (!option_on_gpu()) skip_because("the host engine has no gates");
    for (int i = 0; i < COUNT_OF(cases); i++)
        job_run(&(struct job){disagree, &cases[i], .nranks = 4, .mode = JOB_PROCESSES,
                              .environment = "SIM_DEVICES=1 SIM_MULTIPROCESSORS=16"});
}

static void disagreements_in_stages_are_named(void **state) {
    static const struct disagreement cases[] = {
        {4, {SUM(8), "passed 8 "}, {SUM(9), "rank 1 passed 9 "}, true},
        {4, {SUM(4), "passed 4 "}, {SUM(1 << 20), "rank 1 passed 1048576 "}, true},
        {6, {SUM(262144), "passed 262144 "}, {SUM(262140), "rank 1 passed 262140 "}, true},
        {4,
         {SUM(1000), "called all-reduce"},
         {FLOATS(CALL_ALL_GATHER, 1000, 0), "rank 1 called all-gather"},
         true},
        {4,
         {FLOATS(CALL_REDUCE, 1000, 0), "with root 0"},
         {FLOATS(CALL_REDUCE, 1000, 2), "with root 2"},
         false}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        outcome_run_in_stages((struct job){disagree, &cases[i], .nranks = cases[i].nranks});
}

static void different_types_and_operators_are_named(void **state) {
    run((struct disagreement){
        3,
        {SUM(1000), "passed 1000 float32"},
        {CALL_ALL_REDUCE, 1000, COMM_INT32, COMM_SUM, 0, "rank 1 passed 1000 int32"},
        .spoils_all = true});
    run((struct disagreement){3,
                              {SUM(1000), "with operator sum"},
                              {CALL_ALL_REDUCE, 1000, COMM_FLOAT32, COMM_MAX, 0,
                               "rank 1 passed 1000 float32 with operator max"},
                              .spoils_all = true});
}

static void different_collectives_are_named(void **state) {
    run((struct disagreement){3,
                              {SUM(1000), "called all-reduce on 1000 float32"},
                              {FLOATS(CALL_ALL_GATHER, 1000, 0), "rank 1 called all-gather"},
                              .spoils_all = true});
}

static void roots_that_wait_for_each_other_are_named(void **state) {
    run((struct disagreement){
        2,
        {FLOATS(CALL_BROADCAST, 10, 1), "rank 0 passed 10 float32 with root 1"},
        {FLOATS(CALL_BROADCAST, 10, 0), "rank 1 passed 10 float32 with root 0"},
        .spoils_all = true});
}

static void roots_that_both_finish_are_named(void **state) {
    run((struct disagreement){
        2,
        {FLOATS(CALL_BROADCAST, 10, 0), "rank 0 passed 10 float32 with root 0"},
        {FLOATS(CALL_BROADCAST, 10, 1), "rank 1 passed 10 float32 with root 1"},
        .spoils_all = false});
}

static void a_send_and_its_receive_of_different_sizes_are_named(void **state) {
    run((struct disagreement){2,
                              {FLOATS(CALL_SEND, 300000, 1), "rank 0 sent 1200000 bytes"},
                              {FLOATS(CALL_RECV, 8, 0), "rank 1 expected 32 bytes"},
                              .spoils_all = false});
    run((struct disagreement){2,
                              {FLOATS(CALL_SEND, 8, 1), "rank 0 sent 32 bytes"},
                              {FLOATS(CALL_RECV, 9, 0), "rank 1 expected 36 bytes"},
                              .spoils_all = false});
}

enum { LATE_RANK = 1, STOPPED_RANK = 3, STALL_RANKS = 5 };

static void await_report(void) {
    for (int rank = 0;; rank = (rank + 1) % STALL_RANKS) {
        char path[64];
        struct stat output;
        snprintf(path, sizeof path, "/proc/%d/fd/2", rank_process(rank));
        CHECK(stat(path, &output) == 0);
        if (output.st_size > 0) return;
        system_sleep_us(5000);
    }
}

static const char *short_limit(const char *name) {
    static char assignment[64];
    snprintf(assignment, sizeof assignment, "%s=%dms", name, 500 * outcome_slowdown());
    return assignment;
}

/* One rank sleeps and one is stopped, until a little after some rank has reported. */
static void come_late(struct rank *rank) {
    bool times_out = *(const bool *)rank->argument;
    struct batch *batch = batch_create(rank, 1 << 20);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    rank_barrier();
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_GATHER, 10, 0));
    system_sleep_us(600000); /* for the news of it to reach the next rank */
    rank_barrier();
    if (rank->index == STOPPED_RANK) raise(SIGSTOP);
    if (rank->index == LATE_RANK) {
        await_report();
        system_sleep_us(300000); /* a second report would show */
        kill(rank_process(STOPPED_RANK), SIGCONT);
    }
    comm_result_t result = outcome_of(batch, comm, CALL_ALL_REDUCE, 10, 0);
    if (times_out)
        outcome_await(rank, comm, COMM_ERROR_TIMEOUT, "all-reduce #2 of 10 float32 timed out");
    else
        CHECK_OK(result);
    rank_barrier();
    CHECK_OK((times_out ? comm_abort : comm_destroy)(comm));
    batch_destroy(batch);
}

static void assert_names_the_missing(const char *report) {
    if (!strstr(report, "Missing: rank 1 (last started all-gather #1 of 10 float32), "
                        "rank 3 (does not respond, perhaps stopped; as last heard, "
                        "last started all-gather #1 of 10 float32)") ||
        !strstr(report, "Cause: job rank 3 (") ||
        !strstr(report, ") does not respond and may be stopped, which holds up"))
        fail_msg("the report does not name ranks 1 and 3: %s", report);
}

static void one_warning_names_late_and_stopped_ranks_and_the_job_goes_on(void **state) {
    outcome_run_job((struct job){come_late, &(bool){false}, .nranks = STALL_RANKS,
                                 .environment = short_limit("COMM_STALL_WARNING")});
    int reports = 0;
    for (int rank = 0; rank < STALL_RANKS; rank++) {
        int own = count_occurrences(job_stderr(rank), "has been waiting");
        if (own) assert_names_the_missing(job_stderr(rank));
        reports += own;
    }
    assert_int_equal(reports, 1);
}

static void a_timeout_names_late_and_stopped_ranks(void **state) {
    outcome_run_job((struct job){come_late, &(bool){true}, .nranks = STALL_RANKS,
                                 .environment = short_limit("COMM_TIMEOUT")});
    for (int rank = 0; rank < STALL_RANKS; rank++) assert_names_the_missing(job_stderr(rank));
}

static void both_receive(struct rank *rank) {
    struct batch *batch = batch_create(rank, 1 << 20);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    rank_barrier();
    CHECK(outcome_of(batch, comm, CALL_RECV, 10, 1 - rank->index) == COMM_ERROR_TIMEOUT);
    outcome_await(rank, comm, COMM_ERROR_TIMEOUT, "waits to receive from rank");
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void a_timeout_shows_receives_that_wait_for_each_other(void **state) {
    for (int layout = 0; layout < 2; layout++)
        outcome_run_job(
            (struct job){both_receive, .nranks = 2, .environment = short_limit("COMM_TIMEOUT")});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(different_counts_are_named),
        cmocka_unit_test(counts_that_pick_different_algorithms_are_named),
        cmocka_unit_test(disagreements_at_a_gate_are_named),
        cmocka_unit_test(disagreements_in_stages_are_named),
        cmocka_unit_test(different_types_and_operators_are_named),
        cmocka_unit_test(different_collectives_are_named),
        cmocka_unit_test(roots_that_wait_for_each_other_are_named),
        cmocka_unit_test(roots_that_both_finish_are_named),
        cmocka_unit_test(a_send_and_its_receive_of_different_sizes_are_named),
        cmocka_unit_test(one_warning_names_late_and_stopped_ranks_and_the_job_goes_on),
        cmocka_unit_test(a_timeout_names_late_and_stopped_ranks),
        cmocka_unit_test(a_timeout_shows_receives_that_wait_for_each_other),
    };
    return RUN_TESTS(tests);
}
