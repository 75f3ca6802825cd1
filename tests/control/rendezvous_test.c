/* Init that goes wrong, and init by COMM_ID, as a program sees them.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/fault.h"
#include "support/outcome.h"
#include "support/verdict.h"
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { RANKS = 4, ODD_RANK = 2, PROMPT_MS = 3000 };

/* What the odd rank does, and what all are then told. */
struct mishap {
    enum { COMES, STAYS_AWAY, DIES_WAITING } manner;
    int rank, nranks;
    const char *variable, *value;
    comm_result_t result, own_result;
    const char *words, *own_words;
};

/* The last rank comes only after it has killed the odd one, which was waiting at the rendezvous. */
static void kill_the_waiting_rank(const struct rank *rank) {
    verdict_await(0, "absent", "still lacks rank 3\"");
    outcome_mark_fault(rank);
    kill(rank_process(ODD_RANK), SIGKILL);
    system_sleep_us(300000);
}

static void suffer(struct rank *rank) {
    const struct mishap *mishap = rank->argument;
    bool is_odd = rank->index == ODD_RANK;
    comm_unique_id_t id = rank_share_id(rank);
    if (is_odd && mishap->manner == STAYS_AWAY) return;
    if (mishap->manner == DIES_WAITING && rank->index == RANKS - 1) kill_the_waiting_rank(rank);
    if (is_odd && mishap->variable) setenv(mishap->variable, mishap->value, 1);
    int64_t start_ms = outcome_clock_ms();
    comm_t comm;
    CHECK_RESULT(comm_init_rank(&comm, is_odd && mishap->nranks ? mishap->nranks : RANKS, id,
                                is_odd && mishap->rank ? mishap->rank : rank->index),
                 is_odd && mishap->own_result ? mishap->own_result : mishap->result,
                 is_odd && mishap->own_words ? mishap->own_words : mishap->words);
    CHECK(!comm && outcome_clock_ms() - MAX(start_ms, outcome_fault_ms(rank)) < PROMPT_MS);
}

static void run(struct mishap mishap) {
    job_run(&(struct job){suffer, &mishap, RANKS, JOB_PROCESSES,
                          .environment = mishap.manner == STAYS_AWAY ? "COMM_INIT_TIMEOUT=1.5" : "",
                          .doomed = (mishap.manner == DIES_WAITING) << ODD_RANK});
}

static void a_rank_that_never_comes_is_named_at_the_timeout(void **state) {
    run((struct mishap){STAYS_AWAY, .result = COMM_ERROR_TIMEOUT,
                        .words = "rank 2 of 4 did not come to init"});
}

static void a_rank_that_dies_waiting_is_named_to_latecomers_too(void **state) {
    run((struct mishap){DIES_WAITING, .result = COMM_ERROR_REMOTE, .words = "rank 2 died"});
}

static void a_rank_that_fails_tells_the_others_why(void **state) {
    run((struct mishap){.variable = "COMM_ALGO",
                        "rnig",
                        COMM_ERROR_REMOTE,
                        COMM_ERROR_ARGUMENT,
                        "rank 2 failed: COMM_ALGO=\"rnig\"",
                        "auto, ring, tree, direct"});
    run((struct mishap){.variable = "COMM_SOCKET_IFNAME",
                        "=none",
                        COMM_ERROR_REMOTE,
                        COMM_ERROR_ARGUMENT,
                        "rank 2 failed: COMM_SOCKET_IFNAME",
                        "no interface"});
}

static void a_duplicate_rank_is_named(void **state) {
    run((struct mishap){.rank = 1, .result = COMM_ERROR_USAGE, .words = "both claim to be rank 1"});
}

static void differing_rank_counts_are_named(void **state) {
    run((struct mishap){.nranks = 3, .result = COMM_ERROR_USAGE, .words = "rank 2 passed 3"});
}

static void settings_that_must_agree_are_named(void **state) {
    run((struct mishap){.variable = "COMM_ALGO", "tree", COMM_ERROR_USAGE, .words = "COMM_ALGO"});
    run((struct mishap){
        .variable = "COMM_PROTO", "latency", COMM_ERROR_USAGE, .words = "COMM_PROTO"});
    assert_non_null(strstr(job_stderr(0), "rank 2"));
}

static void use_bad_ids(struct rank *rank) {
    comm_t comm;
    comm_unique_id_t id = {0};
    CHECK_RESULT(comm_init_rank(&comm, 2, id, 0), COMM_ERROR_ARGUMENT, "unique id is not valid");
    CHECK_OK(comm_get_unique_id(&id));
    for (size_t at = 0; at < sizeof id; at++) {
        comm_unique_id_t damaged = id;
        damaged.bytes[at] ^= 1;
        CHECK_RESULT(comm_init_rank(&comm, 1, damaged, 0), COMM_ERROR_ARGUMENT, "is not valid");
    }
    CHECK_OK(comm_init_rank(&comm, 1, id, 0));
    CHECK_OK(comm_destroy(comm));
    CHECK_RESULT(comm_init_rank(&comm, 1, id, 0), COMM_ERROR_REMOTE, "has been used already");
}

static void garbage_and_used_ids_are_refused(void **state) {
    job_run(&(struct job){use_bad_ids, .nranks = 1, .environment = "COMM_SOCKET_IFNAME=lo"});
}

static void *abort_soon(void *comm) {
    system_sleep_us(200000);
    int64_t start_ms = system_now_ms();
    comm_abort(__atomic_load_n((comm_t *)comm, __ATOMIC_ACQUIRE));
    return system_now_ms() - start_ms < 1000 ? comm : NULL;
}

static void abort_while_waiting(struct rank *rank) {
    comm_unique_id_t id = rank_share_id(rank);
    comm_t comm = NULL;
    if (rank->index == 0) {
        CHECK_RESULT(comm_init_rank(&comm, 3, id, 0), COMM_ERROR_REMOTE, "rank 1 gave up init");
        return;
    }
    pthread_t thread;
    void *was_prompt;
    CHECK(pthread_create(&thread, NULL, abort_soon, &comm) == 0);
    CHECK(comm_init_rank(&comm, 3, id, 1) == COMM_ERROR_ABORTED);
    CHECK(pthread_join(thread, &was_prompt) == 0 && was_prompt);
}

static void abort_ends_a_wait_in_init(void **state) {
    job_run(&(struct job){abort_while_waiting, .nranks = 2, .mode = JOB_PROCESSES});
}

static void work_briefly(struct rank *rank, comm_t comm) {
    struct batch *batch = batch_create(rank, 1 << 16);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 100, 0));
    batch_destroy(batch);
}

static void lend_an_id(struct rank *rank) {
    comm_unique_id_t id = rank_share_id(rank);
    comm_t comm = NULL;
    if (rank->index > 0) CHECK_OK(comm_init_rank(&comm, rank->count - 1, id, rank->index - 1));
    rank_barrier();
    if (rank->index == 0) _exit(0);
    work_briefly(rank, comm);
    CHECK_OK(comm_destroy(comm));
}

static void the_maker_of_an_id_need_not_be_a_rank(void **state) {
    job_run(&(struct job){lend_an_id, .nranks = RANKS, .mode = JOB_PROCESSES});
}

static comm_result_t join_by_address(comm_t *comm, int nranks, int rank) {
    comm_unique_id_t id;
    CHECK_OK(comm_get_unique_id(&id));
    return comm_init_rank(comm, nranks, id, rank);
}

static void run_by_address(void (*each)(struct rank *), int nranks, const char *more) {
    char environment[128];
    int keeper;
    snprintf(environment, sizeof environment, "COMM_ID=127.0.0.1:%d %s", reserve_port(&keeper),
             more);
    job_run(&(struct job){each, NULL, nranks, JOB_PROCESSES, .environment = environment});
    close(keeper);
}

static void join_again_and_again(struct rank *rank) {
    comm_t comms[4], child;
    if (rank->index == 0) system_sleep_us(100000);
    CHECK_RESULT(join_by_address(comms, RANKS, rank->index == 2 ? 1 : rank->index),
                 COMM_ERROR_USAGE, "both claim to be rank 1");
    rank_barrier();
    for (int i = 0; i < 4; i++) CHECK_OK(join_by_address(&comms[i], RANKS, rank->index));
    CHECK_OK(comm_split(comms[0], rank->index % 2, 0, &child, NULL));
    work_briefly(rank, child);
    CHECK_OK(comm_destroy(child));
    for (int i = 0; i < 4; i++) {
        work_briefly(rank, comms[i]);
        CHECK_OK(comm_destroy(comms[i]));
    }
}

static void one_address_serves_successive_communicators(void **state) {
    run_by_address(join_again_and_again, RANKS, "COMM_SECRET=open");
}

static void try_a_wrong_secret(struct rank *rank) {
    comm_t comm;
    if (rank->index == 1) {
        CHECK_RESULT(join_by_address(&comm, 2, 1), COMM_ERROR_USAGE, "COMM_SECRET");
        rank_note("with the right secret");
    }
    setenv("COMM_SECRET", "right", 1);
    CHECK_OK(join_by_address(&comm, 2, rank->index));
    CHECK_OK(comm_destroy(comm));
}

static void a_wrong_secret_is_refused_and_harms_nobody(void **state) {
    run_by_address(try_a_wrong_secret, 2, "COMM_SECRET=wrong");
}

static void be_rank_zero_twice(struct rank *rank) {
    comm_t comm;
    CHECK(join_by_address(&comm, 3, rank->index / 2) != COMM_SUCCESS);
    CHECK(strstr(comm_get_last_error(NULL), "a second rank 0"));
}

static void a_second_rank_zero_is_named_to_all(void **state) {
    run_by_address(be_rank_zero_twice, 3, "");
}

static void wait_for_rank_zero(struct rank *rank) {
    comm_t comm;
    CHECK_RESULT(join_by_address(&comm, 2, 1), COMM_ERROR_TIMEOUT, "no answer from rank 0");
    CHECK(strstr(comm_get_last_error(NULL), "tried 127.0.0.1:"));
}

static void an_absent_rank_zero_is_named_with_its_address(void **state) {
    run_by_address(wait_for_rank_zero, 1, "COMM_INIT_TIMEOUT=200ms");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_that_never_comes_is_named_at_the_timeout),
        cmocka_unit_test(a_rank_that_dies_waiting_is_named_to_latecomers_too),
        cmocka_unit_test(a_rank_that_fails_tells_the_others_why),
        cmocka_unit_test(a_duplicate_rank_is_named),
        cmocka_unit_test(differing_rank_counts_are_named),
        cmocka_unit_test(settings_that_must_agree_are_named),
        cmocka_unit_test(garbage_and_used_ids_are_refused),
        cmocka_unit_test(abort_ends_a_wait_in_init),
        cmocka_unit_test(the_maker_of_an_id_need_not_be_a_rank),
        cmocka_unit_test(one_address_serves_successive_communicators),
        cmocka_unit_test(a_wrong_secret_is_refused_and_harms_nobody),
        cmocka_unit_test(a_second_rank_zero_is_named_to_all),
        cmocka_unit_test(an_absent_rank_zero_is_named_with_its_address),
    };
    return RUN_TESTS(tests);
}
