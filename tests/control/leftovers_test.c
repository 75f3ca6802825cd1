/* Ids that make no communicator leave no thread or port behind, and those that may yet do stay
 * good.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/fault.h"
#include "support/job.h"
#include <unistd.h>

enum { IDS = 20, PAST_EVERY_GRACE_US = 2500000 };

static const comm_config_t nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};

/* What the process holds once everything that it keeps for life is there. */
static struct holdings holdings_at_rest(void) {
    comm_t comm;
    CHECK_OK(comm_init_all(&comm, 1, NULL));
    CHECK_OK(comm_destroy(comm));
    system_sleep_us(20000);
    return holdings_now();
}

/* Rank 0 makes the ids, and each rank aborts half of the inits, some before they can have begun. */
static void aborted_inits_leave_nothing(struct rank *rank) {
    struct holdings before = holdings_at_rest();
    for (int i = 0; i < IDS; i++) {
        comm_unique_id_t id = rank_share_id(rank);
        if (i % 2 != rank->index) continue;
        comm_t comm;
        bool is_early = i % 4 < 2;
        if (is_early) CHECK_OK(comm_group_start());
        comm_init_rank_config(&comm, 2, id, 0, &nonblocking);
        if (!is_early) system_sleep_us(20000);
        CHECK_OK(comm_abort(comm));
        if (is_early) CHECK(comm_group_end() == COMM_IN_PROGRESS);
    }
    holdings_check(before);
    rank_barrier();
}

static void cancel_init(comm_unique_id_t id) {
    comm_t comm, more[2];
    CHECK_OK(comm_group_start());
    CHECK_OK(comm_init_rank(&comm, 1, id, 0));
    CHECK_OK(comm_init_all(more, 2, NULL));
    CHECK_RESULT(comm_init_rank(NULL, 1, id, 0), COMM_ERROR_ARGUMENT, "NULL");
    CHECK_RESULT(comm_group_end(), COMM_ERROR_ARGUMENT, "NULL");
    CHECK(!comm);
}

static void a_cancelled_group_leaves_nothing_and_can_be_tried_again(struct rank *rank) {
    struct holdings before = holdings_at_rest();
    comm_unique_id_t retried = rank_share_id(rank);
    comm_t comm;
    cancel_init(rank_share_id(rank));
    cancel_init(retried);
    CHECK_OK(comm_init_rank(&comm, 1, retried, 0));
    CHECK_OK(comm_destroy(comm));
    holdings_check(before);
}

/* The aborts fall before, during and after the exchange of the child's id. */
static void failed_splits_leave_nothing(struct rank *rank) {
    struct holdings before = holdings_at_rest();
    for (int i = 0; i < IDS; i++) {
        comm_t parent = rank_connect(rank, rank->count, NULL), child;
        rank_barrier();
        comm_split(parent, 0, 0, &child, &nonblocking);
        if (rank->index == 1) {
            system_sleep_us(i * i * 5);
            CHECK_OK(comm_abort(child));
            CHECK_OK(comm_abort(parent));
        }
        rank_barrier();
        CHECK_OK(comm_abort(parent));
        CHECK_OK(comm_abort(child));
    }
    holdings_check(before);
}

static void open_ids_share_a_thread_and_a_port_and_stay_good(struct rank *rank) {
    struct holdings before = holdings_at_rest();
    comm_unique_id_t ids[IDS];
    for (int i = 0; i < IDS; i++) ids[i] = rank_share_id(rank);
    /* An eventfd, and a socket for each of loopback's addresses. */
    holdings_check((struct holdings){before.descriptors + 3, before.threads + 1});
    rank_barrier();
    system_sleep_us(PAST_EVERY_GRACE_US);
    for (int i = IDS - 1; rank->index > 0 && i >= 0; i--) {
        comm_t comm;
        CHECK_OK(comm_init_rank(&comm, 2, ids[i], rank->index - 1));
        CHECK_OK(comm_destroy(comm));
        CHECK_RESULT(comm_init_rank(&comm, 2, ids[i], 0), COMM_ERROR_REMOTE, "used already");
    }
    rank_barrier();
    holdings_check(before);
}

int main(void) {
    unsetenv("TEST_ENGINE");
    const struct CMUnitTest tests[] = {
        JOB_TEST(aborted_inits_leave_nothing, .nranks = 2, .mode = JOB_PROCESSES),
        JOB_TEST(a_cancelled_group_leaves_nothing_and_can_be_tried_again, .nranks = 1),
        JOB_TEST(failed_splits_leave_nothing, .nranks = 3, .mode = JOB_PROCESSES),
        JOB_TEST(open_ids_share_a_thread_and_a_port_and_stay_good, .nranks = 3,
                 .mode = JOB_PROCESSES),
    };
    return RUN_TESTS(tests);
}
