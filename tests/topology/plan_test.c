/* The plan as a pure function of made-up facts: its rules, its settings, and its speed.
 * Runs in the background. */
#include "base/error.h"
#include "base/log.h"
#include "collectives/partition.h"
#include "support/job.h"
#include "topology/checks.h"
#include "topology/explain.h"
#include "transport/gpu_trial.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_RANKS = 4096 };

static struct rank_facts facts[MOST_RANKS];
static struct settings settings;
static struct plan *plan;
static unsigned seed;

static int draw(int limit) { return rand_r(&seed) % limit; }

static void give_gpu(int rank, int gpu) {
    memcpy(facts[rank].uuid, &gpu, sizeof gpu);
    facts[rank].place.address = pci_address(0, 1 + gpu % 64, 0, 0);
}

/* Rank r is on host r % hosts, with a GPU of its own and peer access to all. */
static void deal(int nranks, int hosts) {
    settings = (struct settings){.transports = ALL_TRANSPORTS};
    for (int rank = 0; rank < nranks; rank++) {
        facts[rank] = (struct rank_facts){
            .host = 1000 - rank % hosts, .peer_access = UINT64_MAX, .multiprocessors = 132};
        give_gpu(rank, rank % hosts * 64 + rank / hosts);
    }
}

static comm_result_t try_plan(int nranks) {
    plan_destroy(plan);
    return plan_create(&plan, facts, nranks, &settings);
}

static void make_plan(int nranks) {
    if (try_plan(nranks) != COMM_SUCCESS) fail_msg("%s", error_message());
    assert_string_equal(broken_rule(plan, &settings), "");
}

static void expect_refusal(int nranks, comm_result_t result, const char *words) {
    assert_int_equal(try_plan(nranks), result);
    assert_null(plan);
    if (!strstr(error_message(), words)) fail_msg("%s", error_message());
}

/* Only `a` knows of the link. */
static void link_gpus(int a, int b, int gigabytes_s) {
    for (int i = 0; i < FACTS_MAX_NVLINK_PEERS; i++) {
        if (facts[a].nvlinks.peers[i].gigabytes_s) continue;
        facts[a].nvlinks.peers[i].address = facts[b].place.address;
        facts[a].nvlinks.peers[i].gigabytes_s = gigabytes_s;
        return;
    }
}

static void draw_machines(int nranks, int hosts) {
    deal(nranks, hosts);
    int style = draw(6), link_percent = draw(101), nics = draw(9);
    for (int rank = 0; rank < nranks; rank++) {
        struct rank_facts *own = &facts[rank];
        own->place.socket = draw(3) - 1;
        own->place.root_port = draw(4);
        own->nics = (struct nearest_nics){nics > 0, PATH_PCIE_SWITCH + draw(3), 25, {""}};
        own->nics.names[0][0] = 'a' + draw(nics + 1);
        if (style == 0) own->device = COMM_DEVICE_HOST;
        if (style == 1) own->nvlinks.switch_gigabytes_s = draw(10) ? 300 : 0;
        if (style == 2) own->peer_access = draw(2) ? UINT64_MAX : (uint64_t)draw(1 << 30);
        if (style == 3) give_gpu(rank, draw(4));
        for (int peer = rank - hosts; peer >= 0 && style >= 2; peer -= hosts)
            if (draw(100) < link_percent) link_gpus(rank, peer, 25 * (1 + draw(3)));
    }
}

static void random_machines_get_valid_plans(void **state) {
    int meshes = 0;
    for (int round = 0; round < 1500; round++) {
        seed = option_number("TEST_SEED", 1) * 10000 + round;
        int nranks = 1 + draw(round % 4 ? 12 : 80);
        draw_machines(nranks, draw(2) ? 1 : 1 + draw(nranks));
        settings.max_blocks = draw(4) ? 0 : 1 + draw(5);
        settings.algorithm = draw(ALGORITHM_HIERARCHICAL + 1);
        if (settings.algorithm == ALGORITHM_DIRECT && nranks > PLAN_MAX_DIRECT_RANKS)
            settings.algorithm = ALGORITHM_AUTO;
        settings.protocol = draw(3);
        settings.transports = TRANSPORT_TCP | draw(ALL_TRANSPORTS) | (draw(3) ? ALL_TRANSPORTS : 0);
        assert_int_equal(try_plan(nranks), COMM_SUCCESS);
        if (*broken_rule(plan, &settings))
            fail_msg("round %d: %s", round, broken_rule(plan, &settings));
        if (settings.max_blocks) assert_in_range(plan->blocks, 1, settings.max_blocks);
        int a = draw(nranks), b = draw(nranks);
        assert_int_equal(plan_transport(plan, a, b), plan_transport(plan, b, a));
        assert_int_equal(plan_taken_path(plan, a, b), plan_taken_path(plan, b, a));
        meshes += plan->hosts.count == 1 && plan->ring_count > 1;
    }
    assert_true(meshes > 20);
}

/* Hosts that are all alike, as in a cluster, with their ranks numbered at random. */
static void draw_cluster(int size, int hosts) {
    deal(size * hosts, hosts);
    int style = draw(3), link_gigabytes_s = 150 * (1 + draw(3)), nic_gigabytes_s = 12 + draw(39);
    int nics_each = draw(3) ? 1 : 2 << draw(2),
        sharing = nics_each > 1 || size % 2 ? 1 : 1 + draw(2);
    for (int rank = 0; rank < size * hosts; rank++) {
        struct rank_facts *own = &facts[rank];
        int gpu = rank / hosts;
        own->place.socket = 2 * gpu / size;
        own->place.root_port = gpu / 2;
        own->nics = (struct nearest_nics){nics_each, PATH_PCIE_SWITCH, nic_gigabytes_s, {""}};
        for (int i = 0; i < nics_each; i++)
            snprintf(own->nics.names[i], sizeof *own->nics.names, "mlx5_%d",
                     gpu / sharing * nics_each + i);
        if (style == 0) own->nvlinks.switch_gigabytes_s = link_gigabytes_s;
        for (int peer = rank - hosts; peer >= 0 && style == 1; peer -= hosts)
            link_gpus(rank, peer, 50);
    }
    for (int rank = 1; rank < size * hosts; rank++) {
        int other = draw(rank + 1);
        struct rank_facts moved = facts[other];
        facts[other] = facts[rank];
        facts[rank] = moved;
    }
}

static void random_clusters_fill_their_links_and_keep_to_rails(void **state) {
    static const int host_counts[] = {1, 2, 16, 128};
    for (int round = 0; round < 160; round++) {
        seed = option_number("TEST_SEED", 1) * 10000 + round;
        int size = 1 + draw(8), hosts = host_counts[round % 4];
        draw_cluster(size, hosts);
        make_plan(size * hosts);
        const char *rule = broken_network_rule(plan, &settings);
        if (*rule) fail_msg("round %d: %s", round, rule);
    }
}

static void planted_faults_are_noticed(void **state) {
    deal(6, 2);
    make_plan(6);
    int *ring = plan->rings, second = ring[1];
    ring[1] = ring[4];
    assert_string_equal(broken_rule(plan, &settings), "a ring misses a rank");
    ring[4] = second;
    assert_string_equal(broken_rule(plan, &settings), "a ring enters a host twice");
    make_plan(6);
    plan->parents[1][2] = 2;
    assert_string_equal(broken_rule(plan, &settings), "a rank does not reach the root");

    deal(3, 1);
    for (int rank = 0; rank < 3; rank++) link_gpus(rank, (rank + 1) % 3, 25);
    make_plan(3);
    memcpy(plan->rings + 3, plan->rings, 3 * sizeof(int));
    assert_string_equal(broken_rule(plan, &settings), "an NVLink is overloaded");
}

static void no_host_forwards_in_both_trees(void **state) {
    for (int hosts = 2; hosts <= 130; hosts++) {
        deal(hosts, hosts);
        make_plan(hosts);
        int forwards[130] = {0};
        for (int tree = 0; tree < 2; tree++)
            for (int rank = 0; rank < hosts; rank++) {
                const int *parents = plan->parents[tree];
                int depth = 0;
                for (int above = parents[rank]; above >= 0; above = parents[above]) depth++;
                assert_true(1 << depth <= hosts);
                if (parents[rank] >= 0) forwards[parents[rank]] |= 1 << tree;
            }
        for (int rank = 0; rank < hosts; rank++) assert_int_not_equal(forwards[rank], 3);
    }
}

static void p2p_needs_peer_access_both_ways(void **state) {
    deal(6, 2);
    facts[4].peer_access = 2; /* to rank 2, the second of its host */
    make_plan(6);
    assert_int_equal(plan_transport(plan, 0, 2), TRANSPORT_P2P);
    assert_int_equal(plan_transport(plan, 2, 4), TRANSPORT_P2P);
    assert_int_equal(plan_transport(plan, 0, 4), TRANSPORT_SHM);
    assert_int_equal(plan_transport(plan, 0, 1), TRANSPORT_NETWORK);
    settings.transports = TRANSPORT_P2P | TRANSPORT_TCP;
    make_plan(6);
    assert_int_equal(plan_transport(plan, 0, 4), TRANSPORT_NETWORK);
}

static void rings_avoid_an_nvlink_without_peer_access(void **state) {
    deal(4, 1);
    for (int a = 0; a < 4; a++)
        for (int b = 0; b < a; b++) link_gpus(a, b, 50);
    facts[0].peer_access &= ~UINT64_C(2);
    make_plan(4);
    assert_int_equal(plan->local_path, PATH_NVLINK);
    assert_int_equal(plan->nvlink_gigabytes_s, 100);
}

static void a_cube_mesh_is_filled_however_it_is_wired(void **state) {
    static const char *const pairs[] = {"0102134546572637", "0312234756670415"};
    int gpus[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    seed = 1;
    for (int round = 0; round < 200; round++) {
        int other = draw(8), moved = gpus[other];
        gpus[other] = gpus[round % 8];
        gpus[round % 8] = moved;
        deal(8, 1);
        for (int links = 1; links <= 2; links++)
            for (const char *pair = pairs[links - 1]; *pair; pair += 2)
                link_gpus(gpus[pair[0] - '0'], gpus[pair[1] - '0'], 25 * links);
        make_plan(8);
        assert_int_equal(plan->nvlink_gigabytes_s, 150);
    }
}

static void instances_of_one_gpu_go_through_the_host(void **state) {
    deal(2, 1);
    facts[0].nvlinks.switch_gigabytes_s = 450;
    facts[0].peer_access = 0;
    facts[1] = facts[0];
    facts[1].uuid[15] = 1;
    make_plan(2);
    assert_int_equal(plan_path(plan, 0, 1), PATH_HOST_BRIDGE);
    assert_int_equal(plan_transport(plan, 0, 1), TRANSPORT_SHM);
}

static void blocks_of_ranks_that_share_a_gpu_fit_on_it(void **state) {
    for (int nranks = 2; nranks <= 40; nranks++)
        for (int hosts = 1; hosts <= 2; hosts++) {
            deal(nranks, hosts);
            for (int rank = 0; rank < nranks; rank++) give_gpu(rank, 0);
            make_plan(nranks);
            assert_true(plan->blocks * nranks <= 132);
            assert_true(plan->waiting_blocks * (nranks - 1) <= 132 / 2);
            assert_true(plan->waiting_blocks == plan->blocks ||
                        plan->early_ranks * plan->blocks <= 132 / 2);
        }
}

static void few_blocks_get_longer_slots_within_the_budget(void **state) {
    for (int nranks = 2; nranks <= 16; nranks++)
        for (int limit = 1; limit <= 8; limit++) {
            deal(nranks, 1);
            for (int rank = 0; rank < nranks; rank++) give_gpu(rank, 0);
            settings.max_blocks = limit;
            make_plan(nranks);
        }
    deal(4, 1);
    settings.max_blocks = 2;
    make_plan(4);
    assert_int_equal(plan->transfer_slot_bytes, plan->local.slot_bytes); /* over PCIe */
    for (int rank = 0; rank < 4; rank++) facts[rank].nvlinks.switch_gigabytes_s = 450;
    make_plan(4);
    assert_int_equal(plan->ring_slot_bytes, 512 << 10);
    assert_int_equal(plan->transfer_slot_bytes, 512 << 10);
}

static void ranks_divide_the_cores_that_they_have_in_common(void **state) {
    deal(16, 2);
    for (int rank = 0; rank < 16; rank++) facts[rank].cores = 96;
    assert_int_equal(facts_core_share(facts, 16, 3), 12);
    for (int rank = 0; rank < 16; rank++) { /* bound to two sockets */
        facts[rank].cores = 48;
        facts[rank].first_core = rank < 4 ? 0 : 48;
    }
    assert_int_equal(facts_core_share(facts, 16, 3), 24);
    assert_int_equal(facts_core_share(facts, 16, 4), 8);
}

static void impossible_requests_name_their_cause(void **state) {
    deal(33, 1);
    settings.algorithm = ALGORITHM_DIRECT;
    expect_refusal(33, COMM_ERROR_ARGUMENT, "COMM_ALGO=direct works with at most 32 ranks");
    deal(3, 1);
    settings.transports = TRANSPORT_P2P;
    facts[2].peer_access = 1;
    expect_refusal(3, COMM_ERROR_ARGUMENT, "ranks 1 and 2: their GPUs lack peer access");
    deal(3, 2);
    settings.transports = TRANSPORT_SHM;
    expect_refusal(3, COMM_ERROR_ARGUMENT, "ranks 0 and 1: they are on different hosts");
    facts[0].device = COMM_DEVICE_HOST;
    expect_refusal(3, COMM_ERROR_USAGE, "rank 1 is on a GPU and rank 0 is in host memory");
}

static void expect_only(int nranks, enum algorithm_family family, bool latency) {
    make_plan(nranks);
    struct choices choices;
    choices_make(&choices, plan, &settings);
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        for (int power = 0; power < 40; power++) {
            struct variant variant = choices_variant(&choices, kind, UINT64_C(1) << power);
            if (settings.reproducible && !kind_reduces(kind)) continue;
            assert_true(algorithm_is_in_family(&algorithms[variant.algorithm], family));
            assert_int_equal(variant.latency, latency);
        }
}

static const char *name_at(enum kind kind, uint64_t bytes) {
    return algorithms[variant_at(plan, &settings, kind, bytes).algorithm].name;
}

static void settings_force_algorithm_and_protocol(void **state) {
    deal(8, 1);
    settings.algorithm = ALGORITHM_RING, settings.protocol = PROTOCOL_LATENCY;
    expect_only(8, ALGORITHM_RING, true);
    settings.algorithm = ALGORITHM_TREE, settings.protocol = PROTOCOL_BANDWIDTH;
    expect_only(8, ALGORITHM_TREE, false);
    deal(8, 2);
    settings.algorithm = ALGORITHM_HIERARCHICAL, settings.protocol = PROTOCOL_LATENCY;
    expect_only(8, ALGORITHM_HIERARCHICAL, true);
    deal(8, 2);
    settings.reproducible = true, settings.protocol = PROTOCOL_BANDWIDTH;
    settings.algorithm = ALGORITHM_DIRECT;
    expect_only(8, ALGORITHM_DIRECT, false);
    deal(40, 5);
    settings.reproducible = true;
    expect_only(40, ALGORITHM_CHAIN, false);
    assert_string_not_equal(name_at(KIND_ALL_GATHER, 1 << 30), "one-shot");
}

static void hosts_of_more_ranks_than_rails_take_flat_algorithms(void **state) {
    deal(2 * PLAN_MAX_RAILS + 1, 2);
    settings.algorithm = ALGORITHM_HIERARCHICAL;
    make_plan(2 * PLAN_MAX_RAILS + 1);
    assert_int_equal(plan->rail_count, 0);
    assert_false(algorithms[variant_at(plan, &settings, KIND_ALL_REDUCE, MIB).algorithm].stages);
}

static void two_ranks_in_host_memory_split_large_sums(void **state) {
    for (int hosts = 1; hosts <= 2; hosts++) {
        deal(2, hosts);
        facts[0].device = facts[1].device = COMM_DEVICE_HOST;
        make_plan(2);
        assert_string_equal(name_at(KIND_ALL_REDUCE, 32 << 10), "one-shot");
        assert_string_equal(name_at(KIND_ALL_REDUCE, MIB), "ring");
        settings.reproducible = true;
        make_plan(2);
        assert_string_not_equal(name_at(KIND_ALL_REDUCE, MIB), "one-shot");
    }
}

static void log_the_plan(struct rank *rank) {
    log_set_level(LOG_INFO);
    plan_log(plan, 0);
}

static void the_log_says_when_few_blocks_may_wait(void **state) {
    for (int shared = 0; shared < 2; shared++) {
        deal(4, 1);
        for (int rank = 0; shared && rank < 4; rank++) give_gpu(rank, 0);
        make_plan(4);
        job_run(&(struct job){log_the_plan, .nranks = 1});
        assert_int_equal(strstr(job_stderr(0), "only 16 of 32 blocks may wait") != NULL, shared);
    }
}

/* No two hosts are alike, so none can reuse another's search. */
static void planning_4096_gpus_takes_under_a_second(void **state) {
    deal(MOST_RANKS, MOST_RANKS / 8);
    seed = 1;
    for (int rank = 0; rank < MOST_RANKS; rank++)
        for (int peer = rank - MOST_RANKS / 8; peer >= 0; peer -= MOST_RANKS / 8)
            if (draw(3)) link_gpus(rank, peer, 25 * (1 + draw(2)));
    clock_t start = clock();
    assert_int_equal(try_plan(MOST_RANKS), COMM_SUCCESS);
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    print_message("%.3f s of processor time\n", seconds);
    assert_string_equal(broken_rule(plan, &settings), "");
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip_because("a sanitizer distorts the time");
#endif
    assert_true(seconds < 1);
}

/* With a page for each link's control, and what its labels round up to. */
static void an_all_to_all_keeps_to_its_memory_and_sockets(void **state) {
    for (int nranks = 16; nranks <= MOST_RANKS; nranks *= 2) {
        deal(nranks, nranks / 8);
        for (int rank = 0; rank < nranks; rank++)
            facts[rank].nics = (struct nearest_nics){1, PATH_PCIE_SWITCH, 50, {"mlx5_0"}};
        assert_int_equal(try_plan(nranks), COMM_SUCCESS);
        struct transfer transfer = {.peer = 1,
                                    .bytes = (UINT64_C(1) << 20) * (nranks < 4096 ? 3 : 15)};
        partition_transfer(&transfer, plan, 0);
        uint64_t links = 2 * (nranks - 8L), bytes = 0;
        for (int channel = 0; channel < transfer.channels; channel++) {
            struct fifo_size size = partition_transfer_link(plan, 0, 1, channel);
            bytes += links * (size.depth * size.slot_bytes + 2 * 4096);
        }
        print_message("%4d ranks: %lu MiB, %lu links\n", nranks, bytes >> 20,
                      links * transfer.channels);
        assert_true(bytes <= 256 << 20);
        assert_true(links * transfer.channels <= 640 || transfer.channels == 1);
        transfer.bytes = 64 << 20;
        partition_transfer(&transfer, plan, 0);
        assert_true(transfer_width(&transfer) * transfer.piece_bytes >= 256 << 10);
    }
}

/* Hosts have eight GPUs, each with a NIC of its own. */
static int count_blocks(int hosts, int nvlink_gigabytes_s, int nic_gigabytes_s) {
    deal(8 * hosts, hosts);
    for (int rank = 0; rank < 8 * hosts; rank++) {
        facts[rank].multiprocessors = 148;
        facts[rank].nvlinks.switch_gigabytes_s = nvlink_gigabytes_s;
        facts[rank].nics = (struct nearest_nics){.count = 1, PATH_PCIE_SWITCH, nic_gigabytes_s};
        snprintf(facts[rank].nics.names[0], NIC_NAME_BYTES, "mlx5_%d", rank / hosts);
    }
    make_plan(8 * hosts);
    return plan->blocks;
}

static void blackwell_takes_only_the_blocks_that_its_links_can_use(void **state) {
    assert_int_equal(count_blocks(1, 900, 50), 38);
    assert_int_equal(count_blocks(2, 900, 50), 40);
    assert_int_equal(count_blocks(16, 900, 50), 32);
    assert_int_equal(count_blocks(16, 900, 100), 44);
    assert_int_equal(count_blocks(1, 450, 50), 29);
    assert_int_equal(count_blocks(16, 450, 50), 32);
}

/* ---- NVLink domains ---- */

/* GB200 hosts of four GPUs, with a NIC for each. The ranks are numbered host by host. */
static void deal_racks(int nranks, int rack_hosts) {
    deal(nranks, nranks);
    for (int rank = 0; rank < nranks; rank++) {
        struct rank_facts *own = &facts[rank];
        own->host = rank / 4;
        own->place.address = pci_address(0, 1 + rank % 4, 0, 0);
        own->multiprocessors = 152;
        own->nvlinks.switch_gigabytes_s = 900;
        own->fabric = (struct fabric_info){{1 + own->host / rack_hosts}, 7, FABRIC_READY};
        own->nics = (struct nearest_nics){.count = 1, PATH_HOST_BRIDGE, 50};
        snprintf(own->nics.names[0], NIC_NAME_BYTES, "mlx5_%d", rank % 4);
    }
}

static float bus_gigabytes_s(uint64_t bytes) {
    struct choices choices;
    choices_make(&choices, plan, &settings);
    struct variant variant = choices_variant(&choices, KIND_ALL_REDUCE, bytes);
    return 2 * (float)bytes / 1000 / choices_time_us(&choices, KIND_ALL_REDUCE, variant, bytes);
}

static void a_rack_of_72_is_one_domain_without_a_network(void **state) {
    deal_racks(72, 18);
    make_plan(72);
    assert_true(plan->hosts.count == 18 && plan->domains.count == 1 && !plan->networked);
    assert_true(plan->nodes.count == 6 && plan->rail_count == 12 && plan->transfer_channels == 8);
    for (int rank = 1; rank < 72; rank++)
        assert_int_equal(plan_taken_path(plan, 0, rank), PATH_NVSWITCH);
    assert_true(variant_at(plan, &settings, KIND_ALL_REDUCE, 16 << 10).latency);
    assert_true(bus_gigabytes_s(UINT64_C(16) << 30) > 650);
    settings.wire_type = COMM_WIRE_BFLOAT16;
    struct choices choices;
    choices_make(&choices, plan, &settings);
    assert_int_equal(choices.wire_type, COMM_WIRE_EXACT);
}

static void eight_racks_cross_the_network_along_rails(void **state) {
    deal_racks(576, 18);
    make_plan(576);
    assert_true(plan->domains.count == 8 && plan->nodes.count == 48 && plan->rail_count == 12);
    assert_int_equal(plan_transport(plan, 0, 71), TRANSPORT_P2P);
    assert_int_equal(plan_transport(plan, 71, 72), TRANSPORT_NETWORK);
    assert_string_equal(name_at(KIND_ALL_REDUCE, 64 << 20), "hierarchical tree");
    for (int i = 0; i < 576; i++) {
        const struct rank_facts *own = &facts[plan->rails[i]];
        assert_string_equal(own->nics.names[0], facts[plan->rails[i % 12]].nics.names[0]);
        int partner = gpu_trial_partner(plan, i);
        assert_int_equal(plan_transport(plan, i, partner), TRANSPORT_NETWORK);
        assert_string_equal(facts[i].nics.names[0], facts[partner].nics.names[0]);
    }
    /* The ring is a candidate only if each has a NIC of its own, and keeps to its rail. */
    assert_true(plan->ring_count == 16 && algorithms[0].is_candidate(plan));
}

/* Jobs take any part of the racks, and have lost GPUs, hosts and places in their fabric. */
static void random_parts_of_racks_get_valid_plans(void **state) {
    for (int round = 0; round < 60; round++) {
        seed = option_number("TEST_SEED", 1) * 10000 + round;
        int nranks = 4 * (2 + draw(round % 2 ? 17 : 40));
        deal_racks(nranks, round % 2 ? 18 : 2 + draw(17));
        for (int losses = draw(3); losses > 0 && nranks > 1; losses--) {
            int lost = draw(nranks--);
            memmove(&facts[lost], &facts[lost + 1], (nranks - lost) * sizeof *facts);
        }
        if (!draw(4)) facts[draw(nranks)].fabric.clique++;
        settings.reproducible = !draw(4);
        assert_int_equal(try_plan(nranks), COMM_SUCCESS);
        if (*broken_rule(plan, &settings))
            fail_msg("round %d: %s", round, broken_rule(plan, &settings));
        assert_in_range(plan->nodes.largest, 1, PLAN_MAX_RAILS);
        for (int rank = 0; rank < nranks; rank++) {
            int on_host = *grouping_ranks(&plan->hosts, plan->hosts.of[rank]);
            int in_node = *grouping_ranks(&plan->nodes, plan->nodes.of[rank]);
            assert_int_equal(plan->nodes.of[on_host], plan->nodes.of[rank]);
            assert_int_equal(plan->domains.of[in_node], plan->domains.of[rank]);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blackwell_takes_only_the_blocks_that_its_links_can_use),
        cmocka_unit_test(random_machines_get_valid_plans),
        cmocka_unit_test(random_clusters_fill_their_links_and_keep_to_rails),
        cmocka_unit_test(a_rack_of_72_is_one_domain_without_a_network),
        cmocka_unit_test(eight_racks_cross_the_network_along_rails),
        cmocka_unit_test(random_parts_of_racks_get_valid_plans),
        cmocka_unit_test(planted_faults_are_noticed),
        cmocka_unit_test(no_host_forwards_in_both_trees),
        cmocka_unit_test(p2p_needs_peer_access_both_ways),
        cmocka_unit_test(rings_avoid_an_nvlink_without_peer_access),
        cmocka_unit_test(a_cube_mesh_is_filled_however_it_is_wired),
        cmocka_unit_test(instances_of_one_gpu_go_through_the_host),
        cmocka_unit_test(blocks_of_ranks_that_share_a_gpu_fit_on_it),
        cmocka_unit_test(few_blocks_get_longer_slots_within_the_budget),
        cmocka_unit_test(ranks_divide_the_cores_that_they_have_in_common),
        cmocka_unit_test(impossible_requests_name_their_cause),
        cmocka_unit_test(settings_force_algorithm_and_protocol),
        cmocka_unit_test(hosts_of_more_ranks_than_rails_take_flat_algorithms),
        cmocka_unit_test(two_ranks_in_host_memory_split_large_sums),
        cmocka_unit_test(the_log_says_when_few_blocks_may_wait),
        cmocka_unit_test(an_all_to_all_keeps_to_its_memory_and_sockets),
        cmocka_unit_test(planning_4096_gpus_takes_under_a_second),
    };
    return RUN_TESTS(tests);
}
