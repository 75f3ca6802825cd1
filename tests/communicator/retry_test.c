/* A shrink or a grow that fails gives every rank the real cause, and can be tried again.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/outcome.h"
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct board {
    comm_unique_id_t id;
    atomic_int stage;
};

static const comm_config_t nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};

static void await_stage(const struct rank *rank, int stage) {
    while (((struct board *)rank->shared)->stage < stage) system_sleep_us(2000);
}

static void pass_stage(const struct rank *rank) { ((struct board *)rank->shared)->stage++; }

static comm_result_t count_ranks(comm_t comm, int *count) {
    *count = 1;
    return comm_all_reduce(count, count, 1, COMM_INT32, COMM_SUM, comm, NULL);
}

static void check_size(comm_t comm, int nranks) {
    int count;
    CHECK_OK(count_ranks(comm, &count));
    CHECK(count == nranks);
}

static void leave(comm_t parent, comm_t child, int nranks) {
    check_size(child, nranks);
    CHECK_OK(comm_destroy(child));
    CHECK_OK(comm_abort(parent));
}

/* Init itself must not meet a short limit, so a first communicator gathers the ranks. */
static comm_t connect_with_short_limit(struct rank *rank, int nranks) {
    comm_t first = rank_connect(rank, nranks, NULL), comm = NULL;
    setenv("COMM_INIT_TIMEOUT", outcome_slowdown() > 1 ? "8s" : "3s", 1);
    if (first) CHECK_OK(comm_split(first, 0, 0, &comm, NULL));
    rank_barrier();
    CHECK_OK(comm_destroy(first));
    return comm;
}

static void a_stopped_rank_is_named_to_all_and_may_come_later(struct rank *rank) {
    int stopped = *(const int *)rank->argument;
    comm_t comm = connect_with_short_limit(rank, rank->count), child;
    if (rank->index == stopped) {
        raise(SIGSTOP);
    } else {
        char words[64];
        snprintf(words, sizeof words, "rank %d did not come to the shrink", stopped);
        CHECK_RESULT(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL), COMM_ERROR_TIMEOUT,
                     words);
        pass_stage(rank);
        await_stage(rank, rank->count - 1);
        kill(rank_process(stopped), SIGCONT);
    }
    rank_barrier();
    CHECK_OK(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL));
    leave(comm, child, rank->count);
}

static void a_shrink_follows_any_number_of_aborted_ones(struct rank *rank) {
    comm_t comm = rank_connect(rank, rank->count, NULL), child;
    for (int count = 0; count >= COMM_SHRINK_LOST; count--) {
        for (int tries = 0; tries < rank->index % 3; tries++) {
            CHECK(comm_shrink(comm, NULL, count, &child, &nonblocking) == COMM_IN_PROGRESS);
            CHECK_OK(comm_abort(child));
        }
        rank_barrier();
        comm_result_t result;
        while ((result = comm_shrink(comm, NULL, count, &child, NULL)) == COMM_ERROR_REMOTE)
            CHECK(strstr(comm_get_last_error(NULL), "aborted the shrink"));
        CHECK_OK(result);
        leave(NULL, child, rank->count);
    }
    rank_barrier();
    CHECK_OK(comm_abort(comm));
}

static void a_shrink_gives_all_the_cause_of_a_failed_init(struct rank *rank) {
    comm_t comm = rank_connect(rank, rank->count, NULL), child;
    if (rank->index == 2) setenv("COMM_TIMEOUT", "soon", 1);
    CHECK(comm_shrink(comm, NULL, 0, &child, NULL) != COMM_SUCCESS);
    const char *text = comm_get_last_error(NULL);
    CHECK_THAT(strstr(text, "COMM_TIMEOUT") && !strstr(text, "parent"), "%s", text);
    unsetenv("COMM_TIMEOUT");
    CHECK_OK(comm_shrink(comm, NULL, 0, &child, NULL));
    check_size(comm, rank->count);
    rank_barrier();
    leave(comm, child, rank->count);
}

/* The last rank of the job is the newcomer, and the last of the communicator. */
static comm_t grow(struct rank *rank, comm_t comm, int nranks) {
    struct board *board = rank->shared;
    comm_t child;
    if (rank->index == 0) CHECK_OK(comm_get_grow_id(comm, &board->id));
    if (rank->index == 0) pass_stage(rank);
    await_stage(rank, rank->count);
    CHECK_OK(comm ? comm_grow(comm, nranks, NULL, &child, NULL)
                  : comm_init_rank(&child, nranks, board->id, nranks - 1));
    return child;
}

static void a_grow_follows_one_that_failed(struct rank *rank) {
    bool is_aborted = rank->argument;
    int members = rank->count - 1;
    comm_t comm = is_aborted ? rank_connect(rank, members, NULL)
                             : connect_with_short_limit(rank, members),
           child;
    comm_unique_id_t id;
    if (rank->index == 0) CHECK_OK(comm_get_grow_id(comm, &id));
    if (is_aborted && rank->index == 1) {
        CHECK(comm_grow(comm, rank->count, NULL, &child, &nonblocking) == COMM_IN_PROGRESS);
        system_sleep_us(200000);
        CHECK_OK(comm_abort(child));
    } else if (comm) {
        CHECK(comm_grow(comm, rank->count, NULL, &child, NULL) != COMM_SUCCESS);
        const char *text = comm_get_last_error(NULL);
        CHECK_THAT(is_aborted ? strstr(text, "rank 1 ") && strstr(text, "aborted")
                              : !!strstr(text, "rank 3 of 4 did not come"),
                   "%s", text);
        CHECK_THAT(!strstr(text, "parent"), "%s", text);
    }
    if (comm) check_size(comm, members);
    if (comm) pass_stage(rank);
    await_stage(rank, members);
    leave(comm, grow(rank, comm, rank->count), rank->count);
}

static void a_replacement_has_a_job_rank_of_its_own(struct rank *rank) {
    comm_t first = rank_connect(rank, 3, NULL), comm = NULL;
    rank_barrier();
    pass_stage(rank);
    if (rank->index == 1) raise(SIGKILL);
    if (first) CHECK_OK(comm_shrink(first, NULL, COMM_SHRINK_LOST, &comm, NULL));
    struct board *board = rank->shared;
    if (rank->index == 0) CHECK_OK(comm_get_grow_id(comm, &board->id));
    if (rank->index == 0) pass_stage(rank);
    await_stage(rank, rank->count + 1);
    comm_t child;
    CHECK_OK(comm ? comm_grow(comm, 3, NULL, &child, NULL)
                  : comm_init_rank(&child, 3, board->id, 2));
    pass_stage(rank);
    await_stage(rank, rank->count + 4);
    if (!comm) raise(SIGKILL);
    int count;
    CHECK(count_ranks(child, &count) == COMM_ERROR_REMOTE);
    const char *text = comm_get_last_error(child);
    CHECK_THAT(strstr(text, "is job rank 3 (") && !strstr(text, "First cause"), "%s", text);
    pass_stage(rank);
    await_stage(rank, rank->count + 6);
    comm_abort(first);
    comm_abort(comm);
    comm_abort(child);
}

/* Rank 1 keeps the subgroup until the others' abort has failed it. */
static void an_abort_that_broke_nothing_is_no_first_cause(struct rank *rank) {
    comm_t comm = rank_connect(rank, 3, NULL), subgroup;
    CHECK_OK(comm_split(comm, 0, 0, &subgroup, NULL));
    rank_barrier();
    while (rank->index == 1 && rank_state_of(subgroup) == COMM_SUCCESS) system_sleep_us(5000);
    CHECK_OK(comm_abort(subgroup));
    rank_barrier();
    if (rank->index == 2) raise(SIGKILL);
    int count;
    CHECK_RESULT(count_ranks(comm, &count), COMM_ERROR_REMOTE, "rank 2 died");
    CHECK_THAT(!strstr(comm_get_last_error(comm), "aborted"), "%s", comm_get_last_error(comm));
    pass_stage(rank);
    await_stage(rank, 2);
    CHECK_OK(comm_abort(comm));
}

#define PROCESSES .mode = JOB_PROCESSES, .environment = "RANK="

int main(void) {
    unsetenv("TEST_ENGINE");
    const struct CMUnitTest tests[] = {
        JOB_TEST_AS(a_stopped_rank_is_named_to_all_and_may_come_later, "_if_it_would_lead",
                    .argument = &(int){0}, .nranks = 5, PROCESSES),
        JOB_TEST(a_stopped_rank_is_named_to_all_and_may_come_later, .argument = &(int){2},
                 .nranks = 4, PROCESSES),
        JOB_TEST(a_shrink_follows_any_number_of_aborted_ones, .nranks = 4, PROCESSES),
        JOB_TEST(a_shrink_gives_all_the_cause_of_a_failed_init, .nranks = 4, PROCESSES),
        JOB_TEST_AS(a_grow_follows_one_that_failed, "_by_an_abort", .argument = "", .nranks = 4,
                    PROCESSES),
        JOB_TEST_AS(a_grow_follows_one_that_failed, "_without_a_newcomer", .nranks = 4, PROCESSES),
        JOB_TEST(a_replacement_has_a_job_rank_of_its_own, .nranks = 4, PROCESSES,
                 .doomed = 1 << 1 | 1 << 3),
        JOB_TEST(an_abort_that_broke_nothing_is_no_first_cause, .nranks = 3, PROCESSES,
                 .doomed = 1 << 2),
    };
    return RUN_TESTS(tests);
}
