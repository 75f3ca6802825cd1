/* The latency-bandwidth model: a time for every way to run a collective, and the quickest. */
#include "topology/planner.h"
#include <math.h>

enum { LATENCY, BANDWIDTH };

static const struct link_class {
    float start_us;       /* of any operation */
    float hop_us[2];      /* from a send to its receive, by protocol */
    float peer_us;        /* for each further peer that a rank serves in one hop */
    float gigabytes_s[2]; /* of payload that one rank sends, by protocol */
} classes[] = {
    [PATH_SAME_GPU] = {4, {0.8F, 2.5F}, 0.1F, {30, 120}},
    [PATH_NVSWITCH] = {4, {1, 3}, 0.1F, {80, 240}},
    [PATH_NVLINK] = {4, {1, 3}, 0.1F, {40, 120}},
    [PATH_PCIE_SWITCH] = {4, {1.5F, 4}, 0.3F, {8, 22}},
    [PATH_HOST_BRIDGE] = {4, {2, 5}, 0.4F, {5, 16}},
    [PATH_ACROSS_SOCKETS] = {4, {2.5F, 6}, 0.5F, {3, 10}},
    [PATH_HOST_MEMORY] = {0.1F, {0, 0.5F}, 0.1F, {0, 5}},
    [PATH_NETWORK] = {4, {0, 15}, 3, {0, 3}},
};

/* What a pattern asks of its busiest rank. */
struct demand {
    float local_hops, far_hops; /* one after another: along a ring in a host, and to anyone */
    float further_peers;
    float volume; /* bytes sent, or received if that is more, for each byte of the array */
};

static bool has_blocks(enum kind kind) {
    return kind == KIND_ALL_GATHER || kind == KIND_REDUCE_SCATTER;
}

static struct demand ring_demand(const struct plan *plan, enum kind kind) {
    float n = plan->nranks, passes = kind == KIND_ALL_REDUCE ? 2 : 1;
    float far = plan->host_count > 1 ? fminf(plan->host_count, n - 1) : 0;
    float volume = kind == KIND_REDUCE || kind == KIND_BROADCAST ? 1 : passes * (n - 1) / n;
    return (struct demand){passes * (n - 1 - far), passes * far, 0, volume};
}

/* Trees reach less of a link's bandwidth than rings, whose traffic is even and one-way. */
static struct demand tree_demand(const struct plan *plan, enum kind kind) {
    const float unevenness = 1.3F;
    float n = plan->nranks, passes = kind == KIND_ALL_REDUCE ? 2 : 1;
    if (has_blocks(kind)) return (struct demand){0, ceilf(log2f(n)), 0, unevenness * (n - 1) / n};
    bool one_host = plan->host_count == 1;
    float chain = one_host ? 0 : plan->largest_host - 1;
    float depth = floorf(log2f(one_host ? n : plan->host_count));
    return (struct demand){passes * chain, passes * depth, passes * depth, passes * unevenness};
}

static struct demand direct_demand(const struct plan *plan, enum kind kind, float shots) {
    float n = plan->nranks;
    float volume = has_blocks(kind) ? (n - 1) / n : shots == 1 ? n - 1 : 2 * (n - 1) / n;
    return (struct demand){0, shots, shots * fmaxf(n - 2, 0), volume};
}

static struct cost predict(const struct plan *plan, enum kind kind, enum pattern pattern,
                           int protocol) {
    struct demand demand = pattern == PATTERN_RING ? ring_demand(plan, kind)
                           : pattern == PATTERN_TREE
                               ? tree_demand(plan, kind)
                               : direct_demand(plan, kind, pattern == PATTERN_ONE_SHOT ? 1 : 2);
    const struct link_class *local = &classes[plan->local_route];
    const struct link_class *far = &classes[plan->worst_route];
    const struct link_class *slowest = demand.far_hops > 0 ? far : local;
    return (struct cost){local->start_us + demand.local_hops * local->hop_us[protocol] +
                             demand.far_hops * far->hop_us[protocol] +
                             demand.further_peers * far->peer_us,
                         demand.volume / (1000 * slowest->gigabytes_s[protocol])};
}

static bool allows_pattern(const struct plan *plan, const struct settings *settings, enum kind kind,
                           enum pattern pattern) {
    enum algorithm wanted = settings->reproducible ? ALGORITHM_DIRECT : settings->algorithm;
    enum algorithm own = pattern == PATTERN_RING   ? ALGORITHM_RING
                         : pattern == PATTERN_TREE ? ALGORITHM_TREE
                                                   : ALGORITHM_DIRECT;
    if (own == ALGORITHM_DIRECT && !plan->direct) return false;
    if (pattern == PATTERN_TWO_SHOT && has_blocks(kind)) return false;
    return wanted == ALGORITHM_AUTO || wanted == own;
}

static bool allows_protocol(const struct plan *plan, const struct settings *settings,
                            int protocol) {
    if (plan->line_bytes == 0) return protocol == BANDWIDTH;
    return settings->protocol != (protocol == LATENCY ? PROTOCOL_BANDWIDTH : PROTOCOL_LATENCY);
}

void model_predict(struct plan *plan, const struct settings *settings) {
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        for (int pattern = 0; pattern < PATTERN_COUNT; pattern++)
            for (int protocol = LATENCY; protocol <= BANDWIDTH; protocol++)
                plan->costs[kind][pattern][protocol] =
                    allows_pattern(plan, settings, kind, pattern) &&
                            allows_protocol(plan, settings, protocol)
                        ? predict(plan, kind, pattern, protocol)
                        : (struct cost){INFINITY, 0};
}

struct choice plan_choose(const struct plan *plan, enum kind kind, uint64_t bytes) {
    struct choice best = {PATTERN_RING, PROTOCOL_BANDWIDTH};
    float best_us = INFINITY, size = bytes;
    for (int pattern = 0; pattern < PATTERN_COUNT; pattern++)
        for (int protocol = LATENCY; protocol <= BANDWIDTH; protocol++) {
            struct cost cost = plan->costs[kind][pattern][protocol];
            float time_us = cost.latency_us + cost.us_per_byte * size;
            if (time_us >= best_us) continue;
            best_us = time_us;
            best = (struct choice){pattern, PROTOCOL_LATENCY + protocol};
        }
    return best;
}
