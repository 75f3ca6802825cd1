/* Resets and flaps that meet late ranks, inits, splits, shrinks, grows and destroys.
 *
 * It needs "tests/with-hosts two". TEST_RUNS sets how many seeds it takes, from TEST_SEED on. */
#include "base/system.h"
#include "fabric.h"
#include "support/fault.h"
#include "support/outcome.h"
#include "support/shell.h"
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

/* The first three ranks are on three hosts. */
enum { RANKS = 5, HOSTS = 3, STEPS = 5, LONGEST_DESTROY_MS = 10000 };

struct board {
    atomic_bool is_over;
    atomic_int resets, flaps;
    _Atomic int64_t
        flap_ended_ms; /* A flap lasts longer on a busy machine, and a destroy with it. */
    comm_unique_id_t id;
};

static void reset_connections(void) { SHELL("ss -K -t state established >/dev/null 2>&1"); }

static void assert_nobody_was_blamed(int nranks) {
    static const char *const charges[] = {"died", " lost", "cannot reach", "no way was found"};
    for (int rank = 0; rank < nranks; rank++)
        for (int i = 0; i < COUNT_OF(charges); i++)
            if (strstr(job_stderr(rank), charges[i])) fail_msg("%s", job_stderr(rank));
}

static void destroy_promptly(const struct rank *rank, comm_t comm) {
    int64_t began_ms = outcome_clock_ms();
    CHECK_OK(comm_destroy(comm));
    int64_t flap_ended_ms = ((struct board *)rank->shared)->flap_ended_ms;
    int64_t took_ms = outcome_clock_ms() - MAX(began_ms, flap_ended_ms);
    CHECK_THAT(took_ms < LONGEST_DESTROY_MS, "a destroy took %ld ms", took_ms);
}

/* ---- Seeded runs ---- */

/* The cables are pulled at the switch, which is in the first process's namespace. */
static void set_cables(int host, const char *state) {
    char command[128];
    snprintf(command, sizeof command,
             "printf 'link set h%d-eth%%d %s\\n' 0 1 | nsenter -t 1 -n ip -batch -", host + 1,
             state);
    SHELL(command);
}

static void *sabotage(void *argument) {
    const struct rank *rank = argument;
    struct board *board = rank->shared;
    unsigned random = (*(const unsigned *)rank->argument * HOSTS + rank->index) * 2654435761U;
    for (bool has_flapped = false; !board->is_over;) {
        system_sleep_us(rand_r(&random) % 250 * 1000L);
        if (has_flapped || rand_r(&random) % 12) {
            reset_connections();
            board->resets++;
            continue;
        }
        set_cables(rank->index, "down");
        system_sleep_us(rand_r(&random) % 1000 * 1000L);
        if (rand_r(&random) % 2) reset_connections();
        board->flap_ended_ms = INT64_MAX;
        set_cables(rank->index, "up");
        board->flap_ended_ms = outcome_clock_ms();
        has_flapped = true;
        board->flaps++;
    }
    return NULL;
}

/* All ranks draw the same numbers from `random`. */
struct run {
    struct rank *rank;
    struct batch *batch;
    comm_t comm;
    unsigned random;
};

static int draw(struct run *run, int limit) { return rand_r(&run->random) % limit; }

static void delay_a_rank(struct run *run) {
    int late = draw(run, 2 * RANKS), delay_ms = draw(run, 200);
    if (run->rank->index == late) system_sleep_us(delay_ms * 1000L);
}

/* A rank that has no communicator only keeps its numbers in step. */
static void work(struct run *run, comm_t comm) {
    size_t count = 1 + draw(run, 1 << draw(run, 15));
    uint64_t seed = draw(run, RAND_MAX);
    delay_a_rank(run);
    if (!comm) return;
    batch_draw(run->batch, comm, CALL_ALL_TO_ALL, COMM_INT32, COMM_SUM, count, seed);
    batch_draw(run->batch, comm, CALL_ALL_REDUCE, COMM_INT32, COMM_SUM, count, seed + 1);
    batch_run(run->batch);
}

static void move_on(struct run *run, comm_t next) {
    delay_a_rank(run);
    destroy_promptly(run->rank, run->comm);
    run->comm = next;
    work(run, next);
}

static void init(struct run *run) {
    comm_unique_id_t id = rank_share_id(run->rank);
    comm_t next;
    delay_a_rank(run);
    CHECK_OK(comm_init_rank(&next, RANKS, id, run->rank->index));
    move_on(run, next);
}

/* The parts differ in size, so that they can share a seed. */
static void split(struct run *run) {
    int color = draw(run, 1 << RANKS) >> run->rank->index & 1;
    comm_t part;
    delay_a_rank(run);
    CHECK_OK(comm_split(run->comm, color, -run->rank->index, &part, NULL));
    work(run, part);
    destroy_promptly(run->rank, part);
}

static void grow(struct run *run) {
    struct board *board = run->rank->shared;
    int maker = draw(run, RANKS - 1), rank = -1;
    if (run->comm) CHECK_OK(comm_rank(run->comm, &rank));
    if (rank == maker) CHECK_OK(comm_get_grow_id(run->comm, &board->id));
    rank_barrier();
    comm_t next;
    delay_a_rank(run);
    CHECK_OK(run->comm ? comm_grow(run->comm, RANKS, NULL, &next, NULL)
                       : comm_init_rank(&next, RANKS, board->id, RANKS - 1));
    move_on(run, next);
}

static void shrink_and_grow(struct run *run) {
    int leaver = draw(run, RANKS), rank;
    CHECK_OK(comm_rank(run->comm, &rank));
    comm_t next = NULL;
    delay_a_rank(run);
    if (rank != leaver) CHECK_OK(comm_shrink(run->comm, &leaver, 1, &next, NULL));
    move_on(run, next);
    grow(run);
}

static void recover_and_grow(struct run *run) {
    int victim = draw(run, RANKS), rank, lost, count;
    CHECK_OK(comm_rank(run->comm, &rank));
    comm_t next = NULL;
    rank_barrier();
    delay_a_rank(run);
    if (rank != victim) {
        CHECK_OK(comm_shrink(run->comm, NULL, COMM_SHRINK_LOST, &next, NULL));
        CHECK_OK(comm_lost_ranks(run->comm, &lost, 1, &count));
        CHECK_THAT(count == 1 && lost == victim, "%d ranks are lost, from %d", count, lost);
    }
    CHECK_OK(comm_abort(run->comm));
    run->comm = NULL;
    move_on(run, next);
    grow(run);
}

static void change_through_faults(struct rank *rank) {
    static const struct {
        const char *name;
        void (*take)(struct run *run);
    } steps[] = {{"init", init},
                 {"split", split},
                 {"shrink", shrink_and_grow},
                 {"recovery", recover_and_grow}};
    struct run run = {rank, batch_create(rank, 4 * MIB), NULL,
                      *(const unsigned *)rank->argument * 40503U};
    bool sabotages = rank->index < HOSTS;
    pthread_t saboteur;
    if (sabotages) CHECK(pthread_create(&saboteur, NULL, sabotage, rank) == 0);
    for (int i = 0; i < STEPS; i++) {
        int step = i ? draw(&run, COUNT_OF(steps)) : 0;
        rank_note("%s", run.batch->context = steps[step].name);
        steps[step].take(&run);
    }
    move_on(&run, NULL);
    rank_barrier();
    ((struct board *)rank->shared)->is_over = true;
    if (sabotages) pthread_join(saboteur, NULL);
    batch_destroy(run.batch);
}

static void run_seeds(const char *environment, void (*prepare)(int rank, const void *argument)) {
    unsigned first = option_number("TEST_SEED", 1), runs = option_number("TEST_RUNS", 2);
    int resets = 0, flaps = 0;
    for (unsigned seed = first; seed < first + runs; seed++) {
        print_message("seed %u\n", seed);
        job_run(&(struct job){change_through_faults, &seed, RANKS, JOB_PROCESSES,
                              .environment = environment, .prepare = prepare, .limit_s = 120});
        assert_nobody_was_blamed(RANKS);
        resets += ((struct board *)job_shared())->resets;
        flaps += ((struct board *)job_shared())->flaps;
    }
    print_message("%u runs, with %d resets and %d flaps\n", runs, resets, flaps);
    assert_true(resets > 0);
}

static void seeded_faults_fail_no_change_of_membership(void **state) { run_seeds(NULL, NULL); }

static void enter_fabric(int rank, const void *argument) {
    static const int host_of[RANKS] = {0, 1, 2, 1, 2};
    fabric_enter(host_of[rank]);
}

/* The faults reach the links' sockets, and not the stand-in's queue pairs. */
static void verbs_links_outlast_the_same_faults(void **state) {
    fabric_add((struct fabric_device){.gigabits_s = 400});
    run_seeds("COMM_TRANSPORT=shm,p2p,verbs", enter_fabric);
}

/* ---- One kind of fault each ---- */

/* Each rank makes one of the two control connections. Rank 1's is kept from coming back until the
 * other has carried rank 0's goodbye. */
static void destroy_after_a_reset(struct rank *rank) {
    comm_t comm = rank_connect(rank, 2, NULL);
    rank_barrier();
    if (rank->index == 0) {
        SHELL(
            "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
            "add rule inet cut in tcp flags == syn drop'");
        reset_connections();
        SHELL("(sleep 1; nft delete table inet cut) &");
        destroy_promptly(rank, comm);
    }
    rank_barrier();
    if (rank->index == 1) destroy_promptly(rank, comm);
}

static void a_destroy_does_not_wait_out_a_reset(void **state) {
    job_run(&(struct job){destroy_after_a_reset, NULL, 2, JOB_PROCESSES,
                          .environment = "COMM_OUTAGE_LIMIT=off"});
    assert_nobody_was_blamed(2);
}

static void cut_off(int host, int other) {
    char command[320];
    snprintf(command, sizeof command,
             "ip netns exec h%d nft 'add table inet cut; add chain inet cut in { type filter hook "
             "input priority 0; };"
             "add rule inet cut in ip saddr { 192.0.2.%d, 198.51.100.%d } drop'",
             host, other, other);
    SHELL(command);
}

/* Rank 0 is held up in its destroy, as its goodbye does not reach rank 2. Meanwhile rank 1 leaves,
 * and does not wait for its own goodbye to reach rank 0. The pauses only make that order likely. */
static void leave_one_after_another(struct rank *rank) {
    struct board *board = rank->shared;
    comm_t comm = rank_connect(rank, 3, NULL);
    rank_barrier();
    if (rank->index == 2) cut_off(3, 1);
    rank_barrier();
    if (rank->index == 1) {
        system_sleep_us(300 * 1000);
        cut_off(1, 2);
        SHELL("(sleep 0.5; ip netns exec h1 ss -K -t state established >/dev/null 2>&1;"
              "ip netns exec h1 nft delete table inet cut; sleep 1;"
              "ip netns exec h3 nft delete table inet cut) &");
    }
    if (rank->index == 2) {
        while (!board->is_over) system_sleep_us(10 * 1000);
        system_sleep_us(1500 * 1000);
    }
    CHECK_OK(comm_destroy(comm));
    if (rank->index == 0) board->is_over = true;
}

static void a_rank_that_is_leaving_blames_nobody(void **state) {
    job_run(&(struct job){leave_one_after_another, .nranks = 3, .mode = JOB_PROCESSES});
    assert_nobody_was_blamed(3);
}

/* Rank 0 is alone on its host. Its resets go on for longer than any link would try. */
static void *reset_while_rank_1_is_late(void *board) {
    for (int i = 0; i < 14; i++) {
        system_sleep_us(500 * 1000);
        reset_connections();
    }
    ((struct board *)board)->is_over = true;
    kill(rank_process(1), SIGCONT);
    return NULL;
}

static void receive_late(struct rank *rank) {
    struct board *board = rank->shared;
    struct batch *batch = batch_create(rank, 16 * MIB);
    comm_t comm = rank_connect(rank, 2, NULL);
    batch_draw(batch, comm, CALL_ALL_TO_ALL, COMM_INT32, COMM_SUM, MIB / 2, 1);
    batch_load(batch);
    pthread_t saboteur;
    if (rank->index == 0) {
        CHECK(pthread_create(&saboteur, NULL, reset_while_rank_1_is_late, board) == 0);
        system_sleep_us(100 * 1000);
        if (rank->argument) kill(rank_process(1), SIGSTOP);
    }
    while (rank->index == 1 && !board->is_over) system_sleep_us(10 * 1000);
    batch_issue(batch);
    batch_check(batch);
    if (rank->index == 0) pthread_join(saboteur, NULL);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void a_late_rank_and_resets_are_no_outage(void **state) {
    job_run(
        &(struct job){receive_late, NULL, 2, JOB_PROCESSES, .environment = "COMM_OUTAGE_LIMIT=1s"});
    assert_nobody_was_blamed(2);
}

static void a_stopped_rank_and_resets_are_no_outage(void **state) {
    job_run(&(struct job){receive_late, "stopped", 2, JOB_PROCESSES,
                          .environment = "COMM_OUTAGE_LIMIT=1s"});
    assert_nobody_was_blamed(2);
}

/* Rank 2 comes only after it has reset the connection by which rank 1 waits at the rendezvous. With
 * an argument, rank 1 is killed then. */
static void reset_the_rendezvous(struct rank *rank) {
    comm_unique_id_t id = rank_share_id(rank);
    for (int i = 0; i < 3 && rank->index == 2; i++) {
        SHELL("until ip netns exec h2 ss -Hti state established | grep -q "
              "'bytes_sent:[0-9]\\{4\\}'; do sleep 0.05; done;"
              "ip netns exec h2 ss -K -t state established >/dev/null 2>&1");
    }
    comm_t comm;
    if (rank->argument && rank->index == 2) {
        kill(rank_process(1), SIGKILL);
    } else if (rank->argument) {
        CHECK_RESULT(comm_init_rank(&comm, 3, id, rank->index), COMM_ERROR_REMOTE, "rank 1 died");
    } else {
        CHECK_OK(comm_init_rank(&comm, 3, id, rank->index));
        rank_leave(rank, comm);
    }
}

static void a_rendezvous_outlasts_resets_but_not_a_death(void **state) {
    static const char *const environments[] = {NULL, "COMM_ID=192.0.2.1:4000"};
    for (int i = 0; i < COUNT_OF(environments); i++) {
        job_run(&(struct job){reset_the_rendezvous, NULL, 3, JOB_PROCESSES,
                              .environment = environments[i]});
        assert_nobody_was_blamed(3);
        job_run(&(struct job){reset_the_rendezvous, "kill", 3, JOB_PROCESSES,
                              .environment = environments[i], .doomed = 1 << 1});
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(seeded_faults_fail_no_change_of_membership),
        cmocka_unit_test_setup_teardown(verbs_links_outlast_the_same_faults, fabric_create,
                                        fabric_destroy),
        cmocka_unit_test(a_destroy_does_not_wait_out_a_reset),
        cmocka_unit_test(a_rank_that_is_leaving_blames_nobody),
        cmocka_unit_test(a_late_rank_and_resets_are_no_outage),
        cmocka_unit_test(a_stopped_rank_and_resets_are_no_outage),
        cmocka_unit_test(a_rendezvous_outlasts_resets_but_not_a_death),
    };
    if (getenv("TEST_NAMESPACES")) return RUN_TESTS(tests);
    print_error("it resets connections, so it runs only under tests/with-hosts\n");
    return 1;
}
