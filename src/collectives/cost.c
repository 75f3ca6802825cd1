#include "collectives/cost.h"
#include "collectives/patterns.h"
#include "topology/speeds.h"
#include <math.h>
#include <sys/param.h>

/* Measured with ranks that share an H200. */
static const float DIRECT_SAVES_US = 1.75F;       /* by its own kernels, in the latency protocol */
static const float SHARED_GPU_CROWDING = 1.35F;   /* slots beyond a ring's outgrow the cache */
static const float SHARED_GPU_CHAIN_HOPS = 0.37F; /* consecutive operations hide the rest */

/* Measured with one GPU on PCIe 5. A ring's fused hops keep both directions busy. */
static const float HOST_MEMORY_UNEVENNESS = 1.07F;

/* Trees reach less of a link's bandwidth than rings, whose traffic is even and one-way. */
static const float TREE_UNEVENNESS = 1.3F;

/* Where a NIC talks to several at once, its messages are shorter and theirs meet at its port. */
static const float CROWDING_A_HOST = 0.1F;

/* In a one-shot all-reduce every rank folds the whole array. Beyond this size that costs a
 * processor more than a second hop does, even between two ranks, where the traffic is the same. */
static const uint64_t HOST_ONE_SHOT_BYTES = 128 << 10;

/* ---- The patterns ---- */

struct demand cost_of_ring(const struct cost_group *group, enum kind kind) {
    float n = group->size, passes = kind == KIND_ALL_REDUCE ? 2 : 1,
          far = fminf(group->hosts, n - 1);
    bool chain = kind == KIND_REDUCE || kind == KIND_BROADCAST;
    float volume = chain ? 1 : passes * (n - 1) / n;
    if (chain && group->any_path == PATH_SAME_GPU) passes = SHARED_GPU_CHAIN_HOPS;
    return (struct demand){
        passes * (n - 1 - far), passes * far, 0, volume, group->ring_path, 1, chain};
}

struct demand cost_of_tree(const struct cost_group *group, enum kind kind) {
    float passes = kind == KIND_ALL_REDUCE ? 2 : 1;
    bool one_host = group->hosts == 1;
    float chain = one_host ? 0 : passes * (group->largest_host - 1);
    float depth = passes * floorf(log2f(one_host ? group->size : group->hosts));
    return (struct demand){
        chain, depth, depth, passes * TREE_UNEVENNESS, group->ring_path, group->tree_spread, true};
}

struct demand cost_of_exchange(const struct cost_group *group, enum kind kind) {
    (void)kind;
    float n = group->size,
          volume = TREE_UNEVENNESS * (group->largest_host > 1 ? group->crowding : 1) * (n - 1) / n;
    return (struct demand){0, ceilf(log2f(n)), 0, volume, group->any_path, 1, false};
}

static struct demand direct_demand(const struct cost_group *group, float shots, float volume) {
    return (struct demand){
        0, shots, shots * fmaxf(group->size - 2, 0), volume * group->crowding, group->any_path,
        1, false};
}

struct demand cost_of_one_shot(const struct cost_group *group, enum kind kind) {
    return direct_demand(group, 1, (group->size - 1) / (kind_has_chunks(kind) ? group->size : 1));
}

struct demand cost_of_two_shot(const struct cost_group *group, enum kind kind) {
    (void)kind;
    return direct_demand(group, 2, 2 * (group->size - 1) / group->size);
}

/* A member in the middle sends everything both ways. Within one GPU, only the sum of all counts. */
struct demand cost_of_chain(const struct cost_group *group, enum kind kind) {
    (void)kind;
    float n = group->size, far = fminf(group->hosts - 1, n - 1);
    float volume = n > 2 && group->any_path != PATH_SAME_GPU ? 2 : 2 * (n - 1) / n;
    return (struct demand){2 * (n - 1 - far), 2 * far, 0, volume, group->ring_path, 1, true};
}

/* ---- The groups ---- */

static bool runs_along_rails(const struct plan *plan, const struct work *work) {
    return work->staged || (work->pattern == PATTERN_CHAIN && plan->chain_width > 1);
}

/* Where every rank of a host sends to all others, many share the way out of a socket. */
static float host_crowding(const struct plan *plan) {
    float n = (float)plan->largest_host;
    bool shared = plan->host_path == PATH_HOST_BRIDGE || plan->host_path == PATH_ACROSS_SOCKETS;
    return shared ? fmaxf(n * n / 4 / (n - 1), HOST_MEMORY_UNEVENNESS) : 1;
}

static struct cost_group group_of(const struct plan *plan, bool staged) {
    float hosts = (float)plan->host_count, largest = (float)plan->largest_host;
    float crowding = 1 + CROWDING_A_HOST * fmaxf(hosts - 2, 0);
    if (staged)
        return (struct cost_group){hosts, hosts, 1, PATH_NETWORK, PATH_NETWORK, crowding, 1};
    return (struct cost_group){(float)plan->nranks,
                               hosts,
                               largest,
                               hosts > 1 ? PATH_NETWORK : plan->local_path,
                               plan->worst_path,
                               hosts == 1    ? host_crowding(plan)
                               : largest > 1 ? largest
                                             : crowding,
                               fminf(2.0F / (float)plan->ring_count, 1)};
}

/* ---- The price ---- */

/* Time that is spent waiting for steps, and time that is spent moving bytes. */
struct price {
    float start_us, round_us, bytes_us;
};

static float rounds_of(const struct work *work) {
    return (float)howmany(work->pieces, work->channels);
}

static float bytes_us(const struct work *work, float volume, float gigabytes_s) {
    return volume * (float)work->total_bytes / (1000 * gigabytes_s);
}

/* A cut into few channels leaves a fast link waiting for their blocks. Within one GPU, the class's
 * figures allow for that. */
static float within_reach(const struct plan *plan, const struct work *work, float gigabytes_s) {
    if (!plan->on_gpu || plan->worst_path == PATH_SAME_GPU) return gigabytes_s;
    int blocks = MIN(work->channels, plan->blocks), teams = work->channels * pattern_strands(work);
    /* A team that has its multiprocessor to itself gets about half as much again. */
    return fminf(gigabytes_s, BLOCK_GIGABYTES_S * (float)(2 * blocks + teams) / 4);
}

static struct price price_pattern(const struct plan *plan, const struct work *work,
                                  struct demand demand) {
    int protocol = work->latency;
    struct link_speed local = speeds_of(plan, plan->local_path, demand.spread);
    struct link_speed far = speeds_of(plan, demand.path, demand.spread);
    float gigabytes_s = far.gigabytes_s[protocol];
    bool staged = runs_along_rails(plan, work);
    if (!staged && plan->largest_host > 1)
        gigabytes_s = fminf(gigabytes_s, local.gigabytes_s[protocol]);
    float reach = within_reach(plan, work, INFINITY) * (staged ? (float)plan->rail_count : 1);
    if (plan->worst_path == PATH_SAME_GPU && work->pattern != PATTERN_RING &&
        work->pattern != PATTERN_CHAIN && !work->latency)
        demand.volume *= SHARED_GPU_CROWDING;
    if (pattern_is_direct(work->pattern) && work->latency && !plan->networked)
        local.start_us -= DIRECT_SAVES_US;
    return (struct price){local.start_us,
                          demand.local_hops * local.hop_us[protocol] +
                              demand.far_hops * far.hop_us[protocol] +
                              demand.further_peers * far.peer_us,
                          bytes_us(work, demand.volume, fminf(gigabytes_s, reach))};
}

/* The scatter and the gather of a staged work. */
static struct price price_host_stages(const struct plan *plan, const struct work *work) {
    struct link_speed link = speeds_of(plan, plan->host_path, 1);
    float stages = kind_has_chunks(work->kind) ? 1 : 2, n = (float)plan->rail_count;
    int chunks = work->has_chunks ? plan->host_count : 1;
    float steps = (float)(work->pattern == PATTERN_RING ? chunks : howmany(chunks, work->batch));
    float step_us = link.hop_us[work->latency] + (n - 2) * link.peer_us;
    return (struct price){0, stages * steps * step_us,
                          bytes_us(work, stages * (n - 1) / n * host_crowding(plan),
                                   within_reach(plan, work, link.gigabytes_s[work->latency]))};
}

/* The host's links and the NIC work at once, but for the first piece. */
static void add_host_stages(const struct plan *plan, const struct work *work, struct price *price) {
    struct price host = price_host_stages(plan, work);
    float pieces =
        rounds_of(work) *
        (work->pattern == PATTERN_RING && work->has_chunks ? (float)plan->host_count : 1);
    price->round_us += host.round_us;
    price->bytes_us =
        fmaxf(price->bytes_us, host.bytes_us) + fminf(price->bytes_us, host.bytes_us) / pieces;
}

float cost_time_us(const struct plan *plan, const struct work *work, pattern_demand *demand_of) {
    struct cost_group group = group_of(plan, runs_along_rails(plan, work));
    struct demand demand = demand_of(&group, work->kind);
    struct price price = price_pattern(plan, work, demand);
    if (work->pattern == PATTERN_CHAIN) /* it has to fill */
        price.bytes_us *=
            1 + (group.size - 1) / (plan->networked ? (float)work->pieces : 2 * rounds_of(work));
    if (runs_along_rails(plan, work) && plan->rail_count > 1) add_host_stages(plan, work, &price);
    float first_us = price.start_us + price.round_us;
    if (!plan->on_gpu && work->kind == KIND_ALL_REDUCE && work->pattern == PATTERN_ONE_SHOT &&
        work->total_bytes > HOST_ONE_SHOT_BYTES)
        first_us *= 2;

    /* A channel takes its pieces one after another. With slots, other channels fill the wait. */
    float hops = fmaxf(demand.local_hops + demand.far_hops, 1);
    float again_us = work->latency && pattern_is_direct(work->pattern)
                         ? first_us
                         : price.round_us / (demand.streams ? hops : 1);
    float later_us = (rounds_of(work) - 1) * again_us;
    bool waits_add_up = work->latency && !demand.streams;
    return first_us + (waits_add_up ? later_us + price.bytes_us : fmaxf(later_us, price.bytes_us));
}

void cost_add_transfer(const struct plan *plan, int rank, const struct transfer *transfer,
                       float *time_us) {
    enum path path = plan_taken_path(plan, rank, transfer->peer);
    struct link_speed link = speeds_of(plan, path, 1);
    float sharers = path == PATH_NETWORK ? (float)plan->largest_host : 1;
    *time_us += (*time_us > 0 ? link.peer_us : link.start_us + link.hop_us[0]) +
                sharers * (float)transfer->bytes / (1000 * link.gigabytes_s[0]);
}
