/* What verbs makes of the devices and fabrics of real clusters, on a stand-in for libibverbs.
 * Runs beside other tests. */
#include "base/system.h"
#include "net/fabric.h"
#include "support/batch.h"
#include "support/fault.h"
#include "support/rig.h"
#include "transport/net/failover/failover_ops.h"
#include "transport/net/selection.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define DEVICE(...) fabric_add((struct fabric_device){.number = __VA_ARGS__})

#define DEVICE_OF(host, ...) fabric_add_to(host, (struct fabric_device){.number = __VA_ARGS__})

/* Processes, of which `ranks_of_host` in a row are one host. */
static void enter_host(int rank, const void *ranks_of_host) {
    fabric_enter(rank / *(const int *)ranks_of_host);
}

static void run_on(int hosts, int ranks_of_host, void (*run)(struct rank *), const char *settings) {
    fabric_forget();
    job_run(&(struct job){run, &ranks_of_host, hosts * ranks_of_host, JOB_PROCESSES, hosts,
                          settings, .prepare = enter_host});
}

static void exercise(struct rank *rank) {
    struct batch *batch = batch_create(rank, 4 * MIB);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    batch_draw(batch, comm, CALL_ALL_TO_ALL, COMM_INT32, COMM_SUM, 1000, 1);
    batch_exercise(batch, comm, 20000, 1);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* The stand-in's log keeps only what the second communicator did. */
static void exercise_twice(struct rank *rank) {
    exercise(rank);
    rank_barrier();
    if (rank->index == 0) fabric_forget();
    rank_barrier();
    exercise(rank);
}

static void run_two_hosts(const char *settings) { run_on(2, 1, exercise, settings); }

static void expect_words(int rank, const char *words) {
    if (*words ? count_occurrences(job_stderr(rank), words) != 1 : *job_stderr(rank))
        fail_msg("expected \"%s\" once, got:\n%s", words, job_stderr(rank));
}

/* Some lines of the log are of this kind, and all of those match. */
static void expect_all(const char *kind, const char *pattern) {
    assert_int_not_equal(fabric_count(kind), 0);
    assert_int_equal(fabric_count(pattern), fabric_count(kind));
}

static void expect_only_device(int number) {
    char pattern[64];
    snprintf(pattern, sizeof pattern, "* carried mlx5_%d to * mlx5_%d", number, number);
    expect_all("* carried *", pattern);
}

/* ---- Choosing ports ---- */

/* As on a B200 board, where the mark is not on every function of the card. */
static void add_switch_managers(void) {
    DEVICE(0, 100, .plane = 9, .pci = "ffff:a3:00.0");
    DEVICE(1, 100, .plane = 9, .pci = "ffff:a3:00.1");
    fabric_write(FABRIC_ALL_HOSTS, 1, "device/vpd",
                 "\x82 VA\x1dMLX:MN=MLNX:SMDL=SW_MNG:MODL=C7010Z");
}

static void ports_that_manage_nvswitches_are_passed_over(void **state) {
    add_switch_managers();
    run_two_hosts(NULL);
    assert_int_equal(fabric_count("* connect *"), 0);
    expect_words(0, "only manages the NVSwitches");
    DEVICE(2, 50, .is_roce = true);
    run_two_hosts(NULL);
    expect_only_device(2);
    expect_words(0, "");
}

static void the_link_layer_with_more_speed_in_all_is_used(void **state) {
    DEVICE(0, 200);
    DEVICE(1, 100, .is_roce = true);
    DEVICE(2, 100, .is_roce = true);
    run_two_hosts(NULL);
    expect_only_device(0);
    DEVICE(3, 100, .is_roce = true);
    run_two_hosts(NULL);
    expect_all("* carried *", "* carried mlx5_[123] *");
}

static void the_gid_index_applies_to_roce_alone(void **state) {
    DEVICE(0, 25, .is_roce = true);
    DEVICE(1, 400);
    run_two_hosts("COMM_IB_GID_INDEX=3");
    expect_all("* connect *", "* mlx5_1 gid=0 global=0 *");
    expect_words(0, "");
    run_two_hosts("COMM_IB_HCA=mlx5_0");
    expect_all("* connect *", "* mlx5_0 gid=3 global=1 *");
    run_two_hosts("COMM_IB_HCA=mlx5_0 COMM_IB_GID_INDEX=1");
    expect_all("* connect *", "* mlx5_0 gid=1 global=1 *");
}

/* Addresses that come and go, as in containers, leave gaps in the table. */
static void each_host_finds_its_gid_at_an_index_of_its_own(void **state) {
    DEVICE(0, 400, .is_roce = true);
    fabric_write(1, 0, "ports/1/gids/3", "::");
    fabric_write(1, 0, "ports/1/gids/5", "::ffff:198.18.2.9");
    fabric_write(1, 0, "ports/1/gid_attrs/types/5", "RoCE v2");
    run_two_hosts(NULL);
    expect_all("host0 connect *", "host0 * gid=3 *");
    expect_all("host1 connect *", "host1 * gid=5 *");
    expect_only_device(0);
    expect_words(0, "");
}

static void a_slow_port_takes_the_place_of_a_fast_one_only_with_a_warning(void **state) {
    DEVICE(0, 25, .is_roce = true);
    DEVICE(1, 400, .is_roce = true);
    fabric_write(FABRIC_ALL_HOSTS, 1, "ports/1/gids/3", "::");
    run_two_hosts("COMM_IB_GID_INDEX=3");
    expect_only_device(0);
    expect_words(0, "25 Gb/s and not of 400 Gb/s, because mlx5_1 port 1 has no GID");
}

static void describe_card(int number, const char *board) {
    const char *const files[][2] = {{"device/vendor", "0x15b3"},
                                    {"device/device", "0x1021"},
                                    {"device/subsystem_device", board},
                                    {"device/current_link_speed", "32.0 GT/s PCIe"},
                                    {"device/current_link_width", "16"}};
    for (int i = 0; i < COUNT_OF(files); i++)
        fabric_write(FABRIC_ALL_HOSTS, number, files[i][0], files[i][1]);
}

/* The last card is for storage. */
static void a_nic_that_is_slower_than_its_twins_gets_one_warning(void **state) {
    for (int number = 0; number < 4; number++) {
        DEVICE(number, number < 3 ? 400 : 100);
        describe_card(number, number < 3 ? "0x0041" : "0x0022");
    }
    fabric_write(0, 1, "ports/1/rate", "100 Gb/sec (1X)");
    fabric_write(1, 2, "device/current_link_width", "4");
    run_on(2, 2, exercise_twice, NULL);
    expect_words(0, "mlx5_1 runs at 100 Gb/s, and mlx5_0, a card of the same model, at 400 Gb/s");
    expect_words(2, "mlx5_2 has a PCIe link of 16 GB/s, and mlx5_0, a card of the same model");
    for (int rank = 0; rank < 4; rank++) expect_words(rank, rank % 2 ? "" : "libcomm");
}

static void the_plan_has_only_ports_that_verbs_can_use(void **state) {
    for (int number = 0; number < 4; number++) DEVICE(number, 400);
    fabric_write(FABRIC_ALL_HOSTS, 0, "ports/1/state", FABRIC_DOWN);
    run_on(2, 2, exercise, "COMM_IB_HCA=^mlx5_2");
    expect_all("* carried *", "* carried mlx5_[13] *");
    assert_true(fabric_count("host0 carried mlx5_1 *") && fabric_count("host0 carried mlx5_3 *"));
    for (int rank = 0; rank < 4; rank++) expect_words(rank, "");
}

static void stream_by_a_missing_nic(struct rank *rank) {
    struct rig rig = {0};
    RIG_OK(rig_open(&rig, rank));
    rig.facts[rank->index].nics = (struct nearest_nics){.count = 1, .names = {"mlx5_7"}};
    rig_add_both_ways(&rig, 0);
    RIG_OK(rig_stream(&rig, 4));
    rig_close(&rig);
}

static void a_planned_nic_is_replaced_only_with_a_warning(void **state) {
    DEVICE(0, 400);
    run_on(2, 1, stream_by_a_missing_nic, NULL);
    expect_words(0, "the plan has mlx5_7, which verbs cannot use, so mlx5_0 takes its place");
}

static void make_three_communicators(struct rank *rank) {
    comm_t comms[3];
    for (int i = 0; i < 3; i++) comms[i] = rank_connect(rank, 2, NULL);
    for (int i = 0; i < 3; i++) rank_leave(rank, comms[i]);
}

static void a_process_opens_a_device_once(void **state) {
    DEVICE(0, 400);
    DEVICE(1, 400);
    run_on(2, 1, make_three_communicators, NULL);
    assert_int_equal(fabric_count("host0 open *"), 2);
}

/* ---- Queue pairs ---- */

static void packets_have_the_class_and_level_that_were_set(void **state) {
    DEVICE(0, 400, .is_roce = true);
    run_two_hosts("COMM_IB_TRAFFIC_CLASS=41 COMM_IB_SERVICE_LEVEL=5 COMM_IB_PARTITION_KEY=7");
    expect_all("* connect *", "* global=1 class=41 level=5 key=0xffff");
}

static void a_partition_is_found_in_each_ports_own_table(void **state) {
    DEVICE(0, 400);
    fabric_write(0, 0, "ports/1/pkeys/1", "0x0012");
    fabric_write(0, 0, "ports/1/pkeys/5", "0x8012");
    fabric_write(1, 0, "ports/1/pkeys/1", "0x8012");
    run_two_hosts("COMM_IB_PARTITION_KEY=0x12");
    expect_all("* connect *", "* key=0x8012");
    run_two_hosts("COMM_IB_PARTITION_KEY=index:1");
    expect_all("host0 connect *", "host0 * key=0x12");
    run_two_hosts("COMM_IB_PARTITION_KEY=0x8013");
    expect_words(0, "mlx5_0 port 1 is not in the partition COMM_IB_PARTITION_KEY=0x8013");
}

static void stream(struct rank *rank) {
    struct rig rig = {0};
    RIG_OK(rig_open(&rig, rank));
    rig_add_one_way(&rig, 0);
    RIG_OK(rig_stream(&rig, 100));
    rank_barrier();
    rig_close(&rig);
}

static void a_roce_link_spreads_over_flows_and_keeps_its_order(void **state) {
    DEVICE(0, 400, .is_roce = true);
    DEVICE(1, 400);
    run_on(2, 1, stream, "COMM_IB_HCA=mlx5_0");
    assert_int_equal(fabric_count("* carried *"), 4);
    run_on(2, 1, stream, "COMM_IB_HCA=mlx5_1");
    assert_int_equal(fabric_count("* carried *"), 1);
}

static void stream_beside_a_slow_route(struct rank *rank) {
    struct rig rig = {0};
    RIG_OK(rig_open(&rig, rank));
    struct rig_link *slow = rig_add_one_way(&rig, 0), *quick = rig_add_one_way(&rig, 1);
    quick->goal = 20;
    RIG_OK(rig_run(&rig));
    CHECK(fabric_count("host0 connect mlx5_0 *") == 0);
    rank_barrier();
    if (rank->index == 0) fabric_write(0, 0, "slow_routes", "0");
    slow->goal = 20;
    RIG_OK(rig_run(&rig));
    rank_barrier();
    rig_close(&rig);
}

static void a_route_that_times_out_is_tried_again_and_holds_nothing_up(void **state) {
    DEVICE(0, 400, .is_roce = true);
    DEVICE(1, 400, .is_roce = true);
    fabric_write(0, 0, "slow_routes", "2");
    run_two_hosts("COMM_IB_HCA=mlx5_0");
    expect_only_device(0);
    expect_words(0, "");
    fabric_write(0, 0, "slow_routes", "1000");
    run_on(2, 1, stream_beside_a_slow_route, NULL);
}

/* ---- Rails ---- */

static void sends_cross_between_rails_that_reach_each_other(void **state) {
    DEVICE(0, 400, .is_roce = true);
    DEVICE(1, 400, .is_roce = true);
    run_on(2, 2, exercise, NULL);
    assert_int_not_equal(fabric_count("* carried mlx5_0 to * mlx5_1"), 0);
}

static void sends_keep_to_a_rail_where_nothing_passes_between(void **state) {
    for (int number = 0; number < 2; number++) DEVICE(number, 400, true, .plane = number);
    run_on(3, 2, exercise, NULL);
    for (int rank = 0; rank < 6; rank++) expect_words(rank, "");
    int first = fabric_count("* carried mlx5_0 to * mlx5_0");
    int second = fabric_count("* carried mlx5_1 to * mlx5_1");
    assert_true(first && second && first + second == fabric_count("* carried *"));
}

static void a_rail_that_leads_nowhere_is_left_out_with_a_warning(void **state) {
    DEVICE(0, 400);
    DEVICE(1, 400);
    fabric_write(1, 1, "ports/1/plane", "7");
    run_on(2, 2, exercise, NULL);
    expect_all("host0 carried *", "* to host1 mlx5_0");
    expect_all("host1 carried *", "host1 carried mlx5_0 *");
    expect_words(1, "mlx5_1 does not reach mlx5_1 of rank 3");
    run_two_hosts("COMM_IB_HCA=mlx5_1");
    expect_words(0, "transport retry counter exceeded. Falling back to TCP");
}

static void a_dead_port_that_only_one_host_has_gets_a_warning(void **state) {
    DEVICE(0, 400);
    DEVICE_OF(0, 1, 400, .plane = 7);
    run_two_hosts(NULL);
    expect_only_device(0);
    expect_words(0, "mlx5_1 does not reach mlx5_0 of rank 1");
}

static void expect_quiet(int nranks) {
    for (int rank = 0; rank < nranks; rank++) expect_words(rank, "");
}

static int count_carried(int from_host, int from, int to_host, int to) {
    char pattern[64];
    snprintf(pattern, sizeof pattern, "host%d carried mlx5_%d to host%d mlx5_%d", from_host, from,
             to_host, to);
    return fabric_count(pattern);
}

/* Port 0 of each host leads to port 1 of the next. On RoCE each cable has a subnet. */
static void cable_a_ring(int hosts, bool is_roce) {
    for (int host = 0; host < hosts; host++) {
        DEVICE_OF(host, 0, 200, is_roce, .plane = host, .subnet = 100 + host);
        DEVICE_OF((host + 1) % hosts, 1, 200, is_roce, .plane = host, .subnet = 100 + host);
    }
}

static void expect_ring_to_work(bool is_roce) {
    cable_a_ring(3, is_roce);
    run_on(3, 1, exercise_twice, "COMM_TRANSPORT=verbs");
    expect_quiet(3);
    for (int host = 0; host < 3; host++)
        assert_true(count_carried(host, 0, (host + 1) % 3, 1) &&
                    count_carried((host + 1) % 3, 1, host, 0));
}

static void three_hosts_without_a_switch_use_the_cable_between_each_two(void **state) {
    expect_ring_to_work(false);
}

static void subnets_show_the_cables_without_a_search(void **state) {
    expect_ring_to_work(true);
    assert_int_equal(fabric_count("* connect mlx5_0 * mlx5_0 *"), 0);
}

static void hosts_that_no_cable_joins_fall_back_at_init(void **state) {
    cable_a_ring(4, true);
    run_on(4, 1, exercise, NULL);
    assert_int_equal(fabric_count("* carried *"), 0);
    expect_words(0, "none of its host's ports reaches the host of rank 2. Falling back to TCP");
}

/* `numbers` are those of the second host's NICs on four isolated rails. */
static void expect_four_rails(const int numbers[4]) {
    for (int rail = 0; rail < 4; rail++) {
        DEVICE_OF(0, rail, 400, .plane = rail);
        DEVICE_OF(1, numbers[rail], 400, .plane = rail);
    }
    run_on(2, 4, exercise, "COMM_TRANSPORT=shm,verbs");
    expect_quiet(8);
    for (int rail = 0; rail < 4; rail++)
        assert_true(count_carried(0, rail, 1, numbers[rail]) &&
                    count_carried(1, numbers[rail], 0, rail));
}

static void hosts_whose_nics_have_other_names_use_every_rail(void **state) {
    expect_four_rails((const int[]){0, 3, 4, 5});
}

static void hosts_whose_nics_are_in_another_order_use_every_rail(void **state) {
    expect_four_rails((const int[]){2, 0, 1, 3});
}

static void reduce_once(struct rank *rank) {
    struct batch *batch = batch_create(rank, 4 * MIB);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    batch_draw(batch, comm, CALL_ALL_REDUCE, COMM_INT32, COMM_SUM, 200000, 1);
    batch_run(batch);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* With so many hosts, a port is tried only against those of its neighbours. */
static void crossed_cables_and_a_dead_port_spoil_no_rail_of_a_larger_cluster(void **state) {
    for (int host = 0; host < 11; host++)
        for (int number = 0; number < 2; number++)
            DEVICE_OF(host, number, 400, .plane = number ^ (host == 3));
    fabric_write(7, 1, "ports/1/plane", "9");
    run_on(11, 1, reduce_once, "COMM_TRANSPORT=verbs COMM_ALGO=ring");
    assert_true(count_carried(2, 0, 3, 1) && count_carried(2, 1, 3, 0));
    assert_true(count_carried(8, 0, 9, 0) && count_carried(8, 1, 9, 1));
    assert_int_equal(fabric_count("host7 carried mlx5_1 *"), 0);
    for (int rank = 0; rank < 11; rank++)
        expect_words(rank, rank == 6 ? "mlx5_1 does not reach mlx5_1 of rank 7" : "");
}

static void lose_a_port(struct rank *rank) {
    struct batch *batch = batch_create(rank, 4 * MIB);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    batch_exercise(batch, comm, 20000, 1);
    rank_barrier();
    if (rank->index == 0) fabric_write(0, 0, "ports/1/state", FABRIC_DOWN);
    rank_barrier();
    /* The work may end before the loss has been noticed and reported, so it goes on until then. */
    for (bool *is_reported = rank->shared; !*is_reported; rank_barrier()) {
        batch_exercise(batch, comm, 20000, 2);
        rank_barrier();
        if (rank->index == 0) *is_reported = has_logged("goes on by");
    }
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void a_link_fails_over_to_two_ports_that_reach_each_other(void **state) {
    for (int rail = 0; rail < 3; rail++) {
        DEVICE_OF(0, rail, 400, .plane = rail);
        DEVICE_OF(1, (rail + 1) % 3, 400, .plane = rail);
    }
    run_on(2, 1, lose_a_port, "COMM_TRANSPORT=verbs");
    assert_non_null(strstr(job_stderr(0), "and goes on by mlx5_"));
}

/* ---- Faults, seen from just above the transport's table ---- */

struct bare_link {
    struct rig rig;
    struct network_owner owner;
    struct backend backend;
    comm_transport_slot_t slots[2];
    char payload[2][64];
    comm_transport_ring_t ring;
    void *link;
};

static void open_backend(struct bare_link *bare, struct rank *rank) {
    struct rig *rig = &bare->rig;
    RIG_OK(rig_open(rig, rank));
    bare->owner = (struct network_owner){rig->peers, &rig->settings, rig->plan, &rig->failure,
                                         .rank = rank->index};
    RIG_OK(selection_open_backend(&bare->backend, &bare->owner));
}

static void close_backend(struct bare_link *bare) {
    if (bare->link) bare->backend.table->destroy(bare->link);
    backend_close(&bare->backend);
    rig_close(&bare->rig);
}

/* Makes a sending end anew, whose peer is itself. */
static comm_result_t loop_back(struct bare_link *bare, int sockets[2]) {
    const comm_transport_t *table = bare->backend.table;
    _Alignas(16) char address[COMM_TRANSPORT_MAX_ADDRESS_BYTES];
    if (bare->link) table->destroy(bare->link);
    bare->link = NULL;
    bare->ring = (comm_transport_ring_t){.sending = 1,
                                         .socket = sockets[0],
                                         .depth = 2,
                                         .slot_bytes = 64,
                                         .slots = bare->slots,
                                         .payload = *bare->payload,
                                         .payload_dma_buf = -1};
    COMM_TRY(table->create(&bare->link, bare->backend.context, &bare->ring, address));
    COMM_TRY(table->connect(bare->link, address));
    CHECK(write(sockets[1], "", 1) == 1);
    return table->establish(bare->link);
}

/* Gives the milliseconds until the link fails. */
static int64_t await_failure(struct bare_link *bare, uint64_t offered, const char *cause) {
    int64_t began_ms = system_now_ms();
    comm_result_t result;
    uint64_t done = 0;
    while ((result = bare->backend.table->progress(bare->link, offered, &done)) == COMM_SUCCESS)
        system_sleep_us(1000);
    RIG_CHECK(result, COMM_ERROR_TIMEOUT, cause);
    return system_now_ms() - began_ms;
}

static void suffer_events(struct rank *rank) {
    static const char *const events[][4] = {
        {"ports/1/state", FABRIC_DOWN, FABRIC_UP, "mlx5_0 port 1 is down"},
        {"fatal", "1", "0", "mlx5_0 has failed"},
        {"ports/1/lid", "77", "77", "mlx5_0 port 1 has changed its address"}};
    struct bare_link bare = {0};
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);
    open_backend(&bare, rank);
    for (int i = 0; rank->index == 0 && i < COUNT_OF(events); i++) {
        RIG_OK(loop_back(&bare, sockets));
        fabric_write(0, 0, events[i][0], events[i][1]);
        await_failure(&bare, 0, events[i][3]);
        if (i < 2) CHECK(loop_back(&bare, sockets) == COMM_ERROR_REMOTE);
        fabric_write(0, 0, events[i][0], events[i][2]);
    }
    if (rank->index == 0) {
        RIG_OK(loop_back(&bare, sockets));
        fabric_write(0, 0, "silent", "1");
        CHECK(await_failure(&bare, 1, "response timeout error") < 6000);
    }
    rank_barrier();
    close_backend(&bare);
}

static void a_link_fails_at_an_event_or_at_silence_and_can_be_made_anew(void **state) {
    DEVICE(0, 400);
    run_on(2, 1, suffer_events, "COMM_DEBUG=info");
    expect_words(0, "mlx5_0 port 1 reports \"port error\"");
    expect_words(0, "mlx5_0 port 1 reports \"port active\"");
    expect_words(0, "mlx5_0 reports \"local catastrophic error\"");
    assert_true(fabric_count("host0 open *") > 1);
}

/* The last digits of the devices of channel 1, for attempts 1 to 4. */
static void check_attempts(const struct bare_link *bare, const char *expected) {
    char digits[5] = "";
    for (int i = 0; i < 4; i++)
        digits[i] =
            backend_pick_device(&bare->backend, &(struct network_link){.channel = 1}, i + 1)[5];
    CHECK_THAT(strcmp(digits, expected) == 0, "got %s, expected %s", digits, expected);
}

static void look_for_spares(struct rank *rank) {
    struct bare_link bare = {0};
    struct network_link link = {.channel = 1};
    open_backend(&bare, rank);
    const struct failover_ops *ops = bare.backend.ops->failover;
    check_attempts(&bare, "0210");
    CHECK(ops->usual_device_is_up(&bare.backend, &link));
    fabric_write(rank->index, 1, "ports/1/state", FABRIC_DOWN);
    CHECK(!ops->usual_device_is_up(&bare.backend, &link));
    check_attempts(&bare, "0200");
    fabric_write(rank->index, 1, "ports/1/state", FABRIC_UP);
    CHECK(ops->usual_device_is_up(&bare.backend, &link));
    close_backend(&bare);
}

static void later_attempts_take_other_fast_ports_that_are_up(void **state) {
    for (int number = 0; number < 4; number++) DEVICE(number, number < 3 ? 400 : 100);
    run_on(2, 1, look_for_spares, NULL);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, fabric_create, fabric_destroy)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(ports_that_manage_nvswitches_are_passed_over),
        TEST(the_link_layer_with_more_speed_in_all_is_used),
        TEST(the_gid_index_applies_to_roce_alone),
        TEST(each_host_finds_its_gid_at_an_index_of_its_own),
        TEST(a_slow_port_takes_the_place_of_a_fast_one_only_with_a_warning),
        TEST(a_nic_that_is_slower_than_its_twins_gets_one_warning),
        TEST(the_plan_has_only_ports_that_verbs_can_use),
        TEST(a_planned_nic_is_replaced_only_with_a_warning),
        TEST(a_process_opens_a_device_once),
        TEST(packets_have_the_class_and_level_that_were_set),
        TEST(a_partition_is_found_in_each_ports_own_table),
        TEST(a_roce_link_spreads_over_flows_and_keeps_its_order),
        TEST(a_route_that_times_out_is_tried_again_and_holds_nothing_up),
        TEST(sends_cross_between_rails_that_reach_each_other),
        TEST(sends_keep_to_a_rail_where_nothing_passes_between),
        TEST(a_rail_that_leads_nowhere_is_left_out_with_a_warning),
        TEST(a_dead_port_that_only_one_host_has_gets_a_warning),
        TEST(three_hosts_without_a_switch_use_the_cable_between_each_two),
        TEST(subnets_show_the_cables_without_a_search),
        TEST(hosts_that_no_cable_joins_fall_back_at_init),
        TEST(hosts_whose_nics_have_other_names_use_every_rail),
        TEST(hosts_whose_nics_are_in_another_order_use_every_rail),
        TEST(crossed_cables_and_a_dead_port_spoil_no_rail_of_a_larger_cluster),
        TEST(a_link_fails_over_to_two_ports_that_reach_each_other),
        TEST(a_link_fails_at_an_event_or_at_silence_and_can_be_made_anew),
        TEST(later_attempts_take_other_fast_ports_that_are_up),
    };
    return RUN_TESTS(tests);
}
