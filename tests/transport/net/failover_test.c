/* Seeded resets, flaps and losses of NICs under a running job, whose results must stay right.
 *
 * It needs "tests/with-hosts two", or tests/with-soft-roce with two cables. TEST_RUNS sets how many
 * seeds it takes, from TEST_SEED on. */
#include "base/system.h"
#include "support/batch.h"
#include "support/fault.h"
#include "support/job.h"
#include "support/shell.h"
#include "support/window.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum fault { RESET, FLAP, NIC_DOWN, NIC_SILENT, FAULTS };

struct event {
    enum fault fault;
    int nic, before_ms, length_ms;
};

struct script {
    unsigned seed;
    int victim, count;
    bool ends_in_fault; /* the ranks leave while a NIC is lost */
    struct event events[3];
};

struct board {
    atomic_bool is_over;
    bool stops;
    int64_t pause_ms;
};

/* For all links together, on a busy machine. */
enum { LONGEST_PAUSE_MS = 6500 };

static bool is_verbs;

/* A command that takes an interface. */
#define DROP_ON                                                                                    \
    "drop() { nft \"add table inet cut;"                                                           \
    "add chain inet cut in { type filter hook input priority 0; };"                                \
    "add chain inet cut out { type filter hook postrouting priority 0; };"                         \
    "add rule inet cut in iifname $1 drop; add rule inet cut out oifname $1 drop\"; }; drop"

/* As a bit for each of the victim's two NICs. */
static void for_nics(int victim, int nics, const char *before, const char *after) {
    for (int nic = 0; nic < 2; nic++) {
        char command[512];
        snprintf(command, sizeof command, "%s %s%d %s", before, is_verbs ? "roce" : "eth",
                 is_verbs ? 2 * nic + victim : nic, after);
        if (nics >> nic & 1) CHECK_THAT(system(command) == 0, "failed: %s", command);
    }
}

static void set_fault(int victim, enum fault fault, int nic, bool is_on) {
    if (fault == RESET && is_on)
        CHECK(system("ss -K -t state established >/dev/null 2>&1") == 0);
    else if (fault == NIC_SILENT && !is_verbs) /* since not every kernel has netem */
        for_nics(victim, 1 << nic, is_on ? DROP_ON : "nft delete table inet cut #", "");
    else if (fault == NIC_SILENT)
        for_nics(victim, 1 << nic, is_on ? "tc qdisc add dev" : "tc qdisc delete dev",
                 is_on ? "root netem loss 100%" : "root");
    else if (fault == FLAP || fault == NIC_DOWN)
        for_nics(victim, fault == FLAP ? 3 : 1 << nic, "ip link set", is_on ? "down" : "up");
}

static void *sabotage(void *argument) {
    const struct rank *rank = argument;
    const struct script *script = rank->argument;
    for (int i = 0; i < script->count; i++) {
        system_sleep_us(script->events[i].before_ms * 1000L);
        set_fault(script->victim, script->events[i].fault, script->events[i].nic, true);
        system_sleep_us(script->events[i].length_ms * 1000L);
        if (i + 1 < script->count || !script->ends_in_fault)
            set_fault(script->victim, script->events[i].fault, script->events[i].nic, false);
    }
    ((struct board *)rank->shared)->is_over = true;
    return NULL;
}

static void run_round(struct batch *batch, comm_t comm, size_t count, uint64_t round) {
    batch_draw(batch, comm, CALL_ALL_TO_ALL, COMM_INT32, COMM_SUM, count, 100 * round);
    batch_exercise(batch, comm, count, round);
}

static int log_of_largest_count(void) { return is_verbs ? 14 : 17; }

/* Gives all ranks the same answer. */
static bool is_over(const struct rank *rank) {
    struct board *board = rank->shared;
    rank_barrier(); /* a rank that waits here may still have to resend to a peer */
    if (rank->index == 0) board->stops = board->is_over;
    rank_barrier();
    return board->stops;
}

static void work_through_faults(struct rank *rank) {
    const struct script *script = rank->argument;
    struct batch *batch = batch_create(rank, 32 * MIB);
    struct test_window window = test_window_open(rank, (size_t)4 << log_of_largest_count());
    comm_t comm = window.comm;
    rank_barrier();
    pthread_t saboteur;
    bool is_victim = rank->index == script->victim;
    if (is_victim) CHECK(pthread_create(&saboteur, NULL, sabotage, rank) == 0);
    unsigned random = script->seed;
    for (uint64_t round = 1; !is_over(rank); round++) {
        int most = 1 << rand_r(&random) % (log_of_largest_count() + 1);
        run_round(batch, comm, 1 + rand_r(&random) % most, round);
        CHECK_OK(test_window_rotate(&window, round, false));
    }
    if (is_victim) pthread_join(saboteur, NULL);
    CHECK_OK(comm_destroy(comm));
    rank_barrier();
    if (is_victim && script->ends_in_fault)
        set_fault(script->victim, script->events[script->count - 1].fault,
                  script->events[script->count - 1].nic, false);
    batch_destroy(batch);
}

static void take_own_devices(int rank, const void *argument) {
    if (is_verbs) setenv("COMM_IB_HCA", rank % 2 ? "rxe1,rxe3" : "rxe0,rxe2", 1);
}

static void run(void (*work)(struct rank *rank), const void *argument) {
    if (is_verbs)
        assert_int_equal(system("until [ $(rdma link | grep -c ACTIVE) = 4 ]; do sleep 0.1; done"),
                         0);
    job_run(&(struct job){.run = work,
                          .argument = argument,
                          .prepare = take_own_devices,
                          .environment = is_verbs ? "COMM_TRANSPORT=verbs" : NULL,
                          .nranks = is_verbs ? 2 : 4,
                          .mode = JOB_PROCESSES});
}

static struct script draw_script(unsigned seed) {
    struct script script = {.seed = seed};
    seed *= 2654435761U;
    script.victim = rand_r(&seed) % (is_verbs ? 2 : 4);
    script.count = 1 + rand_r(&seed) % COUNT_OF(script.events);
    for (int i = 0; i < script.count; i++) {
        enum fault fault = script.events[i].fault = rand_r(&seed) % FAULTS;
        script.events[i].nic = rand_r(&seed) % 2;
        script.events[i].before_ms = rand_r(&seed) % 300;
        script.events[i].length_ms = rand_r(&seed) % (fault == RESET ? 100 : 2500);
    }
    script.ends_in_fault = script.events[script.count - 1].fault >= NIC_DOWN && rand_r(&seed) % 2;
    return script;
}

static void seeded_faults_change_no_result(void **state) {
    unsigned first = option_number("TEST_SEED", 1), runs = option_number("TEST_RUNS", 4),
             failed_over = 0;
    for (unsigned seed = first; seed < first + runs; seed++) {
        struct script script = draw_script(seed);
        print_message("seed %u\n", seed);
        run(work_through_faults, &script);
        failed_over += strstr(job_stderr(0), "goes on by") || strstr(job_stderr(1), "goes on by");
    }
    print_message("%u runs, %u of them with links that broke\n", runs, failed_over);
    assert_true(failed_over > 0 || runs < 4);
}

/* The size of a call decides which links it takes. */
static void use_every_link(struct batch *batch, comm_t comm) {
    static uint64_t round;
    run_round(batch, comm, 1, ++round);
    run_round(batch, comm, 1 << log_of_largest_count(), ++round);
    rank_barrier();
}

/* The NIC comes back only once every link has done without it, however long that takes. */
static void work_without_a_nic(struct rank *rank) {
    enum { VICTIM = 1 };
    enum fault fault = *(const enum fault *)rank->argument;
    struct board *board = rank->shared;
    struct batch *batch = batch_create(rank, 32 * MIB);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    use_every_link(batch, comm);
    if (rank->index == VICTIM) set_fault(VICTIM, fault, !is_verbs, true);
    rank_barrier();
    int64_t began_ms = system_now_ms();
    use_every_link(batch, comm);
    if (rank->index == VICTIM) board->pause_ms = system_now_ms() - began_ms;
    for (int64_t back_ms = 0; !is_over(rank); use_every_link(batch, comm)) {
        int64_t now_ms = system_now_ms();
        if (rank->index != VICTIM || now_ms < began_ms + (is_verbs ? 7000 : 3500)) continue;
        if (!back_ms) {
            set_fault(VICTIM, fault, !is_verbs, false);
            back_ms = now_ms;
        }
        /* Long enough for a second warning to show. */
        board->is_over =
            now_ms >= back_ms + (is_verbs ? 11000 : 9000) && has_logged("has returned to");
    }
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void lose_a_nic(enum fault fault) {
    run(work_without_a_nic, &fault);
    int64_t pause_ms = ((const struct board *)job_shared())->pause_ms;
    print_message("all links had moved after %.2f s\n%s", pause_ms / 1e3, job_stderr(1));
    assert_true(pause_ms < LONGEST_PAUSE_MS);
    assert_int_equal(count_occurrences(job_stderr(1), "goes on by"), 1);
    assert_int_equal(count_occurrences(job_stderr(1), "has returned to"), 1);
}

static void links_leave_a_nic_that_is_down_and_return(void **state) { lose_a_nic(NIC_DOWN); }
static void links_leave_a_silent_nic_and_return(void **state) { lose_a_nic(NIC_SILENT); }

#define SOCKETS_OF_ETH1 "ss -Htn state established src 198.51.100.0/24 | grep -q ."

/* Only rank 0 sends while the NIC is lost, and only in one of two communicators. */
static void leave_links_idle(struct rank *rank) {
    struct batch *batch = batch_create(rank, 32 * MIB);
    comm_t used = rank_connect(rank, 2, NULL), idle = rank_connect(rank, 2, NULL);
    use_every_link(batch, used);
    use_every_link(batch, idle);
    SHELL(SOCKETS_OF_ETH1);
    rank_barrier();
    if (rank->index == 0) set_fault(0, NIC_SILENT, 1, true);
    rank_barrier();
    CHECK_OK(comm_broadcast(batch->buffer, batch->buffer, MIB, COMM_INT32, 0, used, NULL));
    for (int64_t end_ms = system_now_ms() + LONGEST_PAUSE_MS; system(SOCKETS_OF_ETH1) == 0;) {
        CHECK_THAT(system_now_ms() < end_ms, "a link still takes the lost NIC");
        system_sleep_us(100 * 1000);
    }
    use_every_link(batch, idle);
    rank_leave(rank, used);
    rank_leave(rank, idle);
    if (rank->index == 0) set_fault(0, NIC_SILENT, 1, false);
    batch_destroy(batch);
}

static void idle_links_follow_the_one_that_found_the_loss(void **state) {
    if (is_verbs) skip_because("only tcp links do");
    job_run(&(struct job){.run = leave_links_idle, .nranks = 2, .mode = JOB_PROCESSES});
    for (int rank = 0; rank < 2; rank++)
        assert_int_equal(count_occurrences(job_stderr(rank), "goes on by"), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(seeded_faults_change_no_result),
        cmocka_unit_test(links_leave_a_nic_that_is_down_and_return),
        cmocka_unit_test(links_leave_a_silent_nic_and_return),
        cmocka_unit_test(idle_links_follow_the_one_that_found_the_loss),
    };
    is_verbs = access("/run/job/script", F_OK) == 0;
    if (is_verbs || getenv("TEST_NAMESPACES")) return RUN_TESTS(tests);
    print_error("it cuts links, so it runs only under tests/with-hosts or tests/with-soft-roce\n");
    return 1;
}
