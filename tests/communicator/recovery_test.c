/* Revoke, shrink and grow. Runs on both engines.
 * Runs beside background tests. */
#include "base/system.h"
#include "support/blocked.h"
#include "support/device.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { BATCH_BYTES = 4 << 20, LARGE = 100000, SMALL = 100 };

struct board {
    _Atomic int64_t fault_ms;
    comm_unique_id_t id;
    atomic_int stage;
    _Atomic int64_t slowest_ms;
};

static void await_stage(const struct rank *rank, int stage) {
    while (((struct board *)rank->shared)->stage < stage) system_sleep_us(500);
}

static void check_place(comm_t comm, int rank, int nranks) {
    int actual;
    CHECK_OK(comm_rank(comm, &actual));
    CHECK_THAT(actual == rank, "rank %d, not %d", actual, rank);
    CHECK_OK(comm_count(comm, &actual));
    CHECK_THAT(actual == nranks, "%d ranks, not %d", actual, nranks);
}

static comm_result_t await_init(comm_t comm) {
    while (rank_state_of(comm) == COMM_IN_PROGRESS) system_sleep_us(500);
    return rank_state_of(comm);
}

static void work_and_leave(struct batch *batch, comm_t comm, int rank, int nranks) {
    check_place(comm, rank, nranks);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_GATHER, SMALL, 0));
    CHECK_OK(comm_destroy(comm));
}

/* ---- Losing a rank ---- */

static void go_on_after_a_kill(struct rank *rank) {
    int victim = *(const int *)rank->argument, lost[2], count;
    struct board *board = rank->shared;
    struct batch *batch = batch_create(rank, BATCH_BYTES / (1 + rank->count / 16));
    size_t size = rank->count > 8 ? SMALL : LARGE;
    struct holdings before = holdings_at_start();
    comm_t comm = rank_connect(rank, rank->count, NULL), child;
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, size, 0));
    rank_barrier();
    if (rank->index == victim) {
        board->fault_ms = outcome_clock_ms();
        raise(SIGKILL);
    }
    CHECK(outcome_of(batch, comm, CALL_ALL_REDUCE, size, 0) == COMM_ERROR_REMOTE);
    CHECK_OK(comm_lost_ranks(comm, lost, 2, &count));
    CHECK(count == 1 && lost[0] == victim);
    CHECK_OK(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL));
    CHECK_OK(outcome_of(batch, child, CALL_ALL_REDUCE, size, 0));
    int64_t took_ms = outcome_clock_ms() - board->fault_ms, slowest_ms = board->slowest_ms;
    while (took_ms > slowest_ms &&
           !atomic_compare_exchange_weak(&board->slowest_ms, &slowest_ms, took_ms))
        continue;
    CHECK(rank_state_of(comm) == COMM_ERROR_REVOKED);
    CHECK_OK(comm_abort(comm));
    work_and_leave(batch, child, rank->index - (rank->index > victim), rank->count - 1);
    if (!option_on_gpu()) holdings_check(before);
    batch_destroy(batch);
}

static int64_t time_recovery(int nranks, int hosts, int victim) {
    job_run(&(struct job){go_on_after_a_kill, &victim, nranks, JOB_PROCESSES, hosts,
                          .environment = "COMM_DEBUG=none", .doomed = 1ULL << victim,
                          .limit_s = 200});
    int64_t took_ms = ((struct board *)job_shared())->slowest_ms;
    print_message("rank %d of %d on %d host(s): %ld ms\n", victim, nranks, hosts, took_ms);
    return took_ms;
}

/* TEST_RECOVERY_RANKS times a larger job instead. */
static void survivors_go_on_within_a_second(void **state) {
    int nranks = (int)option_number("TEST_RECOVERY_RANKS", 0);
    if (nranks) {
        assert_true(time_recovery(nranks, nranks / 8, 0) > 0);
        return;
    }
    bool is_timed = outcome_slowdown() == 1;
    for (int victim = 0; victim < 8; victim += is_timed ? 1 : 7)
        for (int hosts = 1; hosts <= 4; hosts += 3)
            assert_true(time_recovery(8, hosts, victim) < 1000 || !is_timed);
}

static size_t finished_count(comm_t comm) {
    size_t count;
    CHECK_OK(comm_finished_count(comm, &count));
    return count;
}

/* The root finishes a broadcast that rank 1 never starts, and then fails in a launch of `calls`. */
static void agree_on_what_has_finished(struct batch *batch, size_t size, int calls) {
    struct rank *rank = batch->rank;
    comm_t comm = rank_connect(rank, 3, NULL), child;
    for (int i = 0; i < 5; i++) CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
    if (rank->index != 1) CHECK_OK(outcome_of(batch, comm, CALL_BROADCAST, 1, 0));
    rank_barrier();
    if (rank->index == 2) CHECK_OK(comm_abort(comm));
    if (rank->index == 2) return;
    if (rank->index == 0) {
        for (int i = 0; i < calls; i++) outcome_add(batch, comm, CALL_ALL_REDUCE, size, 0);
        batch_load(batch);
        CHECK(outcome_run(batch, calls > 1).poisoned == calls);
    }
    while (rank_state_of(comm) == COMM_SUCCESS) system_sleep_us(1000);
    CHECK(finished_count(comm) == 6U - rank->index);
    CHECK_OK(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL));
    CHECK(finished_count(comm) == 5 && finished_count(child) == 0);
    CHECK_OK(comm_abort(comm));
    work_and_leave(batch, child, rank->index, 2);
}

static void survivors_learn_what_has_finished_on_all(struct rank *rank) {
    struct batch *batch = batch_create(rank, 2UL * BATCH_BYTES);
    agree_on_what_has_finished(batch, SMALL, 1);
    agree_on_what_has_finished(batch, SMALL, 3);
    agree_on_what_has_finished(batch, 4UL * LARGE, 1);
    batch_destroy(batch);
}

static void a_list_leaves_a_healthy_parent_in_order(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 4, NULL), child;
    int odd[] = {3, 1, 3}, even[] = {0, 2};
    for (int round = 0; round < 2; round++) {
        CHECK_OK(rank->index % 2 ? comm_shrink(comm, even, 2, &child, NULL)
                                 : comm_shrink(comm, odd, 3 - round, &child, NULL));
        work_and_leave(batch, child, rank->index / 2, 2);
    }
    if (rank->index > 0) {
        CHECK_OK(comm_shrink(comm, even, 1, &child, NULL));
        work_and_leave(batch, child, rank->index - 1, 3);
    }
    work_and_leave(batch, comm, rank->index, 4);
    batch_destroy(batch);
}

static void a_parent_that_stays_in_use_counts_on(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 3, NULL), child = NULL;
    for (size_t done = 0; done < 6; done++) {
        if (done == 2 && rank->index < 2) CHECK_OK(comm_shrink(comm, (int[]){2}, 1, &child, NULL));
        CHECK(finished_count(comm) == done);
        CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
    }
    rank_barrier();
    CHECK_OK(comm_revoke(comm));
    CHECK(finished_count(comm) == 6);
    CHECK_OK(comm_destroy(child));
    CHECK_OK(comm_destroy(comm));
    batch_destroy(batch);
}

static void a_list_that_forgets_a_dead_rank_names_it(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 4, NULL), child;
    rank_barrier();
    if (rank->index < 2) raise(SIGKILL);
    CHECK_RESULT(comm_shrink(comm, (int[]){1}, 1, &child, NULL), COMM_ERROR_REMOTE,
                 "rank 0 is needed");
    CHECK(!child);
    CHECK_OK(comm_shrink(comm, (int[]){1, 0}, 2, &child, NULL));
    CHECK_OK(comm_abort(comm));
    work_and_leave(batch, child, rank->index - 2, 2);
    batch_destroy(batch);
}

static void lists_that_differ_are_an_error(struct rank *rank) {
    comm_t comm = rank_connect(rank, 4, NULL), child;
    if (rank->index < 2)
        CHECK(comm_shrink(comm, (int[]){2, 3}, 1 + rank->index, &child, NULL) != COMM_SUCCESS);
    if (rank->index == 2) CHECK(comm_shrink(comm, (int[]){3}, 1, &child, NULL) != COMM_SUCCESS);
    rank_barrier();
    CHECK_OK(comm_destroy(comm));
}

static void lists_that_differ_are_named(void **state) {
    job_run(&(struct job){lists_that_differ_are_an_error, .nranks = 4});
    assert_non_null(strstr(job_stderr(0), "exclude different ranks"));
}

static void a_rank_that_never_comes_is_named_and_cannot_go_on_alone(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    struct board *board = rank->shared;
    comm_t comm = rank_connect(rank, 3, NULL), child;
    if (rank->index == 1) {
        await_stage(rank, 2);
        CHECK_RESULT(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL), COMM_ERROR_TIMEOUT,
                     "gone on without");
        CHECK_OK(comm_abort(comm));
    } else {
        CHECK_RESULT(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL), COMM_ERROR_TIMEOUT,
                     "rank 1 did not come to the shrink");
        CHECK_OK(comm_shrink(comm, (int[]){1}, 1, &child, NULL));
        CHECK_OK(comm_abort(comm));
        board->stage++;
        work_and_leave(batch, child, rank->index / 2, 2);
    }
    batch_destroy(batch);
}

static void abort_ends_a_shrink_that_waits(struct rank *rank) {
    comm_t comm = rank_connect(rank, 3, NULL), child = NULL;
    comm_config_t config = {.size = sizeof config, .nonblocking = 1};
    if (rank->index < 2) {
        CHECK(comm_shrink(comm, (int[]){!rank->index}, 1, &child, &config) == COMM_IN_PROGRESS);
        system_sleep_us(100000);
        CHECK(rank_state_of(child) == COMM_IN_PROGRESS);
        CHECK_RESULT(comm_revoke(child), COMM_ERROR_USAGE, "has not come up");
    }
    rank_barrier();
    int64_t start_ms = system_now_ms();
    if (rank->index == 1) {
        CHECK_OK(comm_abort(comm));
        CHECK(await_init(child) == COMM_ERROR_ABORTED);
    }
    rank_barrier(); /* Rank 2's destroy would end the shrink too. */
    CHECK_OK(comm_abort(child));
    CHECK_OK(comm_destroy(comm));
    CHECK(system_now_ms() - start_ms < 2000L * outcome_slowdown());
}

/* ---- Revoking ---- */

static void revoke_ends_a_stuck_operation_and_allows_a_split(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 3, NULL), child;
    rank_barrier();
    if (rank->index == 0) {
        pthread_t watchdog = blocked_revoke(comm);
        outcome_add(batch, comm, CALL_ALL_REDUCE, SMALL, 0);
        batch_load(batch);
        CHECK(outcome_run(batch, false).poisoned == 1);
        pthread_join(watchdog, NULL);
    } else {
        while (rank_state_of(comm) == COMM_SUCCESS) system_sleep_us(1000);
        CHECK(strstr(comm_get_last_error(comm), "rank 0 revoked the communicator"));
    }
    CHECK_OK(comm_revoke(comm));
    CHECK(rank_state_of(comm) == COMM_ERROR_REVOKED);
    int count;
    CHECK_OK(comm_lost_ranks(comm, NULL, 0, &count));
    CHECK(count == 0);
    CHECK_RESULT(comm_broadcast(NULL, NULL, 0, COMM_INT8, 0, comm, rank->stream),
                 COMM_ERROR_REVOKED, "has been revoked");
    CHECK_RESULT(comm_grow(comm, 4, NULL, &child, NULL), COMM_ERROR_REVOKED, "Shrink it first");
    CHECK_OK(
        comm_split(comm, rank->index == 1 ? COMM_SPLIT_NO_COLOR : 0, -rank->index, &child, NULL));
    if (rank->index != 1) work_and_leave(batch, child, !rank->index, 2);
    CHECK_OK(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL));
    CHECK_OK(comm_destroy(comm));
    work_and_leave(batch, child, rank->index, 3);
    batch_destroy(batch);
}

/* ---- Growing ---- */

static comm_unique_id_t share_grow_id(struct rank *rank, comm_t comm, int maker) {
    struct board *board = rank->shared;
    rank_barrier();
    if (rank->index == maker) CHECK_OK(comm_get_grow_id(comm, &board->id));
    rank_barrier();
    return board->id;
}

static void members_keep_their_numbers_as_newcomers_join(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 2, NULL), child = NULL;
    for (int members = 2, nranks = 3; nranks <= 5; members = nranks, nranks += 2) {
        comm_unique_id_t id = share_grow_id(rank, comm, members - 1);
        if (rank->index < members) {
            CHECK_OK(comm_grow(comm, nranks, rank->index == 2 ? &id : NULL, &child, NULL));
            work_and_leave(batch, comm, rank->index, members);
        } else if (rank->index < nranks) {
            CHECK_OK(comm_init_rank(&child, nranks, id, rank->index));
        }
        comm = child;
    }
    work_and_leave(batch, comm, rank->index, 5);
    batch_destroy(batch);
}

static void a_grow_that_is_refused_tells_the_newcomer(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 2, NULL), child;
    if (comm) CHECK_RESULT(comm_grow(comm, 3, NULL, &child, NULL), COMM_ERROR_USAGE, "grow_id");
    comm_unique_id_t id = share_grow_id(rank, comm, 0);
    const char *cause = "rank 0 grows to 3 ranks, but rank 1 to 4";
    if (comm) {
        CHECK_RESULT(comm_grow(comm, 3 + rank->index, NULL, &child, NULL), COMM_ERROR_USAGE, cause);
        CHECK_RESULT(comm_grow(comm, 3, &id, &child, NULL), COMM_ERROR_USAGE, "made this id");
    } else {
        CHECK_RESULT(comm_init_rank(&child, 3, id, 2), COMM_ERROR_REMOTE, cause);
    }
    id = share_grow_id(rank, comm, 1);
    if (comm)
        work_and_leave(batch, comm, rank->index, 2);
    else
        CHECK_RESULT(comm_init_rank(&child, 3, id, 2), COMM_ERROR_REMOTE, "has been freed");
    rank_barrier();
    batch_destroy(batch);
}

static void a_death_before_a_grow_ends_it_for_all(struct rank *rank) {
    comm_t comm = rank_connect(rank, 3, NULL), child;
    comm_unique_id_t id = share_grow_id(rank, comm, 0);
    if (rank->index == 1) raise(SIGKILL);
    CHECK_RESULT(comm ? comm_grow(comm, 4, NULL, &child, NULL) : comm_init_rank(&child, 4, id, 3),
                 COMM_ERROR_REMOTE, "rank 1 died");
    if (!comm) ((struct board *)rank->shared)->stage++;
    await_stage(rank, 1);
    CHECK_OK(comm_abort(comm));
}

static void bad_arguments_are_refused_and_harm_nothing(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 2, NULL), child;
    int count;
    CHECK_RESULT(comm_shrink(comm, NULL, 1, &child, NULL), COMM_ERROR_ARGUMENT, "is NULL");
    CHECK_RESULT(comm_shrink(comm, NULL, -2, &child, NULL), COMM_ERROR_ARGUMENT, "negative");
    CHECK_RESULT(comm_shrink(comm, (int[]){2}, 1, &child, NULL), COMM_ERROR_ARGUMENT, "rank 2");
    CHECK_RESULT(comm_shrink(comm, &rank->index, 1, &child, NULL), COMM_ERROR_ARGUMENT, "must not");
    CHECK_RESULT(comm_shrink(comm, NULL, COMM_SHRINK_LOST, NULL, NULL), COMM_ERROR_ARGUMENT,
                 "NULL");
    CHECK_RESULT(comm_shrink(NULL, NULL, 0, &child, NULL), COMM_ERROR_ARGUMENT, "NULL");
    CHECK_RESULT(comm_grow(comm, 2, NULL, &child, NULL), COMM_ERROR_ARGUMENT, "cannot grow to 2");
    CHECK_RESULT(comm_get_grow_id(comm, NULL), COMM_ERROR_ARGUMENT, "NULL");
    CHECK_RESULT(comm_lost_ranks(comm, NULL, 1, &count), COMM_ERROR_ARGUMENT, "NULL");
    CHECK_RESULT(comm_revoke(NULL), COMM_ERROR_ARGUMENT, "NULL");
    work_and_leave(batch, comm, rank->index, 2);
    batch_destroy(batch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(survivors_go_on_within_a_second),
        JOB_TEST(survivors_learn_what_has_finished_on_all, .nranks = 3,
                 .environment = "COMM_ALGO=direct"),
        JOB_TEST(a_list_leaves_a_healthy_parent_in_order, .nranks = 4),
        JOB_TEST(a_parent_that_stays_in_use_counts_on, .nranks = 3),
        JOB_TEST(a_list_that_forgets_a_dead_rank_names_it, .nranks = 4, .mode = JOB_PROCESSES,
                 .doomed = 3),
        cmocka_unit_test(lists_that_differ_are_named),
        JOB_TEST(a_rank_that_never_comes_is_named_and_cannot_go_on_alone, .nranks = 3,
                 .mode = JOB_PROCESSES, .environment = "COMM_INIT_TIMEOUT=3s"),
        JOB_TEST(abort_ends_a_shrink_that_waits, .nranks = 3),
        JOB_TEST(revoke_ends_a_stuck_operation_and_allows_a_split, .nranks = 3,
                 .mode = JOB_PROCESSES),
        JOB_TEST(members_keep_their_numbers_as_newcomers_join, .nranks = 5, .mode = JOB_PROCESSES,
                 .hosts = 2),
        JOB_TEST(a_grow_that_is_refused_tells_the_newcomer, .nranks = 3, .mode = JOB_PROCESSES),
        JOB_TEST(a_death_before_a_grow_ends_it_for_all, .nranks = 4, .mode = JOB_PROCESSES,
                 .doomed = 1 << 1),
        JOB_TEST(bad_arguments_are_refused_and_harm_nothing, .nranks = 2),
    };
    return RUN_TESTS(tests);
}
