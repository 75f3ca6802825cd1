/* Hosts and links that vanish without a reset. Each test needs a with-hosts of its own. */
#include "base/system.h"
#include "support/batch.h"
#include "support/fault.h"
#include "support/rig.h"
#include "support/shell.h"
#include <stdio.h>
#include <string.h>

/* Rank 2 is alone on its host, and ranks 1 and 3 share one. */
enum { RANKS = 4, VICTIM = 2, DEADLINE_MS = 30 * 1000, COUNT = 100 * 1000 };

#define DROP(match)                                                                                \
    "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"       \
    "add chain inet cut out { type filter hook postrouting priority 0; };"                         \
    "add rule inet cut in " match " drop; add rule inet cut out " match " drop'"
#define DROP_ALL DROP("meta l4proto tcp")

static comm_result_t sum_until_failure(comm_t comm) {
    static float values[COUNT];
    comm_result_t result;
    do {
        for (int i = 0; i < COUNT; i++) values[i] = (float)i;
        result = comm_all_reduce(values, values, COUNT, COMM_FLOAT32, COMM_SUM, comm, NULL);
        for (int i = 0; i < COUNT; i++)
            CHECK(result == COMM_SUCCESS ? values[i] == (float)i * RANKS : values[i] != values[i]);
    } while (result == COMM_SUCCESS);
    return result;
}

static comm_result_t idle_until_failure(comm_t comm) {
    while (rank_state_of(comm) == COMM_SUCCESS) system_sleep_us(100 * 1000);
    return rank_state_of(comm);
}

static void lose_a_host(struct rank *rank) {
    bool busy = rank->argument;
    comm_t comm = rank_connect(rank, RANKS, NULL);
    rank_barrier();
    int64_t began_ms = system_now_ms();
    if (rank->index == VICTIM) SHELL(busy ? "(sleep 0.2; " DROP_ALL ") &" : DROP_ALL);
    CHECK((busy ? sum_until_failure(comm) : idle_until_failure(comm)) == COMM_ERROR_REMOTE);
    int64_t took_ms = system_now_ms() - began_ms;
    const char *message = comm_get_last_error(comm);
    CHECK_THAT(took_ms < DEADLINE_MS, "took %ld ms", took_ms);
    CHECK_THAT(rank->index == VICTIM || strstr(message, "rank 2"), "%s", message);
    if (rank->index == 0) print_message("after %.1f s: %s\n", took_ms / 1e3, message);
    CHECK_OK(comm_abort(comm));
}

static void a_host_that_vanishes_mid_operation_is_named(void **state) {
    job_run(&(struct job){
        .run = lose_a_host, .argument = "busy", .nranks = RANKS, .mode = JOB_PROCESSES});
}

static void a_host_that_vanishes_between_operations_is_named(void **state) {
    job_run(&(struct job){.run = lose_a_host, .nranks = RANKS, .mode = JOB_PROCESSES});
}

/* With an argument, the rank that was cut off shrinks only once the others have gone on, left the
 * parent, and can be reached again. */
static void shrink_in_a_partition(struct rank *rank) {
    comm_t comm = rank_connect(rank, RANKS, NULL), child;
    rank_barrier();
    if (rank->index == VICTIM) SHELL(DROP_ALL);
    CHECK(idle_until_failure(comm) == COMM_ERROR_REMOTE);
    if (rank->index != VICTIM) {
        int lost, count, one = 1;
        CHECK_OK(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL));
        CHECK_OK(comm_lost_ranks(comm, &lost, 1, &count));
        CHECK_OK(comm_abort(comm));
        CHECK_OK(comm_all_reduce(&one, &one, 1, COMM_INT32, COMM_SUM, child, NULL));
        CHECK(lost == VICTIM && count == 1 && one == RANKS - 1);
        CHECK_OK(comm_destroy(child));
    }
    if (rank->argument) rank_barrier();
    if (rank->index != VICTIM) return;
    if (rank->argument) SHELL("nft delete table inet cut");
    CHECK_RESULT(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &child, NULL), COMM_ERROR_TIMEOUT,
                 "only 1 of the 4 ranks");
    CHECK_OK(comm_abort(comm));
}

static void only_the_majority_of_a_partition_goes_on(void **state) {
    job_run(&(struct job){shrink_in_a_partition, NULL, RANKS, JOB_PROCESSES,
                          .environment = "COMM_OUTAGE_LIMIT=2s"});
}

static void a_minority_does_not_go_on_after_the_partition_either(void **state) {
    job_run(&(struct job){shrink_in_a_partition, "late", RANKS, JOB_PROCESSES,
                          .environment = "COMM_OUTAGE_LIMIT=2s"});
}

/* `argument` is its length in seconds. */
static void ride_out(struct rank *rank) {
    int seconds = *(const int *)rank->argument;
    struct batch *batch = batch_create(rank, 8 << 20);
    comm_t comm = rank_connect(rank, RANKS, NULL);
    batch_exercise(batch, comm, 1000, 1);
    rank_barrier();
    int64_t began_ms = system_now_ms();
    char command[512];
    snprintf(command, sizeof command, "%s && { (sleep %d; nft delete table inet cut) & }", DROP_ALL,
             seconds);
    if (rank->index == VICTIM) SHELL(command);
    batch_exercise(batch, comm, COUNT, 2);
    CHECK(system_now_ms() - began_ms > seconds * 1000 - 100);
    /* Past the time at which any rank might still give up on another. */
    system_sleep_us((began_ms + DEADLINE_MS - system_now_ms()) * 1000);
    batch_exercise(batch, comm, 1000, 3);
    CHECK_OK(comm_destroy(comm));
    batch_destroy(batch);
}

static void an_outage_of_twenty_seconds_is_survived(void **state) {
    job_run(&(struct job){ride_out, &(int){20}, RANKS, .mode = JOB_PROCESSES});
}

static void a_higher_limit_outlasts_a_longer_outage(void **state) {
    job_run(&(struct job){ride_out, &(int){30}, RANKS, JOB_PROCESSES,
                          .environment = "COMM_OUTAGE_LIMIT=1min"});
}

static void send_into_a_narrow_path(struct rank *rank) {
    if (rank->index == VICTIM)
        SHELL("ip link set eth0 gso_max_segs 1 && " DROP("oifname eth0 meta length gt 1400"));
    comm_t comm = rank_connect(rank, RANKS, NULL);
    int64_t began_ms = system_now_ms();
    CHECK_RESULT(sum_until_failure(comm), COMM_ERROR_REMOTE, "MTU");
    CHECK(system_now_ms() - began_ms < DEADLINE_MS);
    CHECK_OK(comm_abort(comm));
}

static void a_path_that_drops_large_packets_is_blamed(void **state) {
    job_run(&(struct job){send_into_a_narrow_path, .nranks = RANKS, .mode = JOB_PROCESSES});
}

static void look_at_listeners(struct rank *rank) {
    SHELL("ip link add other up type veth && ip address add 203.0.113.1/24 dev other");
    comm_unique_id_t unused;
    CHECK_OK(comm_get_unique_id(&unused));
    comm_t comm = rank_connect(rank, 2, NULL);
    SHELL("[ $(ss -Hltn src 192.0.2.0/24 | wc -l) -ge 2 ]");
    SHELL("! ss -Hltn | grep -v -e ' 192.0.2.[12]:' -e ' 127.0.0.1:'");
    rank_leave(rank, comm);
}

static void ranks_listen_only_on_the_interfaces_that_were_named(void **state) {
    job_run(&(struct job){look_at_listeners, .nranks = 2, .mode = JOB_PROCESSES,
                          .environment = "COMM_SOCKET_IFNAME=eth0"});
}

/* Rank 0's other port is in the same subnet, and has the better route. With an argument, all that
 * is sent to rank 0 arrives there, as happens when both ports answer ARP. */
static void send_beside_a_rival_port(struct rank *rank) {
    if (rank->index == 0)
        SHELL("cd /proc/sys/net/ipv4/conf/all && echo 1 >arp_ignore && echo 2 >arp_announce &&"
              "ip link add link eth0 name rival address 2:0:0:0:0:1 up type macvlan &&"
              "ip address add 192.0.2.101/25 dev rival");
    if (rank->index == 1 && rank->argument)
        SHELL("ip neighbour replace 192.0.2.1 lladdr 2:0:0:0:0:1 dev eth0");
    rank_barrier();
    struct batch *batch = batch_create(rank, 32 * MIB);
    comm_t comm = rank_connect(rank, 2, NULL);
    batch_exercise(batch, comm, MIB / 4, 1);
    rank_leave(rank, comm);
    if (rank->index == 0 && !rank->argument)
        SHELL("[ $(awk '/rival:/ { print $10 }' /proc/net/dev) -lt 500000 ]");
    if (rank->index == 0) SHELL("ip link delete rival");
    batch_destroy(batch);
}

static void data_leaves_by_the_named_interface_or_a_warning_says_why_not(void **state) {
    for (int warnings = 0; warnings < 2; warnings++) {
        job_run(&(struct job){send_beside_a_rival_port, warnings ? "misled" : NULL, 2,
                              JOB_PROCESSES, .environment = "COMM_SOCKET_IFNAME=eth0"});
        assert_int_equal(count_occurrences(job_stderr(0), "leaves from 192.0.2.101"), warnings);
    }
}

/* The control plane joins only some pairs of ranks, so it cannot see every dead path. */
static void lose_a_link(struct rank *rank) {
    struct rig rig = {.threaded = true};
    RIG_OK(rig_open(&rig, rank));
    SHELL("echo 2000 2099 >/proc/sys/net/ipv4/ip_local_port_range");
    rig_add_one_way(&rig, 0);
    RIG_OK(rig_stream(&rig, 10));
    rank_barrier();
    if (rank->index == 0) SHELL(DROP("tcp sport 2000-2099"));
    int64_t began_ms = system_now_ms();
    RIG_CHECK(rig_stream(&rig, 1 << 30), COMM_ERROR_REMOTE, " link ");
    CHECK(system_now_ms() - began_ms < DEADLINE_MS);
    rig_close(&rig);
}

static void a_link_that_vanishes_alone_is_named(void **state) {
    job_run(&(struct job){.run = lose_a_link, .nranks = 2, .mode = JOB_PROCESSES});
}

static void receive_late(struct rank *rank) {
    struct rig rig = {.length_of = rig_full_length};
    RIG_OK(rig_open(&rig, rank));
    if (!rig_add_one_way(&rig, 0)->link.sending) system_sleep_us(24 * 1000 * 1000);
    RIG_OK(rig_stream(&rig, 200));
    rig_close(&rig);
}

static void a_late_receiver_is_not_taken_for_a_dead_link(void **state) {
    job_run(&(struct job){.run = receive_late, .nranks = 2, .mode = JOB_PROCESSES});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_host_that_vanishes_mid_operation_is_named),
        cmocka_unit_test(a_host_that_vanishes_between_operations_is_named),
        cmocka_unit_test(only_the_majority_of_a_partition_goes_on),
        cmocka_unit_test(a_minority_does_not_go_on_after_the_partition_either),
        cmocka_unit_test(an_outage_of_twenty_seconds_is_survived),
        cmocka_unit_test(a_higher_limit_outlasts_a_longer_outage),
        cmocka_unit_test(a_path_that_drops_large_packets_is_blamed),
        cmocka_unit_test(ranks_listen_only_on_the_interfaces_that_were_named),
        cmocka_unit_test(data_leaves_by_the_named_interface_or_a_warning_says_why_not),
        cmocka_unit_test(a_link_that_vanishes_alone_is_named),
        cmocka_unit_test(a_late_receiver_is_not_taken_for_a_dead_link),
    };
    if (getenv("TEST_NAMESPACES")) return RUN_TESTS(tests);
    print_error("it changes firewalls, so it runs only under tests/with-hosts\n");
    return 1;
}
