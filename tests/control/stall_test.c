/* The report of a long wait names the missing ranks, whatever the wait is in.
 * Runs beside background tests. */
#include "base/system.h"
#include "support/job.h"
#include <signal.h>
#include <string.h>
#include <unistd.h>

/* A rank that the report has failed keeps its communicator, so that it causes no other error. */
static void check_timeout(const struct rank *rank, comm_result_t result, int waiters,
                          const char *words) {
    CHECK_RESULT(result, COMM_ERROR_TIMEOUT, words);
    _Atomic int *done = rank->shared;
    for (++*done; *done < waiters;) system_sleep_us(5000);
}

static comm_result_t sum(comm_t comm) {
    int value = 1;
    return comm_all_reduce(&value, &value, 1, COMM_INT32, COMM_SUM, comm, NULL);
}

static void a_rank_that_misses_a_split_is_named(struct rank *rank) {
    comm_t comm = rank_connect(rank, rank->count, NULL), child;
    rank_barrier();
    if (rank->index != 3)
        check_timeout(rank, comm_split(comm, 0, 0, &child, NULL), 4,
                      "Missing: rank 3 (no collective yet)");
    rank_barrier();
    CHECK_OK(comm_abort(comm));
}

static void many_missing_ranks_are_given_as_ranges(struct rank *rank) {
    comm_t comm = rank_connect(rank, rank->count, NULL);
    rank_barrier();
    if (rank->index == 0 || rank->index == 5)
        check_timeout(rank, sum(comm), 2, "rank 7 (no collective yet); in all, ranks 1-4, 6-8");
    rank_barrier();
    CHECK_OK(comm_abort(comm));
}

/* Ranks 0 and 1 wait for 2, which is stopped, and for 3. Ranks 3 and 4 wait in other communicators,
 * each of which has a stopped rank too. So the search meets three silent processes in turn. */
static void a_timeout_fires_although_its_search_is_slow(struct rank *rank) {
    static const int colors[][7] = {
        {0, 0, 0, 0, -1, -1, -1}, {-1, -1, -1, 0, 0, 0, -1}, {-1, -1, -1, -1, 0, -1, 0}};
    comm_t world = rank_connect(rank, rank->count, NULL), comms[3];
    for (int i = 0; i < 3; i++) {
        setenv("COMM_TIMEOUT", i == 0 ? "500ms" : "off", 1);
        int color = colors[i][rank->index];
        CHECK_OK(comm_split(world, color < 0 ? COMM_SPLIT_NO_COLOR : color, 0, &comms[i], NULL));
    }
    rank_barrier();
    if (rank->index == 2 || rank->index >= 5) raise(SIGSTOP);
    if (rank->index >= 3) {
        sum(comms[rank->index - 2]);
        pause();
    }
    check_timeout(rank, sum(comms[0]), 2, "Missing: rank 2 (does not respond");
    CHECK(strstr(comm_get_last_error(NULL), "), rank 3 (no collective yet)"));
    _exit(0);
}

int main(void) {
    unsetenv("TEST_ENGINE");
    const struct CMUnitTest tests[] = {
        JOB_TEST(a_rank_that_misses_a_split_is_named, .nranks = 5, .mode = JOB_PROCESSES,
                 .environment = "COMM_INIT_TIMEOUT=3s"),
        JOB_TEST(many_missing_ranks_are_given_as_ranges, .nranks = 9, .mode = JOB_PROCESSES,
                 .environment = "COMM_TIMEOUT=500ms"),
        JOB_TEST(a_timeout_fires_although_its_search_is_slow, .nranks = 7, .mode = JOB_PROCESSES,
                 .doomed = 0x7c, .limit_s = 20),
    };
    return RUN_TESTS(tests);
}
