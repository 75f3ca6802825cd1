/* Hosts that differ in size keep their rails: the bytes on each NIC, the predicted time, and the
 * results after a shrink or a mismatch.
 * Runs on both engines.
 * Runs in the background. */
#include "base/types.h"
#include "collectives/cursor.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "support/batch.h"
#include "support/job.h"
#include "support/outcome.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { NIC_GIGABYTES_S = 50, MOST_NICS = 32, WALKED_HOSTS = 4, ARRAY_BYTES = 64 * MIB };

struct layout {
    int hosts, gpus, nics_each;
    uint8_t lost[WALKED_HOSTS]; /* For each of the first hosts, a mask of the GPUs that it lacks. */
    /* The ranks share one GPU, and divide their host's NICs, as on the emulated NIC. */
    bool is_emulated;
    bool reproducible;
};

struct cluster {
    struct rank_facts *facts;
    struct plan *plan;
    struct choices choices;
};

static void describe_rank(struct rank_facts *facts, const struct layout *layout, int gpu,
                          int first_nic, int nics) {
    facts->peer_access = UINT64_MAX;
    facts->multiprocessors = 132;
    facts->nics = (struct nearest_nics){nics, PATH_PCIE_SWITCH, NIC_GIGABYTES_S, {""}};
    for (int i = 0; i < nics; i++)
        snprintf(facts->nics.names[i], NIC_NAME_BYTES, "%d", first_nic + i);
    if (layout->is_emulated) return;
    uint64_t uuid = facts->host * 8 + gpu;
    memcpy(facts->uuid, &uuid, sizeof uuid);
    facts->place.address = gpu + 1;
    facts->nvlinks.switch_gigabytes_s = 450;
}

static struct cluster create_cluster(struct layout layout) {
    struct cluster cluster = {
        .facts = calloc((size_t)layout.hosts * layout.gpus, sizeof *cluster.facts)};
    int nranks = 0, nics = layout.gpus * layout.nics_each;
    for (int host = 0; host < layout.hosts; host++) {
        int lost = host < WALKED_HOSTS ? layout.lost[host] : 0, index = 0;
        int sharers = layout.gpus - (layout.is_emulated ? __builtin_popcount(lost) : 0);
        for (int gpu = 0; gpu < layout.gpus; gpu++) {
            if (lost >> gpu & 1) continue;
            int share = layout.is_emulated ? index++ : gpu, first_nic = share * nics / sharers;
            cluster.facts[nranks].host = host;
            describe_rank(&cluster.facts[nranks++], &layout, gpu, first_nic,
                          (share + 1) * nics / sharers - first_nic);
        }
    }
    struct settings settings = {.transports = TRANSPORT_P2P | TRANSPORT_SHM | TRANSPORT_NETWORK,
                                .max_blocks = layout.is_emulated ? 12 : 0,
                                .reproducible = layout.reproducible};
    assert_int_equal(plan_create(&cluster.plan, cluster.facts, nranks, &settings), COMM_SUCCESS);
    choices_make(&cluster.choices, cluster.plan, &settings);
    return cluster;
}

static void destroy_cluster(struct cluster *cluster) {
    plan_destroy(cluster->plan);
    free(cluster->facts);
}

/* What a collective asks of the NICs of the first hosts. */
struct load {
    double bytes[WALKED_HOSTS][MOST_NICS], busiest_bytes;
    float predicted_us;
    bool crosses_rails;
    int rails;
};

static void add_step(struct load *load, const struct plan *plan, int rank,
                     const struct cursor *at) {
    struct step step = cursor_step(at);
    for (uint32_t ports = step.send; ports; ports &= ports - 1) {
        int peer = cursor_peer(at->work, at->route, __builtin_ctz(ports), true);
        if (plan->nodes.of[peer] == plan->nodes.of[rank]) continue;
        const char *nic = plan_nic(plan, rank, at->channel);
        load->crosses_rails |= strcmp(nic, plan_nic(plan, peer, at->channel)) != 0;
        double *bytes = &load->bytes[plan->nodes.of[rank]][strtol(nic, NULL, 10)];
        *bytes += step.sent_bytes;
        load->busiest_bytes = MAX(load->busiest_bytes, *bytes);
    }
}

static struct load walk(const struct cluster *cluster, enum kind kind, uint64_t bytes) {
    const struct plan *plan = cluster->plan;
    struct work work = {.kind = kind, .total_bytes = bytes, .root = kind < KIND_REDUCE ? 0 : 1};
    if (kind_has_chunks(kind)) work.total_bytes = roundup(bytes, plan->nranks);
    choices_partition(&cluster->choices, &work);
    struct load load = {.predicted_us = cost_time_us(plan, &work), .rails = plan->rail_count};
    struct route *routes = calloc(routes_count(plan), sizeof *routes);
    for (int rank = 0; rank < plan->nranks && plan->nodes.of[rank] < WALKED_HOSTS; rank++) {
        routes_find(routes, plan, rank);
        routes_point_to_root(routes, plan, &work);
        for (int i = 0; i < work.channels * work_directions(&work); i++) {
            int channel = i % work.channels;
            struct cursor at = cursor_start(&work, routes_of_work(routes, plan, &work, channel),
                                            channel, i / work.channels);
            for (; !cursor_done(&at); cursor_advance(&at)) add_step(&load, plan, rank, &at);
        }
    }
    free(routes);
    return load;
}

static struct load load_of(struct layout layout, enum kind kind, uint64_t bytes) {
    struct cluster cluster = create_cluster(layout);
    struct load load = walk(&cluster, kind, bytes);
    destroy_cluster(&cluster);
    return load;
}

static struct load load_before(struct layout layout, enum kind kind, uint64_t bytes) {
    memset(layout.lost, 0, sizeof layout.lost);
    return load_of(layout, kind, bytes);
}

/* The busiest NIC needs its share of what a ring passes through the smaller host. */
static void check_all_reduce(struct layout layout) {
    struct load before = load_before(layout, KIND_ALL_REDUCE, ARRAY_BYTES);
    struct load after = load_of(layout, KIND_ALL_REDUCE, ARRAY_BYTES);
    double due_bytes = 2.0 * (layout.hosts - 1) / layout.hosts * ARRAY_BYTES / (layout.gpus - 1);
    double due_us = due_bytes / (1000 * NIC_GIGABYTES_S);
    print_message("%d x %d%s: %.1f MiB on the busiest NIC (%.1f before, %.1f due), "
                  "%.0f us (%.0f before, %.0f due)\n",
                  layout.hosts, layout.gpus, layout.is_emulated ? ", emulated" : "",
                  after.busiest_bytes / MIB, before.busiest_bytes / MIB, due_bytes / MIB,
                  after.predicted_us, before.predicted_us, due_us);
    assert_false(after.crosses_rails);
    assert_int_equal(after.rails, layout.gpus - 1);
    assert_true(after.busiest_bytes <= 1.05 * due_bytes);
    assert_true(after.predicted_us <= MAX(1.15 * due_us, 1.5 * before.predicted_us));
    if (layout.is_emulated) assert_true(after.busiest_bytes <= 1.5 * before.busiest_bytes);
}

static void an_all_reduce_loses_only_the_rail_of_a_lost_gpu(void **state) {
    for (int emulated = 0; emulated < 2; emulated++) {
        check_all_reduce((struct layout){2, 4, 1, {0, 1 << 1}, .is_emulated = emulated});
        check_all_reduce((struct layout){4, 2, 1, {0, 0, 1 << 0}, .is_emulated = emulated});
    }
    check_all_reduce((struct layout){128, 8, 1, .lost = {0, 1 << 3}});
}

/* Seven rails carry 8/7 of what eight did. A small operation may take a hop more. */
static void one_host_of_seven_among_128_slows_no_collective_much(void **state) {
    struct cluster full = create_cluster((struct layout){128, 8, .nics_each = 1});
    struct cluster shrunk = create_cluster((struct layout){128, 8, 1, .lost = {0, 1 << 3}});
    assert_int_equal(shrunk.plan->nranks, 1023);
    for (enum kind kind = 0; (int)kind < COLLECTIVE_KINDS; kind++)
        for (uint64_t bytes = 16 << 10; bytes <= 1 << 30; bytes *= 16) {
            struct load before = walk(&full, kind, bytes), after = walk(&shrunk, kind, bytes);
            if (after.crosses_rails || after.predicted_us > 1.25 * before.predicted_us ||
                (bytes >= ARRAY_BYTES && after.busiest_bytes > 1.2 * before.busiest_bytes))
                fail_msg("%s of %lu bytes: %.0f us after %.0f, %.0f bytes after %.0f",
                         kind_name(kind), bytes, after.predicted_us, before.predicted_us,
                         after.busiest_bytes, before.busiest_bytes);
        }
    destroy_cluster(&full);
    destroy_cluster(&shrunk);
}

static void sums_in_rank_order_keep_their_rails(void **state) {
    struct layout layout = {16, 8, 1, {0, 1 << 3}, .reproducible = true};
    struct load after = load_of(layout, KIND_ALL_REDUCE, ARRAY_BYTES);
    assert_false(after.crosses_rails);
    assert_true(after.busiest_bytes <=
                1.2 * load_before(layout, KIND_ALL_REDUCE, ARRAY_BYTES).busiest_bytes);
}

static void ranks_with_four_nics_use_them_all(void **state) {
    struct layout layout = {4, 8, 4, .lost = {1 << 7}};
    for (enum kind kind = 0; (int)kind < COLLECTIVE_KINDS; kind++) {
        struct load after = load_of(layout, kind, ARRAY_BYTES);
        assert_false(after.crosses_rails);
        assert_true(after.busiest_bytes <=
                    1.25 * load_before(layout, kind, ARRAY_BYTES).busiest_bytes);
    }
}

static void hosts_that_lost_different_gpus_keep_to_their_common_rails(void **state) {
    struct load load = load_of((struct layout){8, 8, 1, .lost = {1, 2, 4}}, KIND_ALL_REDUCE, MIB);
    assert_int_equal(load.rails, 5);
    assert_false(load.crosses_rails);
    load = load_of((struct layout){8, 8, 1, .lost = {1, 2, 4, 8}}, KIND_ALL_REDUCE, MIB);
    assert_int_equal(load.rails, 7); /* Only four are common, so it crosses. */
}

/* ---- Real ranks ---- */

static void exercise_in_stages(struct batch *batch, comm_t comm, size_t count) {
    comm_t found;
    CHECK_OK(handle_table_find(comm, &found));
    const struct link_plan *link_plan = found->resources.link_plan;
    struct variant variant = choices_variant(&link_plan->choices, KIND_ALL_GATHER, count);
    CHECK(algorithm_is_uneven(&algorithms[variant.algorithm], link_plan->plan));
    for (enum call call = 0; (int)call < 2 * CALL_COLLECTIVES; call++)
        batch_draw(batch, comm, call / 2, COMM_INT32, COMM_SUM, count + call, count + call);
    batch_run_grouped(batch);
}

static void a_shrink_by_one_rank_keeps_the_stages(struct rank *rank) {
    static const int excluded = 1;
    struct batch *batch = batch_create(rank, 32 * MIB);
    comm_t comm = rank_connect(rank, rank->count, NULL), child = NULL;
    if (rank->index != excluded) {
        CHECK_OK(comm_shrink(comm, &excluded, 1, &child, NULL));
        exercise_in_stages(batch, child, 100);
        CHECK_OK(comm_suspend(child));
        CHECK_OK(comm_resume(child));
        exercise_in_stages(batch, child, 70000);
    }
    rank_leave(rank, child);
    comm_abort(comm);
    batch_destroy(batch);
}

/* Rank 2 is the third of its host, and the other host has two. */
static void a_rank_without_a_rail_that_disagrees_is_named(struct rank *rank) {
    static const enum call calls[] = {CALL_ALL_REDUCE, CALL_ALL_GATHER, CALL_REDUCE_SCATTER};
    struct batch *batch = batch_create(rank, MIB);
    for (int i = 0; i < COUNT_OF(calls); i++) {
        comm_t comm = rank_connect(rank, rank->count, NULL);
        rank_barrier();
        CHECK(outcome_of(batch, comm, calls[i], rank->index == 2 ? 999 : 1000, 0) ==
              COMM_ERROR_USAGE);
        CHECK_THAT(strstr(comm_get_last_error(comm), "rank 2 passed 999 "), "%s",
                   comm_get_last_error(comm));
        rank_barrier();
        CHECK_OK(comm_abort(comm));
    }
    batch_destroy(batch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_all_reduce_loses_only_the_rail_of_a_lost_gpu),
        cmocka_unit_test(one_host_of_seven_among_128_slows_no_collective_much),
        cmocka_unit_test(sums_in_rank_order_keep_their_rails),
        cmocka_unit_test(ranks_with_four_nics_use_them_all),
        cmocka_unit_test(hosts_that_lost_different_gpus_keep_to_their_common_rails),
        JOB_TEST(a_shrink_by_one_rank_keeps_the_stages, .nranks = 6, .hosts = 2,
                 .mode = JOB_PROCESSES, .environment = "COMM_ALGO=hierarchical", .limit_s = 300),
        JOB_TEST(a_rank_without_a_rail_that_disagrees_is_named, .nranks = 5, .hosts = 2,
                 .mode = JOB_PROCESSES, .environment = "COMM_ALGO=hierarchical", .limit_s = 300),
    };
    return RUN_TESTS(tests);
}
