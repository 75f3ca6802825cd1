#include "collectives/algorithms.h"
#include <limits.h>
#include <string.h>

/* Beyond this, links between all hosts cost more than the hops that they save. */
enum { MOST_DIRECT_HOSTS = 8 };

static bool never(const struct plan *plan) {
    (void)plan;
    return false;
}

static bool has_peers(const struct plan *plan) { return plan->nranks > 1; }
static bool has_all_pairs(const struct plan *plan) { return plan->direct; }
static bool has_direct_peers(const struct plan *plan) { return plan->direct && has_peers(plan); }
static bool has_rails(const struct plan *plan) { return plan->rail_count > 0; }
static bool has_several_rails(const struct plan *plan) { return plan->rail_count > 1; }

static bool has_few_hosts(const struct plan *plan) {
    return has_rails(plan) && plan->host_count <= MOST_DIRECT_HOSTS;
}

static bool adds_direct_hops(const struct plan *plan) {
    return has_several_rails(plan) || !plan->direct;
}

/* A tree over the world would leave all but two NICs of a host idle. */
static bool lacks_several_rails(const struct plan *plan) { return !has_several_rails(plan); }

/* Many fabrics do not route between rails, and an exchange over the world joins any two ranks. */
static bool has_one_way_out(const struct plan *plan) {
    return lacks_several_rails(plan) && (!plan->rdma_gigabytes_s || plan->ring_count == 1);
}

/* Whether the rings go from `position` to another host, if at all, each along a rail of its own. */
static bool leave_along_rails(const struct plan *plan, int position) {
    const char *taken[PLAN_MAX_RAILS];
    for (int ring = 0; ring < plan->ring_count; ring++) {
        int from = plan_ring(plan, ring)[position],
            to = plan_ring(plan, ring)[(position + 1) % plan->nranks];
        if (plan->host_of[from] == plan->host_of[to]) return true;
        taken[ring] = plan->facts[from].nics.names[0];
        if (strcmp(taken[ring], plan->facts[to].nics.names[0]) != 0) return false;
        for (int other = 0; other < ring; other++)
            if (strcmp(taken[ring], taken[other]) == 0) return false;
    }
    return true;
}

static bool rings_keep_to_rails(const struct plan *plan) {
    for (int i = 0; i < plan->nranks && has_several_rails(plan) && plan->rdma_gigabytes_s; i++)
        if (!leave_along_rails(plan, i)) return false;
    return true;
}

enum {
    ALL_KINDS = (1 << COLLECTIVE_KINDS) - 1,
    CHUNKED = 1 << KIND_ALL_GATHER | 1 << KIND_REDUCE_SCATTER,
    WHOLE = ALL_KINDS & ~CHUNKED,
    REDUCING = 1 << KIND_ALL_REDUCE | 1 << KIND_REDUCE_SCATTER | 1 << KIND_REDUCE,
    ANY = INT_MAX,
};

// clang-format off
const struct algorithm algorithms[ALGORITHM_COUNT] = {
    {"ring", ALGORITHM_RING, ALL_KINDS, PATTERN_RING, false,
     "ring", ANY, ANY, cost_of_ring, has_peers, rings_keep_to_rails},
    {"tree", ALGORITHM_TREE, WHOLE, PATTERN_TREE, false,
     "tree", 16, 8, cost_of_tree, has_peers, lacks_several_rails},
    {"tree", ALGORITHM_TREE, CHUNKED, PATTERN_EXCHANGE, false,
     "exchange", 8, 2, cost_of_exchange, has_peers, has_one_way_out},
    {"one-shot", ALGORITHM_DIRECT, ALL_KINDS, PATTERN_ONE_SHOT, false,
     "direct", 8, 8, cost_of_one_shot, has_all_pairs, lacks_several_rails},
    {"two-shot", ALGORITHM_DIRECT, WHOLE, PATTERN_TWO_SHOT, false,
     "direct", 8, 8, cost_of_two_shot, has_direct_peers, lacks_several_rails},

    {"hierarchical ring", ALGORITHM_HIERARCHICAL, ALL_KINDS, PATTERN_RING, true,
     "stages", ANY, ANY, cost_of_ring, has_rails, has_several_rails},
    {"hierarchical tree", ALGORITHM_HIERARCHICAL, WHOLE, PATTERN_TREE, true,
     "stages", 16, 8, cost_of_tree, has_rails, has_several_rails},
    {"hierarchical tree", ALGORITHM_HIERARCHICAL, CHUNKED, PATTERN_EXCHANGE, true,
     "stages", 8, 2, cost_of_exchange, has_rails, has_several_rails},
    {"hierarchical one-shot", ALGORITHM_HIERARCHICAL, ALL_KINDS, PATTERN_ONE_SHOT, true,
     "stages", 8, 4, cost_of_one_shot, has_few_hosts, adds_direct_hops},
    {"hierarchical two-shot", ALGORITHM_HIERARCHICAL, WHOLE, PATTERN_TWO_SHOT, true,
     "stages", 8, 4, cost_of_two_shot, has_few_hosts, adds_direct_hops},

    {"chain", ALGORITHM_CHAIN, REDUCING, PATTERN_CHAIN, false,
     "chain", ANY, ANY, cost_of_chain, has_peers, never},
};
// clang-format on
