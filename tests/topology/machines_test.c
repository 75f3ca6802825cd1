/* Each described machine gets the plan that an expert would draw: our own, which machines.py
 * generates, and exports of real servers where ../shared/topologies has them. */
#include "../../tools/comm-topo/overview.h"
#include "base/error.h"
#include "support/options.h"
#include "topology/checks.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct overview overview;
static const struct plan *plan;

/* Every device that may be used is some GPU's. That they carry equal shares is a network rule. */
static void expect_no_idle_nic(void) {
    for (int i = 0; i < overview.machine->nic_count; i++) {
        const struct machine_nic *nic = &overview.machine->nics[i];
        bool is_used = false;
        for (int gpu = 0; gpu < overview.gpu_count; gpu++)
            for (int channel = 0; !nic->obstacle && channel < FACTS_MAX_NICS; channel++)
                is_used |= strcmp(plan_nic(plan, gpu, channel), nic->name) == 0;
        if (!nic->obstacle && !is_used) fail_msg("%s is idle", nic->name);
    }
}

static void load(const char *file, int hosts, int gpus) {
    overview_release(&overview);
    overview = (struct overview){0};
    if (overview_take(&overview, file, hosts) != COMM_SUCCESS) fail_msg("%s", error_message());
    plan = overview.plan;
    assert_int_equal(overview.gpu_count, gpus);
    assert_string_equal(broken_rule(plan, &overview.settings), "");
    assert_string_equal(broken_network_rule(plan, &overview.settings), "");
    expect_no_idle_nic();
}

/* One of the machines of sysfs.py, without the GPUs that this one may have. */
static void discover(const char *name, int hosts, int gpus) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    setenv("HWLOC_FSROOT", fixture(name), 1);
    load(NULL, hosts, gpus);
    unsetenv("HWLOC_FSROOT");
}

static void load_real(const char *name, int hosts, int gpus) {
    static char file[128];
    snprintf(file, sizeof file, "../shared/topologies/%s", name);
    if (access(file, R_OK) != 0) skip_because("there is no %s", file);
    load(file, hosts, gpus);
}

static void expect_steps(enum path path, int steps) {
    for (int ring = 0; ring < plan->ring_count; ring++)
        assert_int_equal(steps_on(plan, ring, path), steps);
}

static void expect_all_pairs(enum path path) {
    for (int a = 0; a < overview.gpu_count; a++)
        for (int b = 0; b < a; b++) assert_int_equal(plan_path(plan, a, b), path);
}

/* `digits` has, for each GPU, the number of its first NIC. */
static void expect_nics(const char *digits) {
    for (int gpu = 0; digits[gpu]; gpu++) {
        char name[] = {'m', 'l', 'x', '5', '_', digits[gpu], '\0'};
        assert_string_equal(plan_nic(plan, gpu, 0), name);
    }
}

/* On two hosts: every crossing stays on one rail, and `nics` NICs carry equal shares in both
 * directions. */
static void expect_even_rails(int nics) {
    int channels_on[2][10] = {0};
    for (int channel = 0; channel < plan->channels; channel++) {
        const int *ring = plan_ring(plan, channel % plan->ring_count);
        for (int i = 0; i < plan->nranks; i++) {
            int from = ring[i], to = ring[(i + 1) % plan->nranks];
            if (plan_path(plan, from, to) != PATH_NETWORK) continue;
            const char *nic = plan_nic(plan, from, channel);
            assert_string_equal(nic, plan_nic(plan, to, channel));
            channels_on[plan->hosts.of[from]][nic[strlen(nic) - 1] - '0']++;
        }
    }
    for (int host = 0; host < 2; host++)
        for (int nic = 0; nic < 10; nic++)
            if (channels_on[host][nic])
                assert_int_equal(channels_on[host][nic], plan->channels / nics);
}

static void expect_unused(const char *prefix, int count, const char *words) {
    for (int i = 0; i < overview.machine->nic_count; i++) {
        const struct machine_nic *nic = &overview.machine->nics[i];
        if (strncmp(nic->name, prefix, strlen(prefix)) != 0) continue;
        assert_true(nic->obstacle && strstr(nic->obstacle, words));
        count--;
    }
    assert_int_equal(count, 0);
}

static void expect_no_verbs(int nics) {
    expect_unused("rdmap", nics, "EFA");
    for (int rank = 0; rank < plan->nranks; rank++) assert_null(plan_nic(plan, rank, 0));
}

static struct variant all_reduce_variant(uint64_t bytes) {
    return variant_at(plan, &overview.settings, KIND_ALL_REDUCE, bytes);
}

static const char *all_reduce_at(uint64_t bytes) {
    return algorithms[all_reduce_variant(bytes).algorithm].name;
}

static const int host_counts[] = {1, 2, 3, 16, 128};

static void our_machines_obey_the_rules_in_clusters_of_any_size(void **state) {
    static const struct {
        const char *name;
        int gpus;
    } machines[] = {{"nvswitch.xml", 8},     {"cube_mesh.xml", 8},   {"quad.xml", 4},
                    {"pcie.xml", 8},         {"bridged.xml", 8},     {"flat.xml", 4},
                    {"unrecorded.xml", 8},   {"two_ports.xml", 8},   {"pcie_with_nics.xml", 8},
                    {"guest_3_nics.xml", 8}, {"guest_8_nics.xml", 8}};
    for (int i = 0; i < COUNT_OF(machines); i++)
        for (int j = 0; j < COUNT_OF(host_counts); j++)
            load(fixture(machines[i].name), host_counts[j], machines[i].gpus);
}

static void real_machines_obey_the_rules_in_clusters_of_any_size(void **state) {
    for (const int *hosts = host_counts; hosts < host_counts + COUNT_OF(host_counts); hosts++) {
        load_real("dgx2.xml", *hosts, 16);
        load_real("power8-4gpu.xml", *hosts, 4);
        load_real("aws-p5.xml", *hosts, 8);
        load_real("aws-g5.xml", *hosts, 8);
        load_real("lassen.xml", *hosts, 4);
        load_real("azure-ndv5.nccl-xml", *hosts, 8);
    }
}

static void planted_faults_are_noticed(void **state) {
    load(fixture("nvswitch.xml"), 16, 8);
    struct settings flat_tree = {.algorithm = ALGORITHM_TREE};
    assert_string_equal(broken_network_rule(plan, &flat_tree),
                        "a collective crosses between rails");
    overview.plan->blocks = overview.plan->transfer_channels = 4;
    overview.plan->channels = 8;
    assert_string_equal(broken_rule(plan, &overview.settings),
                        "the blocks are too slow for the links");
    load(fixture("nvswitch.xml"), 16, 8);
    overview.plan->ring_count = 1;
    struct settings one_ring = {.algorithm = ALGORITHM_RING};
    assert_string_equal(broken_network_rule(plan, &one_ring), "a NIC carries more than its share");
}

/* Where slots are too small for an exchange to gather in one round, every round counts. */
static void a_partition_into_many_rounds_is_priced_as_many(void **state) {
    load(fixture("nvswitch.xml"), 128, 8);
    struct choices choices;
    choices_make(&choices, plan, &overview.settings);
    struct work chosen = {.kind = KIND_ALL_GATHER, .total_bytes = 64 * MIB}, flat = chosen;
    choices_partition(&choices, &chosen);
    assert_true(chosen.stages == STAGES_BY_RAIL && chosen.pieces <= 2 * (uint64_t)chosen.channels);
    struct variant exchange = {0};
    while (strcmp(algorithms[exchange.algorithm].pattern.name, "exchange") != 0)
        exchange.algorithm++;
    partition_work(&flat, plan, exchange, 1);
    assert_true(flat.pieces >= 128);
    float all_us = cost_time_us(plan, &flat), rounds = (float)flat.pieces;
    flat.total_bytes /= flat.pieces;
    flat.pieces = 1;
    assert_true(all_us > rounds * cost_time_us(plan, &flat) / 2);
}

static void nvswitch_box_goes_direct_and_uses_every_nic(void **state) {
    load(fixture("nvswitch.xml"), 1, 8);
    expect_all_pairs(PATH_NVSWITCH);
    assert_int_equal(plan->nvlink_gigabytes_s, 450);
    assert_string_equal(all_reduce_at(1024), "one-shot");
    assert_string_equal(all_reduce_at(4 << 20), "two-shot");
    assert_true(all_reduce_variant(1024).latency);
    assert_false(all_reduce_variant(1 << 30).latency);
    load(fixture("nvswitch.xml"), 2, 8);
    expect_nics("01234567");
    expect_even_rails(8);
}

static void a_large_cluster_takes_trees_then_rings(void **state) {
    load(fixture("nvswitch.xml"), 512, 8);
    assert_string_equal(all_reduce_at(1 << 20), "hierarchical tree");
    assert_non_null(strstr(all_reduce_at(UINT64_C(16) << 30), "ring"));
}

static void cube_mesh_rings_fill_every_nvlink(void **state) {
    load(fixture("cube_mesh.xml"), 1, 8);
    assert_int_equal(plan->ring_count, 6);
    assert_int_equal(plan->nvlink_gigabytes_s, 150);
    assert_int_equal(plan->channels % 6, 0);
    expect_steps(PATH_NVLINK, 8);
    assert_string_equal(all_reduce_at(16 << 20), "ring");
    load(fixture("cube_mesh.xml"), 2, 8);
    expect_steps(PATH_NVLINK, 14);
    expect_nics("00112233");
    expect_even_rails(4);
}

/* As when CUDA_VISIBLE_DEVICES reorders the GPUs, and a launcher deals ranks out to hosts
 * in turn. */
static void rank_numbers_do_not_change_the_rings(void **state) {
    for (int hosts = 1; hosts <= 3; hosts++) {
        load(fixture("cube_mesh.xml"), hosts, 8);
        struct rank_facts dealt[24];
        int nranks = plan->nranks;
        for (int rank = 0; rank < nranks; rank++) {
            dealt[rank] = overview.facts[rank % hosts * 8 + rank / hosts * 5 % 8];
            dealt[rank].peer_access = UINT64_MAX;
        }
        struct plan *other;
        assert_int_equal(plan_create(&other, dealt, nranks, &overview.settings), COMM_SUCCESS);
        assert_int_equal(other->ring_count, plan->ring_count);
        for (int i = 0; i < plan->ring_count * nranks; i++)
            assert_memory_equal(dealt[other->rings[i]].uuid, overview.facts[plan->rings[i]].uuid,
                                16);
        plan_destroy(other);
    }
}

static void four_linked_gpus_fill_every_nvlink(void **state) {
    load(fixture("quad.xml"), 1, 4);
    assert_int_equal(plan->nvlink_gigabytes_s, 450);
}

static void pcie_box_crosses_sockets_the_fewest_times(void **state) {
    load(fixture("pcie.xml"), 1, 8);
    expect_steps(PATH_ACROSS_SOCKETS, 2);
    expect_steps(PATH_PCIE_SWITCH, 4);
    assert_string_equal(all_reduce_at(16 << 20), "ring");
    load(fixture("pcie.xml"), 2, 8);
    expect_steps(PATH_ACROSS_SOCKETS, 2);
    expect_nics("11112222");
    expect_even_rails(2);
}

static void bridged_pairs_are_neighbours(void **state) {
    load(fixture("bridged.xml"), 1, 8);
    expect_steps(PATH_NVLINK, 4);
    expect_steps(PATH_ACROSS_SOCKETS, 2);
}

static void a_gpu_crosses_sockets_only_without_a_nic_of_its_own(void **state) {
    setenv("COMM_IB_HCA", "^mlx5_1:1", 1);
    load(fixture("pcie.xml"), 2, 8);
    unsetenv("COMM_IB_HCA");
    expect_nics("22222222");
    assert_int_equal(overview.facts[0].nics.path, PATH_ACROSS_SOCKETS);
}

static void a_flat_tree_spreads_gpus_over_nics(void **state) {
    load(fixture("flat.xml"), 2, 4);
    expect_all_pairs(PATH_HOST_BRIDGE);
    assert_int_equal(overview.facts[0].place.numa_node, -1);
    expect_nics("0101");
    expect_even_rails(2);
    load(fixture("guest_8_nics.xml"), 2, 8);
    expect_nics("01234567");
    assert_int_equal(plan->rdma_gigabytes_s, 8 * 15);
}

static void the_model_tells_of_unrecorded_switches(void **state) {
    load(fixture("unrecorded.xml"), 1, 8);
    expect_all_pairs(PATH_NVSWITCH);
}

static void the_table_knows_current_gpus(void **state) {
    static const struct {
        const char *file;
        int gigabytes_s;
    } models[] = {{"H200.xml", 450}, {"H800.xml", 200}, {"H20.xml", 450},
                  {"A800.xml", 200}, {"B300.xml", 900}, {"L40S.xml", 0}};
    for (int i = 0; i < COUNT_OF(models); i++) {
        load(fixture(models[i].file), 1, 8);
        assert_int_equal(plan->nvlink_gigabytes_s, models[i].gigabytes_s);
        assert_false(overview.lacks_nvlinks);
    }
    load(fixture("pcie.xml"), 1, 8);
    assert_true(overview.lacks_nvlinks);
}

/* GPU 0 shares a switch with 1, an NVLink with 2 and a socket with 3. */
static void p2p_stops_at_a_switch_unless_the_level_says_otherwise(void **state) {
    static const char *const levels[][2] = {
        {"nvlink", "spss"}, {"socket", "ppps"}, {"host", "pppp"}, {"", "ppss"}};
    for (int i = 0; i < COUNT_OF(levels); i++) {
        setenv("COMM_P2P_LEVEL", levels[i][0], 1);
        load(fixture("bridged.xml"), 1, 8);
        for (int gpu = 1; gpu <= 4; gpu++)
            assert_int_equal(plan_transport(plan, 0, gpu),
                             levels[i][1][gpu - 1] == 'p' ? TRANSPORT_P2P : TRANSPORT_SHM);
    }
    setenv("COMM_TRANSPORT", "^shm", 1);
    load(fixture("bridged.xml"), 1, 8);
    unsetenv("COMM_TRANSPORT");
    assert_int_equal(plan_transport(plan, 0, 4), TRANSPORT_P2P);
}

static void ports_that_manage_nvswitches_do_not_close_roce(void **state) {
    discover("managed", 2, 2);
    expect_unused("marked", 4, "manages the NVSwitches");
    expect_unused("unread", 1, "manages the NVSwitches");
    expect_unused("storage", 1, "the RoCE ports carry more");
    expect_nics("01");
    discover("dual", 2, 2);
    expect_unused("login", 2, "the InfiniBand ports carry");
    expect_even_rails(4);
}

static void a_nic_is_as_fast_as_its_port_or_its_share_of_the_link(void **state) {
    discover("managed", 2, 2);
    assert_int_equal(overview.facts[0].nics.gigabytes_s, 100 / 8);
    discover("root", 2, 4);
    assert_int_equal(overview.facts[0].nics.gigabytes_s, 31);
    discover("dual", 2, 2);
    assert_int_equal(overview.facts[0].nics.gigabytes_s, 31 / 2);
}

static void a_dump_of_nccls_gives_nvlinks_and_ports(void **state) {
    load("tests/topology/dump.xml", 2, 2);
    assert_int_equal(plan_nvlink_gigabytes_s(plan, 0, 1), 300);
    assert_int_equal(overview.machine->nic_count, 1);
    expect_nics("00");
    assert_int_equal(overview.facts[0].nics.gigabytes_s, 25);
    assert_int_equal(overview.facts[0].nics.path, PATH_PCIE_SWITCH);
    assert_int_equal(overview.facts[1].nics.path, PATH_HOST_BRIDGE);
}

static void each_host_of_a_racks_dump_is_as_recorded(void **state) {
    overview_release(&overview);
    overview = (struct overview){0};
    assert_int_equal(overview_take(&overview, "tests/topology/rack.xml", 0), COMM_SUCCESS);
    plan = overview.plan;
    assert_true(plan->hosts.count == 2 && plan->nranks == 4 && overview.machine->nic_count == 2);
    assert_int_equal(plan_path(plan, 0, 1), PATH_NVSWITCH);
    assert_int_equal(plan_path(plan, 2, 3), PATH_ACROSS_SOCKETS);
    for (int rank = 0; rank < 4; rank++) {
        assert_int_equal(overview.facts[rank].nvlinks.switch_gigabytes_s, rank < 3 ? 900 : 0);
        assert_true(overview.facts[rank].has_c2c);
    }
    expect_nics("0101");
    load("tests/topology/rack.xml", 1, 2);
    assert_int_equal(plan->nranks, 2);
}

static void azure_pairs_each_gpu_with_a_nic(void **state) {
    load_real("azure-ndv5.nccl-xml", 2, 8);
    for (int gpu = 0; gpu < 8; gpu++) {
        const struct rank_facts *facts = &overview.facts[gpu];
        assert_true(facts->nics.count == 1 && facts->nics.path == PATH_PCIE_SWITCH);
        assert_int_equal(facts->nics.names[0][3], '1' + gpu);
        assert_int_equal(facts->place.numa_node, gpu / 4);
    }
}

static void aws_p6_keeps_verbs_off_the_managers_of_its_nvswitches(void **state) {
    load_real("aws-p6-b200.xml", 2, 8);
    expect_all_pairs(PATH_NVSWITCH);
    expect_unused("ibp", 2, "manages the NVSwitches");
    expect_no_verbs(8);
}

static void dgx2_is_one_switched_fabric(void **state) {
    load_real("dgx2.xml", 1, 16);
    expect_all_pairs(PATH_NVSWITCH);
    assert_int_equal(plan->nvlink_gigabytes_s, 150);
    assert_int_equal(plan->worst_path, PATH_NVSWITCH);
    assert_true(plan->direct);
}

static void power8_keeps_its_pairs_together(void **state) {
    load_real("power8-4gpu.xml", 1, 4);
    assert_int_equal(plan_nvlink_gigabytes_s(plan, 0, 1), 40);
    assert_int_equal(plan_nvlink_gigabytes_s(plan, 2, 3), 40);
    expect_steps(PATH_NVLINK, 2);
    expect_steps(PATH_ACROSS_SOCKETS, 2);
    load_real("power8-4gpu.xml", 2, 4);
    expect_steps(PATH_NVLINK, 4);
}

static void aws_p5_is_switched_and_keeps_verbs_off_efa(void **state) {
    load_real("aws-p5.xml", 2, 8);
    expect_all_pairs(PATH_NVSWITCH);
    for (int gpu = 0; gpu < 8; gpu++)
        assert_int_equal(overview.facts[gpu].place.numa_node, gpu / 4);
    expect_no_verbs(32);
}

static void aws_g5_is_flat_and_keeps_verbs_off_efa(void **state) {
    load_real("aws-g5.xml", 2, 8);
    expect_all_pairs(PATH_HOST_BRIDGE);
    expect_no_verbs(1);
}

static void lassen_keeps_gpus_on_their_sockets_nics(void **state) {
    load_real("lassen.xml", 1, 4);
    expect_steps(PATH_ACROSS_SOCKETS, 2);
    assert_int_equal(overview.facts[3].place.numa_node, 8);
    load_real("lassen.xml", 2, 4);
    expect_steps(PATH_ACROSS_SOCKETS, 2);
    for (int gpu = 0; gpu < 4; gpu++)
        for (int channel = 0; channel < plan->channels; channel++)
            assert_int_equal((plan_nic(plan, gpu, channel)[5] - '0') / 2, gpu / 2);
    expect_even_rails(4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(our_machines_obey_the_rules_in_clusters_of_any_size),
        cmocka_unit_test(real_machines_obey_the_rules_in_clusters_of_any_size),
        cmocka_unit_test(planted_faults_are_noticed),
        cmocka_unit_test(a_partition_into_many_rounds_is_priced_as_many),
        cmocka_unit_test(nvswitch_box_goes_direct_and_uses_every_nic),
        cmocka_unit_test(a_large_cluster_takes_trees_then_rings),
        cmocka_unit_test(cube_mesh_rings_fill_every_nvlink),
        cmocka_unit_test(rank_numbers_do_not_change_the_rings),
        cmocka_unit_test(four_linked_gpus_fill_every_nvlink),
        cmocka_unit_test(pcie_box_crosses_sockets_the_fewest_times),
        cmocka_unit_test(bridged_pairs_are_neighbours),
        cmocka_unit_test(a_gpu_crosses_sockets_only_without_a_nic_of_its_own),
        cmocka_unit_test(a_flat_tree_spreads_gpus_over_nics),
        cmocka_unit_test(the_model_tells_of_unrecorded_switches),
        cmocka_unit_test(the_table_knows_current_gpus),
        cmocka_unit_test(p2p_stops_at_a_switch_unless_the_level_says_otherwise),
        cmocka_unit_test(ports_that_manage_nvswitches_do_not_close_roce),
        cmocka_unit_test(a_nic_is_as_fast_as_its_port_or_its_share_of_the_link),
        cmocka_unit_test(a_dump_of_nccls_gives_nvlinks_and_ports),
        cmocka_unit_test(each_host_of_a_racks_dump_is_as_recorded),
        cmocka_unit_test(azure_pairs_each_gpu_with_a_nic),
        cmocka_unit_test(aws_p6_keeps_verbs_off_the_managers_of_its_nvswitches),
        cmocka_unit_test(dgx2_is_one_switched_fabric),
        cmocka_unit_test(power8_keeps_its_pairs_together),
        cmocka_unit_test(aws_p5_is_switched_and_keeps_verbs_off_efa),
        cmocka_unit_test(aws_g5_is_flat_and_keeps_verbs_off_efa),
        cmocka_unit_test(lassen_keeps_gpus_on_their_sockets_nics),
    };
    return RUN_TESTS(tests);
}
