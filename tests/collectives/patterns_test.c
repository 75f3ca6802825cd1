/* Every algorithm passes the symbolic checker on real plans, and planted bugs do not.
 * Runs in the background. */

#include "base/types.h"
#include "collectives/pattern_ring.h"
#include "support/checker.h"
#include "support/options.h"
#include "support/reference.h"
#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct cluster {
    struct rank_facts *facts;
    struct plan *plan;
    struct route *routes;
};

enum dealing { EVENLY, AT_RANDOM, HOST_BY_HOST };

/* However they are dealt, no ring, tree or rail is in rank order. */
static void deal_onto_hosts(struct rank_facts *facts, int nranks, int hosts, enum dealing dealing) {
    for (int rank = 0; rank < nranks; rank++) {
        uint64_t draw = random_at(rank * 4099 + nranks);
        int other = (int)(draw % (rank + 1));
        if (dealing == EVENLY) facts[rank].host = facts[other].host;
        facts[dealing == EVENLY ? other : rank].host =
            (dealing == EVENLY ? (uint64_t)rank : draw) % hosts;
        if (dealing == HOST_BY_HOST) facts[rank].host = rank / (nranks / hosts);
    }
}

/* Takes over `placed`, which has the ranks' hosts and NICs. */
static struct cluster plan_cluster(struct rank_facts *placed, int nranks, bool on_gpu) {
    struct cluster cluster = {.facts = placed};
    for (int rank = 0; rank < nranks; rank++) {
        struct rank_facts *facts = &cluster.facts[rank];
        facts->process = rank;
        facts->peer_access = UINT64_MAX;
        facts->cores = 1;
        facts->device = on_gpu ? 0 : COMM_DEVICE_HOST;
        facts->multiprocessors = 128;
        uint64_t uuid = random_at(rank);
        memcpy(facts->uuid, &uuid, sizeof uuid);
    }
    struct settings settings = {.transports = TRANSPORT_P2P | TRANSPORT_SHM | TRANSPORT_TCP,
                                .max_blocks = 2};
    if (nranks <= PLAN_MAX_DIRECT_RANKS) settings.algorithm = ALGORITHM_DIRECT;
    assert_int_equal(plan_create(&cluster.plan, cluster.facts, nranks, &settings), COMM_SUCCESS);
    cluster.plan->most_nics = 1 + nranks % 2;
    size_t count = routes_count(cluster.plan);
    cluster.routes = calloc(nranks * count, sizeof *cluster.routes);
    for (int rank = 0; rank < nranks; rank++)
        routes_find(cluster.routes + rank * count, cluster.plan, rank);
    return cluster;
}

static struct cluster create_cluster(int nranks, int hosts, enum dealing dealing, bool on_gpu) {
    struct rank_facts *facts = calloc(nranks, sizeof *facts);
    deal_onto_hosts(facts, nranks, hosts, dealing);
    return plan_cluster(facts, nranks, on_gpu);
}

/* Small slots give small arrays many pieces. */
static void shrink_slots(struct plan *plan) {
    plan->local.slot_bytes = plan->ring_slot_bytes = 1024;
    plan->network.slot_bytes = 4096;
    if (plan->local.line_bytes) plan->local.line_bytes = 512;
}

static void destroy_cluster(struct cluster *cluster) {
    plan_destroy(cluster->plan);
    free(cluster->facts);
    free(cluster->routes);
}

/* The rows with a wire type take the same steps as others. */
static bool can_run(const struct plan *plan, enum kind kind, struct variant variant) {
    const struct algorithm *row = &algorithms[variant.algorithm];
    return !row->has_wire_type && row->kinds >> kind & 1 && row->can_run(plan) &&
           partition_piece_limit(plan, variant);
}

static struct checked_operation operation_on(const struct cluster *cluster, enum kind kind,
                                             struct variant variant, uint64_t total_bytes) {
    int nranks = cluster->plan->nranks;
    if (kind_has_chunks(kind)) total_bytes = (total_bytes + nranks - 1) / nranks * nranks;
    return (struct checked_operation){
        .plan = cluster->plan,
        .routes = cluster->routes,
        .kind = kind,
        .root = kind >= KIND_REDUCE ? (int)(random_at(total_bytes + nranks) % nranks) : 0,
        .total_bytes = total_bytes,
        .variant = variant};
}

static int runs_of[MAX_ALGORITHMS][2];

static void expect_sound(const struct checked_operation *operation) {
    const char *flaw = checker_run(operation);
    runs_of[operation->variant.algorithm][operation->variant.latency]++;
    if (flaw)
        fail_msg("%s of %lu bytes, root %d, %s, latency %d, %d ranks on %d hosts: %s",
                 kind_name(operation->kind), operation->total_bytes, operation->root,
                 algorithms[operation->variant.algorithm].name, operation->variant.latency,
                 operation->plan->nranks, operation->plan->nodes.count, flaw);
}

static bool has_chunks(enum kind kind, const struct algorithm *row) {
    return kind_has_chunks(kind) || row->chunked_kinds >> kind & 1;
}

static bool has_pattern(const struct algorithm *row, const char *name) {
    return strcmp(row->pattern.name, name) == 0;
}

static bool is_hierarchical(const struct algorithm *row) { return row->stages == STAGES_BY_RAIL; }

/* Enough to send every link round more than once, with a ragged end. */
static uint64_t wrapping_bytes(const struct plan *plan, enum kind kind, struct variant variant) {
    const struct algorithm *row = &algorithms[variant.algorithm];
    uint64_t rounds = has_pattern(row, "ring") && kind < KIND_REDUCE
                          ? 1 + (is_hierarchical(row) && plan->nranks <= 8)
                          : 3;
    if (has_pattern(row, "chain"))
        rounds = kind == KIND_REDUCE_SCATTER ? 1 : 12 * algorithm_rails(row, plan);
    uint64_t bytes = rounds * partition_piece_limit(plan, variant) * plan->channels + 37;
    return bytes * (has_chunks(kind, row)  ? plan->nranks
                    : is_hierarchical(row) ? plan->rail_count
                                           : 1) +
           5;
}

static void check_cluster(const struct cluster *cluster) {
    const struct plan *plan = cluster->plan;
    for (enum kind kind = 0; (int)kind < COLLECTIVE_KINDS; kind++) {
        for (int i = 0; i < 2 * algorithm_count; i++) {
            struct variant variant = {i / 2, i % 2};
            if (!can_run(plan, kind, variant)) continue;
            const uint64_t sizes[] = {1, 1 + random_at(plan->nranks + kind) % (300 * plan->nranks),
                                      wrapping_bytes(plan, kind, variant)};
            for (int size = 0; size < COUNT_OF(sizes); size++) {
                struct checked_operation operation =
                    operation_on(cluster, kind, variant, sizes[size]);
                expect_sound(&operation);
            }
        }
    }
}

static void check_hosts(int nranks, int hosts, enum dealing dealing, bool on_gpu) {
    struct cluster cluster = create_cluster(nranks, hosts, dealing, on_gpu);
    if (dealing == EVENLY && hosts > 1) assert_int_equal(cluster.plan->rail_count, nranks / hosts);
    if (dealing == HOST_BY_HOST) assert_int_equal(cluster.plan->chain_width, nranks / hosts);
    if (nranks <= 4) check_cluster(&cluster);
    shrink_slots(cluster.plan);
    check_cluster(&cluster);
    destroy_cluster(&cluster);
}

static void every_rank_count_to_64_is_sound(void **state) {
    for (int nranks = 1; nranks <= 64 && (size_t)nranks <= option_scaled(64); nranks++) {
        for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
            int hosts = (nranks + on_gpu) % 2 ? 1 : nranks % 3 ? 1 + nranks / 4 : nranks;
            check_hosts(nranks, hosts, hosts == nranks ? EVENLY : AT_RANDOM, on_gpu);
        }
    }
}

/* A rack of 72, one that has lost a GPU, and two of 20, each of which is two nodes. */
static void nvlink_domains_are_sound(void **state) {
    static const int sizes[][2] = {{72, 72}, {23, 24}, {40, 20}};
    for (int i = option_scaled(64) < 64; i < COUNT_OF(sizes); i++) {
        struct rank_facts *facts = calloc(sizes[i][0], sizeof *facts);
        for (int rank = 0; rank < sizes[i][0]; rank++)
            facts[rank] = (struct rank_facts){
                .host = rank / 4, .fabric = {.clique = rank / sizes[i][1], .state = FABRIC_READY}};
        struct cluster cluster = plan_cluster(facts, sizes[i][0], true);
        assert_true(cluster.plan->nodes.count > cluster.plan->domains.count);
        shrink_slots(cluster.plan);
        check_cluster(&cluster);
        destroy_cluster(&cluster);
    }
}

static void stages_are_sound_on_hosts_of_every_size(void **state) {
    static const int host_counts[] = {2, 3, 4, 5, 7, 8, 13};
    for (int size = 1; size <= PLAN_MAX_RAILS; size++)
        for (int i = 0; i < COUNT_OF(host_counts); i++)
            if ((size_t)size * host_counts[i] <= option_scaled(64) || i == 0)
                check_hosts(size * host_counts[i], host_counts[i],
                            (size + i) % 3 ? EVENLY : HOST_BY_HOST, size % 2 == 0 || i % 2);
    for (int row = 0; row < algorithm_count; row++)
        assert_true(!is_hierarchical(&algorithms[row]) || algorithms[row].has_wire_type ||
                    algorithms[row].uses_multicast || (runs_of[row][false] && runs_of[row][true]));
}

/* A word of the layout is a host, and each of its letters is a rank and its NIC. A capital has the
 * next NIC too, so that other ranks are on the rails in other channels. */
static struct cluster lay_out(const char *layout, bool on_gpu) {
    struct rank_facts *facts = calloc(strlen(layout), sizeof *facts);
    int nranks = 0;
    for (uint64_t host = 0; *layout; host += *layout++ == ' ') {
        if (*layout == ' ') continue;
        char nic = (char)tolower(*layout);
        facts[nranks].host = host;
        facts[nranks++].nics =
            (struct nearest_nics){nic == *layout ? 1 : 2, .names = {{nic}, {(char)(nic + 1)}}};
    }
    return plan_cluster(facts, nranks, on_gpu);
}

static void stages_are_sound_on_hosts_that_differ_in_size(void **state) {
    static const char *const layouts[] = {"ab a",
                                          "b ab ab ab",
                                          "ab ab A ab",
                                          "abd abcd",
                                          "dcba abC",
                                          "abcd acd abc",
                                          "a abcdefg b",
                                          "abcdefgh abdefgh abcdefgh",
                                          "abc abcdefghijklmnop"};
    for (int i = 0; i < COUNT_OF(layouts); i++) {
        struct cluster cluster = lay_out(layouts[i], i % 4 != 3);
        assert_true(cluster.plan->host_rows && cluster.plan->has_uneven_chain);
        if (i == 0) check_cluster(&cluster);
        shrink_slots(cluster.plan);
        check_cluster(&cluster);
        destroy_cluster(&cluster);
    }
}

static struct plan *plan_pairs_of_gpus(struct rank_facts facts[4], int nic_gigabytes_s,
                                       enum path nic_path, int max_blocks) {
    for (int rank = 0; rank < 4; rank++)
        facts[rank] =
            (struct rank_facts){.host = rank / 2,
                                .process = rank,
                                .peer_access = UINT64_MAX,
                                .multiprocessors = 128,
                                .nics = {1, nic_path, nic_gigabytes_s, {{(char)('a' + rank % 2)}}}};
    struct plan *plan;
    assert_int_equal(plan_create(&plan, facts, 4,
                                 &(struct settings){.transports = ~0, .max_blocks = max_blocks}),
                     COMM_SUCCESS);
    return plan;
}

static void too_few_blocks_for_the_nics_get_longer_slots(void **state) {
    for (int blocks = 4; blocks <= 8; blocks += 4) {
        struct rank_facts facts[4];
        struct plan *plan = plan_pairs_of_gpus(facts, 50, PATH_PCIE_SWITCH, blocks);
        assert_int_equal(plan->local.slot_bytes, (blocks == 4 ? 512 : 256) << 10);
        plan_destroy(plan);
    }
}

static void a_large_ring_takes_only_the_blocks_that_fill_its_nics(void **state) {
    static const struct {
        int nic_gigabytes_s;
        enum path nic_path;
        int blocks;
    } cases[] = {
        {50, PATH_PCIE_SWITCH, 8}, {12, PATH_PCIE_SWITCH, 4}, {50, PATH_ACROSS_SOCKETS, 12}};
    struct variant ring = {0};
    while (strcmp(algorithms[ring.algorithm].name, "hierarchical ring") != 0) ring.algorithm++;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        struct rank_facts facts[4];
        struct plan *plan =
            plan_pairs_of_gpus(facts, cases[i].nic_gigabytes_s, cases[i].nic_path, 0);
        struct work large = {.kind = KIND_ALL_REDUCE, .total_bytes = 256 << 20},
                    small = {.kind = KIND_ALL_REDUCE, .total_bytes = 4 << 20};
        partition_work(&large, plan, ring, INT_MAX);
        partition_work(&small, plan, ring, INT_MAX);
        assert_int_equal(partition_blocks(&large, plan), cases[i].blocks);
        assert_true(large.pairs_pieces && large.channels == 2 * cases[i].blocks);
        assert_int_equal(partition_blocks(&small, plan), plan->waiting_blocks);
        plan_destroy(plan);
    }
}

static void check_every_root(struct cluster cluster) {
    int nranks = cluster.plan->nranks;
    shrink_slots(cluster.plan);
    for (int i = 0; i < 2 * algorithm_count * nranks; i++) {
        enum kind kind = i % 2 ? KIND_REDUCE : KIND_BROADCAST;
        struct variant variant = {i / 2 % algorithm_count, false};
        if (!can_run(cluster.plan, kind, variant)) continue;
        struct checked_operation operation = operation_on(&cluster, kind, variant, 30001);
        operation.root = i / 2 / algorithm_count;
        expect_sound(&operation);
    }
    destroy_cluster(&cluster);
}

static void every_root_is_sound(void **state) {
    check_every_root(create_cluster(23, 6, AT_RANDOM, true));
    check_every_root(create_cluster(24, 6, EVENLY, true));
    check_every_root(create_cluster(24, 6, HOST_BY_HOST, true));
    check_every_root(lay_out("abcd aC abc", true));
}

static void check_large_cluster(int nranks, enum dealing dealing) {
    struct cluster cluster = create_cluster(nranks, nranks / 8, dealing, true);
    for (int i = 0; i < COLLECTIVE_KINDS * algorithm_count; i++) {
        enum kind kind = i % COLLECTIVE_KINDS;
        struct variant variant = {i / COLLECTIVE_KINDS, false};
        const struct algorithm *row = &algorithms[variant.algorithm];
        if (!can_run(cluster.plan, kind, variant) || is_hierarchical(row) != (dealing == EVENLY))
            continue;
        /* Where every rank has a chunk, one piece of a flat pattern takes n * n moves: 15 s for the
         * largest count, which TEST_EFFORT=200 adds. */
        bool is_chunked = has_chunks(kind, row);
        if (is_chunked && (size_t)nranks > option_scaled(is_hierarchical(row) ? 4096 : 2048))
            continue;
        struct plan plan = *cluster.plan;
        if (!is_chunked) shrink_slots(&plan);
        struct checked_operation operation = operation_on(
            &cluster, kind, variant,
            is_chunked ? 16 * (uint64_t)nranks - 3 : wrapping_bytes(&plan, kind, variant));
        operation.plan = &plan;
        operation.forwards_only = is_chunked;
        expect_sound(&operation);
    }
    destroy_cluster(&cluster);
}

static void thousands_of_ranks_are_sound(void **state) {
    static const int rank_counts[] = {100, 257, 1023, 4096};
    for (int i = 0; i < 4 && (size_t)rank_counts[i] <= option_scaled(4096); i++) {
        check_large_cluster(rank_counts[i], AT_RANDOM);
        check_large_cluster(rank_counts[i] / 8 * 8, EVENLY);
    }
}

/* ---- Planted bugs, each in a ring all-reduce on five ranks ---- */

static void drop_an_input(const struct cursor *at, struct move *move) {
    if (at->route->index == 2 && at->index == 1) move->from = RING_LINK;
}

static void take_the_wrong_piece(const struct cursor *at, struct move *move) {
    if (at->route->index == 2 && at->index == 1) move->input_offset += 16;
}

static void store_in_the_wrong_place(const struct cursor *at, struct move *move) {
    if (at->index == 6) move->output_offset = 0;
}

static void forget_to_store(const struct cursor *at, struct move *move) {
    if (at->index == 6) move->to = RING_LINK;
}

static void divide_again(const struct cursor *at, struct move *move) {
    move->finishes |= at->index == 6;
}

static void reread_the_input(const struct cursor *at, struct move *move) {
    struct cursor before = *at;
    before.index = 4;
    if (at->index == 5) *move = ring_move(&before, 0);
    if (at->index == 5) move->from = RING_OWN;
}

static void write_past_the_slot(const struct cursor *at, struct move *move) {
    move->to_offset = at->work->piece_bytes;
}

static void keep_slots(const struct cursor *at, struct step *step) {
    if (at->index > 0) step->release = step->await = step->moves = 0;
}

static void read_before_it_arrives(const struct cursor *at, struct step *step) { step->await = 0; }

struct bug {
    void (*spoil_move)(const struct cursor *, struct move *);
    void (*spoil_step)(const struct cursor *, struct step *);
    const char *flaw;
};

static void expect_found(struct cluster cluster, const char *pattern, const struct bug *bugs,
                         int count) {
    struct variant variant = {0};
    while (!has_pattern(&algorithms[variant.algorithm], pattern) ||
           is_hierarchical(&algorithms[variant.algorithm]) != (cluster.plan->rail_count > 0))
        variant.algorithm++;
    shrink_slots(cluster.plan);
    for (const struct bug *bug = bugs; bug < bugs + count; bug++) {
        struct checked_operation operation =
            operation_on(&cluster, KIND_ALL_REDUCE, variant, 20480);
        expect_sound(&operation);
        operation.spoil_move = bug->spoil_move;
        operation.spoil_step = bug->spoil_step;
        const char *flaw = checker_run(&operation);
        if (!flaw || !strstr(flaw, bug->flaw))
            fail_msg("expected \"%s\", got \"%s\"", bug->flaw, flaw ? flaw : "no flaw");
    }
    destroy_cluster(&cluster);
}

static void planted_bugs_are_found(void **state) {
    static const struct bug bugs[] = {
        {drop_an_input, NULL, "not counted exactly once"},
        {take_the_wrong_piece, NULL, "folds different parts"},
        {store_in_the_wrong_place, NULL, "wrong place"},
        {forget_to_store, NULL, "each part of its output once"},
        {divide_again, NULL, "divided 2 times"},
        {reread_the_input, NULL, "has overwritten"},
        {write_past_the_slot, NULL, "overruns a slot"},
        {NULL, keep_slots, "deadlock"},
        {NULL, read_before_it_arrives, "does not hold"},
    };
    expect_found(create_cluster(5, 1, EVENLY, false), "ring", bugs, COUNT_OF(bugs));
}

/* ---- The same in a hierarchical one-shot all-reduce on three hosts of three ---- */

static void leave_out_a_rank_of_the_host(const struct cursor *at, struct move *move) {
    if (at->stage == STAGE_RAIL && at->index == 0) move->from &= ~port_bit(1);
}

static void scatter_the_own_part(const struct cursor *at, struct move *move) {
    if (at->stage == STAGE_SCATTER)
        move->input_offset =
            stages_part(at, cursor_batch(at).first, at->route->rail, 0, 0, false).input_offset;
}

static void forget_to_stash(const struct cursor *at, struct move *move) {
    move->to &= ~port_bit(HOST_PORTS + at->route->index);
}

static void skip_the_gather(const struct cursor *at, struct step *step) {
    if (at->stage == STAGE_GATHER) step->moves = 0;
}

static void planted_bugs_are_found_in_stages(void **state) {
    static const struct bug bugs[] = {
        {leave_out_a_rank_of_the_host, NULL, "not counted exactly once"},
        {scatter_the_own_part, NULL, "folds different parts"},
        {forget_to_stash, NULL, "not stashed"},
        {NULL, skip_the_gather, "each part of its output once"},
    };
    expect_found(create_cluster(9, 3, EVENLY, true), "one-shot", bugs, COUNT_OF(bugs));
}

/* ---- And on hosts of three, two and three ---- */

static void keep_the_input_of_a_rank_without_a_rail(const struct cursor *at, struct step *step) {
    if (at->stage == STAGE_SCATTER && at->route->rail < 0)
        step->fill = step->send = step->moves = 0;
}

static void leave_out_a_rank_without_a_rail(const struct cursor *at, struct move *move) {
    if (at->stage == STAGE_RAIL && at->index == 0)
        move->from &= uneven_ports_on_rails(at->route, false);
}

static void planted_bugs_are_found_on_hosts_that_differ_in_size(void **state) {
    static const struct bug bugs[] = {
        {NULL, keep_the_input_of_a_rank_without_a_rail, "deadlock"},
        {leave_out_a_rank_without_a_rail, NULL, "not counted exactly once"},
        {NULL, skip_the_gather, "each part of its output once"},
    };
    expect_found(lay_out("abc ac abc", true), "one-shot", bugs, COUNT_OF(bugs));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(planted_bugs_are_found),
        cmocka_unit_test(planted_bugs_are_found_in_stages),
        cmocka_unit_test(planted_bugs_are_found_on_hosts_that_differ_in_size),
        cmocka_unit_test(every_rank_count_to_64_is_sound),
        cmocka_unit_test(stages_are_sound_on_hosts_of_every_size),
        cmocka_unit_test(stages_are_sound_on_hosts_that_differ_in_size),
        cmocka_unit_test(too_few_blocks_for_the_nics_get_longer_slots),
        cmocka_unit_test(a_large_ring_takes_only_the_blocks_that_fill_its_nics),
        cmocka_unit_test(nvlink_domains_are_sound),
        cmocka_unit_test(every_root_is_sound),
        cmocka_unit_test(thousands_of_ranks_are_sound),
    };
    return RUN_TESTS(tests);
}
