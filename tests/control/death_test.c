/* Ranks that die, exit, abort or leave, and what the others are told. Runs on both engines.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/blocked.h"
#include "support/device.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BATCH_BYTES = 4 << 20, LARGE = 200000, SMALL = 100, VICTIM = 2 };

struct board {
    int64_t fault_ms;
    comm_unique_id_t id;
    atomic_int arrived;
};

/* A barrier, once in a job, for ranks of which some may be dead. */
static void meet(const struct rank *rank, int count) {
    struct board *board = rank->shared;
    for (board->arrived++; board->arrived < count;) system_sleep_us(1000);
}

static void start_afresh(struct batch *batch, comm_t broken) {
    const struct rank *rank = batch->rank;
    struct board *board = rank->shared;
    CHECK_OK(comm_abort(broken));
    if (rank->index == 0) CHECK_OK(comm_get_unique_id(&board->id));
    meet(rank, rank->count - 1);
    comm_t comm;
    CHECK_OK(
        comm_init_rank(&comm, rank->count - 1, board->id, rank->index - (rank->index > VICTIM)));
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
    CHECK_OK(comm_destroy(comm));
}

struct ending {
    enum { KILLED, EXITS, ABORTS } how;
    enum { OTHERS_IDLE, OTHERS_WAIT, MID_OPERATION } when;
    bool leaves_child, replayed;
};

static void *kill_soon(void *rank) {
    system_sleep_us(30000);
    outcome_mark_fault(rank);
    kill(getpid(), SIGKILL);
    return NULL;
}

static void meet_end(struct batch *batch, comm_t comm, const struct ending *ending) {
    pid_t survivor = rank_process(0);
    if (ending->leaves_child && fork() == 0) {
        for (int i = 0; i < 1000 && kill(survivor, 0) == 0; i++) system_sleep_us(20000);
        _exit(0);
    }
    pthread_t killer;
    if (ending->when == MID_OPERATION) {
        CHECK(pthread_create(&killer, NULL, kill_soon, batch->rank) == 0);
        const struct trial *trial = outcome_add(batch, comm, CALL_ALL_REDUCE, LARGE, 0);
        for (batch_load(batch);; device_wait(batch->rank->stream))
            CHECK_OK(trial_call(trial, batch->rank->stream));
    }
    outcome_mark_fault(batch->rank);
    if (ending->how == KILLED) raise(SIGKILL);
    if (ending->how == EXITS) _exit(0);
    CHECK_OK(comm_abort(comm));
}

static void lose_a_rank(struct rank *rank) {
    const struct ending *ending = rank->argument;
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, LARGE, 0));
    rank_barrier();
    if (ending->when == OTHERS_WAIT) blocked_await_others(rank, comm, VICTIM);
    if (rank->index == VICTIM) {
        meet_end(batch, comm, ending);
    } else {
        struct outcome outcome = {0};
        while (ending->when != OTHERS_IDLE && outcome.result == COMM_SUCCESS) {
            outcome_add(batch, comm, CALL_ALL_REDUCE, LARGE, 0);
            batch_load(batch);
            outcome = outcome_run(batch, ending->replayed);
        }
        if (ending->when == OTHERS_WAIT) CHECK(outcome.poisoned);
        outcome_await(rank, comm, COMM_ERROR_REMOTE,
                      ending->how == ABORTS ? "rank 2 aborted" : "rank 2 died");
        start_afresh(batch, comm);
    }
    batch_destroy(batch);
}

static void run_ending(struct ending ending) {
    outcome_run_job((struct job){lose_a_rank, &ending, .nranks = 4, .doomed = 1 << VICTIM});
    assert_int_equal(count_occurrences(job_stderr(0), "): rank 2 "), 1);
}

static void survivors_name_a_rank_killed_mid_operation(void **state) {
    for (int layout = 0; layout < 2; layout++)
        run_ending((struct ending){.how = KILLED, .when = MID_OPERATION});
}

static void idle_survivors_name_a_rank_that_exits(void **state) {
    run_ending((struct ending){.how = EXITS, .when = OTHERS_IDLE});
}

static void survivors_name_a_killed_rank_whose_child_lives_on(void **state) {
    run_ending((struct ending){.how = KILLED, .when = OTHERS_WAIT, .leaves_child = true});
}

static void survivors_name_a_rank_that_aborts(void **state) {
    run_ending((struct ending){.how = ABORTS, .when = OTHERS_WAIT, .replayed = true});
}

static void survivors_name_a_rank_lost_in_stages(void **state) {
    static const struct ending endings[] = {{.how = KILLED, .when = MID_OPERATION},
                                            {.how = ABORTS, .when = OTHERS_WAIT, .replayed = true}};
    for (int i = 0; i < COUNT_OF(endings); i++)
        outcome_run_in_stages(
            (struct job){lose_a_rank, &endings[i], .nranks = 4, .doomed = 1 << VICTIM});
}

/* Ranks 0 and 3 of 8 are not neighbours, so nothing links them once the rest have gone. */
static void die_after_the_rest_have_left(struct rank *rank) {
    comm_t comm = rank_connect(rank, rank->count, NULL);
    if (rank->index != 0 && rank->index != 3) CHECK_OK(comm_destroy(comm));
    rank_barrier();
    if (rank->index == 3) {
        system_sleep_us(500000);
        outcome_mark_fault(rank);
        raise(SIGKILL);
    }
    if (rank->index != 0) return;
    outcome_await(rank, comm, COMM_ERROR_REMOTE, "rank 3 died");
    CHECK_OK(comm_abort(comm));
}

static void a_death_is_noticed_after_others_have_left(void **state) {
    outcome_run_job((struct job){die_after_the_rest_have_left, .nranks = 8, .doomed = 1 << 3});
}

static void finish_first(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, LARGE, 0));
    if (rank->index == 0) system_sleep_us(1300000); /* longer than a lost rank's grace */
    if (rank->index < 2)
        CHECK_OK(outcome_of(batch, comm, rank->index ? CALL_RECV : CALL_SEND, LARGE, !rank->index));
    CHECK_OK(comm_destroy(comm));
    batch_destroy(batch);
}

static void a_rank_that_finishes_first_is_no_error(void **state) {
    outcome_run_job((struct job){finish_first, .nranks = 4});
    for (int rank = 0; rank < 4; rank++) assert_null(strstr(job_stderr(rank), "libcomm"));
}

static void exit_when_done(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_BROADCAST, LARGE, 0));
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
    exit(0);
}

static void ranks_that_exit_without_destroying_fail_no_operation(void **state) {
    for (int layout = 0; layout < 3; layout++)
        outcome_run_job((struct job){exit_when_done, .nranks = 4});
}

static void leave_too_early(struct rank *rank) {
    enum call call = *(const enum call *)rank->argument;
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
    if (rank->index != VICTIM) {
        outcome_mark_fault(rank);
        CHECK(outcome_of(batch, comm, call, SMALL, VICTIM) == COMM_ERROR_REMOTE);
        outcome_await(rank, comm, COMM_ERROR_REMOTE, "rank 2 ");
        CHECK(strstr(comm_get_last_error(comm), "destroyed the communicator"));
    }
    CHECK_OK((rank->index == VICTIM ? comm_destroy : comm_abort)(comm));
    batch_destroy(batch);
}

static void waiting_for_a_rank_that_has_left_is_an_error(void **state) {
    outcome_run_job((struct job){leave_too_early, &(enum call){CALL_ALL_REDUCE}, .nranks = 3});
    assert_non_null(strstr(job_stderr(0), "last started all-reduce #1"));
    outcome_run_job((struct job){leave_too_early, &(enum call){CALL_RECV}, .nranks = 3});
}

static void broadcast_to_nobody(struct rank *rank) {
    struct batch *batch = batch_create(rank, 4 * BATCH_BYTES);
    comm_t comm = rank_connect(rank, 2, &(comm_config_t){sizeof(comm_config_t), .max_blocks = 1});
    blocked_await_others(rank, comm, 1);
    if (rank->index == 0) {
        batch_add(
            batch, comm,
            (struct trial){CALL_BROADCAST, COMM_INT32, .count = BATCH_BYTES / 2, .in_place = true});
        batch_load(batch);
        struct outcome outcome = outcome_run(batch, false);
        CHECK(outcome.result == COMM_ERROR_REMOTE && !outcome.poisoned);
    }
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void a_failed_broadcast_leaves_the_roots_data(void **state) {
    outcome_run_job((struct job){broadcast_to_nobody, .nranks = 2});
}

enum { STUCK = 3 };

struct stuck {
    struct rank rank;
    comm_t comm;
    pthread_t thread;
    char *buffer;
    comm_result_t result;
};

static void *get_stuck(void *argument) {
    struct stuck *stuck = argument;
    device_select(&stuck->rank);
    stuck->result = comm_all_reduce(stuck->buffer, stuck->buffer + SMALL, SMALL, COMM_UINT8,
                                    COMM_SUM, stuck->comm, stuck->rank.stream);
    device_wait(stuck->rank.stream);
    return NULL;
}

static void abort_stuck_communicators(struct rank *rank) {
    struct stuck all[STUCK];
    for (int i = 0; i < STUCK; i++) {
        all[i] = (struct stuck){.rank = *rank, .comm = rank_connect(rank, 2, NULL)};
        all[i].rank.stream = device_create_stream();
        all[i].buffer = device_allocate(2 * (size_t)SMALL);
    }
    for (int i = 0; i < STUCK && rank->index == 0; i++)
        CHECK(pthread_create(&all[i].thread, NULL, get_stuck, &all[i]) == 0);
    for (int i = 0; i < STUCK && rank->index == 0; i++) blocked_await(all[i].comm);
    rank_barrier();
    if (rank->index == 1) rank_barrier();
    for (const int *order = rank->argument; *order >= 0; order++) {
        int64_t start_ms = system_now_ms();
        CHECK_OK(comm_abort(all[*order].comm));
        CHECK(system_now_ms() - start_ms < 1000 * outcome_slowdown());
    }
    if (rank->index == 1) return;
    for (int i = 0; i < STUCK; i++) {
        pthread_join(all[i].thread, NULL);
        CHECK(all[i].result == (option_on_gpu() ? COMM_SUCCESS : COMM_ERROR_ABORTED));
        uint8_t output[SMALL];
        device_read(rank, output, all[i].buffer + SMALL, SMALL);
        for (int at = 0; at < SMALL; at++) CHECK(output[at] == 0xff);
    }
    rank_barrier();
}

static void abort_from_another_thread_frees_stuck_communicators_in_any_order(void **state) {
    static const int orders[][STUCK + 1] = {{0, 1, 2, -1}, {2, 0, 1, -1}};
    for (int i = 0; i < COUNT_OF(orders); i++)
        outcome_run_job((struct job){abort_stuck_communicators, orders[i], .nranks = 2,
                                     .environment = "COMM_RELEASE_DELAY=10s"});
}

static void hold_the_stream(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
    int64_t start_ms = system_now_ms();
    CHECK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL + rank->index, 0) == COMM_ERROR_USAGE);
    CHECK(system_now_ms() - start_ms >= 500);
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void a_failed_operation_is_held_for_the_release_delay(void **state) {
    if (!option_on_gpu()) skip_because("on the host there is no stream to hold");
    outcome_run_job(
        (struct job){hold_the_stream, .nranks = 2, .environment = "COMM_RELEASE_DELAY=500ms"});
}

static void ignore(int number) { (void)number; }

static void work_under_signals(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    /* Without SA_RESTART, as a profiler may have it; standard error is a pipe with no reader. */
    int ends[2], saved_stderr = dup(STDERR_FILENO);
    CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    for (int round = 0; round < 3; round++) {
        pid_t child = fork();
        if (child == 0) _exit(0);
        CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, LARGE + round, 0));
        CHECK(TEMP_FAILURE_RETRY(waitpid(child, NULL, 0)) == child);
    }
    CHECK_RESULT(comm_count(comm, NULL), COMM_ERROR_ARGUMENT, "");
    CHECK_OK(comm_destroy(comm));
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    dup2(saved_stderr, STDERR_FILENO);
    batch_destroy(batch);
}

static void signals_forks_and_broken_pipes_disturb_nothing(void **state) {
    for (int layout = 0; layout < 2; layout++)
        outcome_run_job((struct job){work_under_signals, .nranks = 3});
}

/* Rank 2 stands outside, as a batch system does that suspends a job. */
static void time_spent_stopped_counts_against_no_one(struct rank *rank) {
    atomic_bool *has_resumed = rank->shared;
    struct batch *batch = batch_create(rank, 1 << 16);
    comm_t comm = rank_connect(rank, 2, NULL);
    rank_barrier();
    if (rank->index == 2) {
        system_sleep_us(300 * 1000);
        for (int i = 0; i < 2; i++) kill(rank_process(i), SIGSTOP);
        system_sleep_us(3500 * 1000);
        for (int i = 0; i < 2; i++) kill(rank_process(i), SIGCONT);
        system_sleep_us(400 * 1000);
        *has_resumed = true;
    }
    while (rank->index == 1 && !*has_resumed) system_sleep_us(1000);
    if (comm) CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 100, 0));
    rank_leave(rank, comm);
    batch_destroy(batch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(survivors_name_a_rank_killed_mid_operation),
        cmocka_unit_test(idle_survivors_name_a_rank_that_exits),
        cmocka_unit_test(survivors_name_a_killed_rank_whose_child_lives_on),
        cmocka_unit_test(survivors_name_a_rank_that_aborts),
        cmocka_unit_test(survivors_name_a_rank_lost_in_stages),
        cmocka_unit_test(a_death_is_noticed_after_others_have_left),
        cmocka_unit_test(a_rank_that_finishes_first_is_no_error),
        cmocka_unit_test(ranks_that_exit_without_destroying_fail_no_operation),
        cmocka_unit_test(waiting_for_a_rank_that_has_left_is_an_error),
        cmocka_unit_test(a_failed_broadcast_leaves_the_roots_data),
        cmocka_unit_test(abort_from_another_thread_frees_stuck_communicators_in_any_order),
        cmocka_unit_test(a_failed_operation_is_held_for_the_release_delay),
        JOB_TEST(time_spent_stopped_counts_against_no_one, .nranks = 3, .mode = JOB_PROCESSES,
                 .environment = "COMM_TIMEOUT=2500ms"),
        cmocka_unit_test(signals_forks_and_broken_pipes_disturb_nothing),
    };
    return RUN_TESTS(tests);
}
