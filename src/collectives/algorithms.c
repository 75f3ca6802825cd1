#include "collectives/algorithms.h"
#include "base/types.h"
#include "collectives/pattern_chain.h"
#include "collectives/rail_patterns.h"
#include <limits.h>
#include <math.h>
#include <string.h>
#include <sys/param.h>

enum {
    ALL_KINDS = (1 << COLLECTIVE_KINDS) - 1,
    ALL_REDUCE = 1 << KIND_ALL_REDUCE,
    CHUNKED = 1 << KIND_ALL_GATHER | 1 << KIND_REDUCE_SCATTER,
    WHOLE = ALL_KINDS & ~CHUNKED,
    REDUCING = ALL_REDUCE | 1 << KIND_REDUCE_SCATTER | 1 << KIND_REDUCE,
};

/* These two name the functions of a pattern header, so one that is missing fails the build. */
#define PATTERN(text, name)                                                                        \
    .pattern = {text, name##_own_port, name##_peer, name##_steps, name##_move, name##_step}
#define RAIL_PATTERN(text, name) PATTERN(text, name), .rail_pattern = RAIL_PATTERN_##name

/* ---- When algorithms apply ---- */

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
static bool has_host_stages(const struct plan *plan) {
    return has_rails(plan) && plan->nodes.largest > 1;
}

/* Flat algorithms would then cross between rails or leave some idle. Over TCP, only the second
 * matters. */
static bool needs_rails(const struct plan *plan) {
    if (plan->domains.count == 1) return false;
    return plan->rail_count > 1 || (has_host_stages(plan) && plan->rdma_gigabytes_s);
}

static bool has_few_hosts(const struct plan *plan) {
    return has_rails(plan) && plan->nodes.count <= MOST_DIRECT_HOSTS;
}

/* Otherwise the flat direct algorithms take the same steps. */
static bool differs_from_flat(const struct plan *plan) {
    return has_host_stages(plan) || !plan->direct;
}

/* A tree over the world would leave all but two NICs of a host idle. */
static bool may_leave_rails(const struct plan *plan) { return !needs_rails(plan); }

/* Many fabrics do not route between rails, and an exchange over the world joins any two ranks. */
static bool has_one_nic_per_host(const struct plan *plan) {
    return may_leave_rails(plan) && (!plan->rdma_gigabytes_s || plan->ring_count == 1);
}

/* Whether each ring has a rail of its own, if the rings leave the host at `position`. */
static bool leave_along_rails(const struct plan *plan, int position) {
    const struct rank_facts *taken[PLAN_MAX_RAILS];
    for (int ring = 0; ring < plan->ring_count; ring++) {
        int from = plan_ring(plan, ring)[position],
            to = plan_ring(plan, ring)[(position + 1) % plan->nranks];
        if (plan->domains.of[from] == plan->domains.of[to]) return true;
        taken[ring] = &plan->facts[from];
        const char *nic = taken[ring]->nics.names[0];
        if (strcmp(nic, plan->facts[to].nics.names[0]) != 0) return false;
        for (int other = 0; other < ring; other++)
            if (taken[other]->host == taken[ring]->host &&
                strcmp(nic, taken[other]->nics.names[0]) == 0)
                return false;
    }
    return true;
}

static bool rings_keep_to_rails(const struct plan *plan) {
    for (int i = 0; i < plan->nranks && needs_rails(plan) && plan->rdma_gigabytes_s; i++)
        if (!leave_along_rails(plan, i)) return false;
    return true;
}

/* Zero-copy sends between all pairs of ranks, which is slower than a ring on some machines. */
static bool has_uniform_links(const struct plan *plan) {
    return plan->worst_path <= PATH_NVSWITCH || !plan->on_gpu || plan->nranks == 2;
}

/* ---- Ring ---- */

/* On a shared GPU, consecutive reduces and broadcasts overlap, and only this share of their hops
 * shows. It was measured on an H200. */
static const float SHARED_GPU_ROOTED_HOPS = 0.37F;

/* Between three or more hosts of one GPU each, this factor makes the hierarchical ring win. Its
 * teams work on pairs of pieces, so it needs fewer blocks. With emulated NICs on H200s, the flat
 * ring took 0.9 to 1.5 times as long at 16 MiB. */
static const float UNPAIRED_RING = 1.1F;

static bool has_ring_of_lone_gpus(const struct plan *plan) {
    return has_rails(plan) && plan->on_gpu && plan->rdma_gigabytes_s && plan->nranks > 2 &&
           plan->domains.largest == 1;
}

static bool rail_ring_is_candidate(const struct plan *plan) {
    return has_host_stages(plan) || has_ring_of_lone_gpus(plan);
}

static struct demand ring_demand(const struct plan *plan, const struct cost_group *group,
                                 const struct work *work) {
    float n = group->size, passes = work->kind == KIND_ALL_REDUCE ? 2 : 1,
          far = fminf(group->hosts, n - 1);
    bool is_rooted = work->kind == KIND_REDUCE || work->kind == KIND_BROADCAST;
    float volume = is_rooted ? 1 : passes * (n - 1) / n;
    if (!is_rooted && !work->stages && has_ring_of_lone_gpus(plan)) volume *= UNPAIRED_RING;
    if (is_rooted && group->any_path == PATH_SAME_GPU) passes = SHARED_GPU_ROOTED_HOPS;
    /* A ring that starts inside a host comes back to it, so the last piece crosses the network once
     * more than along a rail. Nor can the next call start on another ring meanwhile. */
    bool comes_back = is_rooted && plan->rdma_gigabytes_s && group->largest_host > 1;
    return (struct demand){.local_hops = passes * (n - 1 - far),
                           .far_hops = passes * far,
                           .volume = volume,
                           .path = group->ring_path,
                           .spread = work->stages ? 1 : plan->ring_spread,
                           .is_pipelined = is_rooted,
                           .fill_share =
                               comes_back ? (float)work->channels / (float)work->pieces : 0,
                           .has_few_slots = true,
                           .steps_by_chunk = true};
}

/* In the latency protocol the flat ring's kernel polls the data itself, which is unsafe where a NIC
 * writes it. */
static uint32_t ring_piece_limit(const struct algorithm *row, const struct plan *plan, bool latency,
                                 uint32_t slot_bytes) {
    (void)row;
    if (!latency) return plan->ring_slot_bytes;
    return plan->networked ? 0 : slot_bytes;
}

static bool ring_allows_zero_copy(const struct plan *plan, const struct work *work) {
    (void)work;
    return has_uniform_links(plan) && !plan->forces_ring;
}

#define RING RING_OF(ALL_KINDS)
#define RING_OF(served)                                                                            \
    RAIL_PATTERN("ring", ring), .kinds = (served), .chunked_kinds = ALL_REDUCE,                    \
                                .rdma_channels = INT_MAX, .tcp_channels = INT_MAX,                 \
                                .demand = ring_demand

/* ---- Tree ---- */

/* Trees reach less of a link's bandwidth than rings, whose traffic is even and one-way. */
static const float TREE_UNEVENNESS = 1.3F;

static struct demand tree_demand(const struct plan *plan, const struct cost_group *group,
                                 const struct work *work) {
    (void)plan;
    float passes = work->kind == KIND_ALL_REDUCE ? 2 : 1;
    bool one_host = group->hosts == 1;
    float depth = passes * floorf(log2f(one_host ? group->size : group->hosts));
    return (struct demand){.local_hops = one_host ? 0 : passes * (group->largest_host - 1),
                           .far_hops = depth,
                           .further_peers = depth,
                           .volume = passes * TREE_UNEVENNESS,
                           .path = group->ring_path,
                           .spread = group->tree_spread,
                           .is_pipelined = true};
}

#define TREE TREE_OF(WHOLE)
#define TREE_OF(served)                                                                            \
    RAIL_PATTERN("tree", tree), .kinds = (served), .two_direction_kinds = ALL_REDUCE,              \
                                .rdma_channels = 16, .tcp_channels = 8, .demand = tree_demand

/* ---- Exchange ---- */

enum { MIN_EXCHANGE_SLOT_BYTES = 16, MIN_EXCHANGE_PIECE_BYTES = 128 };

static struct demand exchange_demand(const struct plan *plan, const struct cost_group *group,
                                     const struct work *work) {
    (void)plan, (void)work;
    float n = group->size, crowding = group->largest_host > 1 ? group->crowding : 1;
    return (struct demand){.far_hops = ceilf(log2f(n)),
                           .volume = TREE_UNEVENNESS * crowding * (n - 1) / n,
                           .path = group->any_path,
                           .spread = 1};
}

/* The last level's slot holds a piece for half of the group. */
static uint32_t exchange_piece_limit(const struct algorithm *row, const struct plan *plan,
                                     bool latency, uint32_t slot_bytes) {
    uint32_t top_bytes =
        row->stages && plan->networked ? plan->network.slot_bytes >> latency : slot_bytes;
    uint32_t bytes =
        MIN(slot_bytes, top_bytes >> (exchange_levels(algorithm_members(row, plan)) - 1));
    return bytes >= MIN_EXCHANGE_SLOT_BYTES ? bytes : 0;
}

/* One message carries many pieces, so short pieces do not mean short messages. */
static void exchange_adjust_partition(struct work *work, const struct plan *plan,
                                      struct piece_limits *limits) {
    if (plan->networked)
        limits->min_bytes = MAX(limits->min_bytes / plan->nodes.count, MIN_EXCHANGE_PIECE_BYTES);
    limits->message_bytes =
        work->latency ? limits->message_bytes / MAX(plan->nodes.count / 2, 1) : 0;
}

#define EXCHANGE                                                                                   \
    RAIL_PATTERN("exchange", exchange),                                                            \
        .kinds = CHUNKED, .rdma_channels = 8, .tcp_channels = 2,                                   \
        .pieces_per_slot = exchange_pieces, .piece_limit = exchange_piece_limit,                   \
        .adjust_partition = exchange_adjust_partition, .demand = exchange_demand

/* ---- Direct: one-shot and two-shot ---- */

enum { MIN_DIRECT_SLOT_BYTES = 64 << 10, DIRECT_RDMA_LINKS = 96 };

/* The kernels of direct_single.cuh save this much. It was measured with ranks that share
 * an H200. */
static const float DIRECT_SINGLE_SAVES_US = 1.75F;

/* In a one-shot all-reduce every rank folds the whole array. Beyond this size that costs a
 * processor more than a second hop does, even between two ranks, where the traffic is the same. */
static const uint64_t HOST_ONE_SHOT_BYTES = 128 << 10;

/* Each slot within a host must hold a piece for every other host. */
bool algorithm_is_short_one_shot(const struct work *work, const struct plan *plan) {
    const struct grouping *hosts = &plan->domains;
    if (work->rail_pattern != RAIL_PATTERN_direct || direct_is_two_shot(work) || !work->latency ||
        work->pieces > work->channels || hosts->count == 1 || hosts->count != plan->nodes.count ||
        hosts->count > SHORT_ONE_SHOT_WIDTH)
        return false;
    if (hosts->largest == 1) return true;
    return work->stages && !plan->host_rows && hosts->largest <= SHORT_ONE_SHOT_WIDTH &&
           plan->host_path != PATH_NETWORK &&
           (!work->has_chunks || work->batch >= hosts->count - 1);
}

static struct demand direct_demand(const struct plan *plan, const struct cost_group *group,
                                   const struct work *work) {
    bool is_one_shot = !direct_is_two_shot(work);
    float n = group->size, shots = is_one_shot ? 1 : 2;
    float volume = is_one_shot ? (n - 1) / (kind_has_chunks(work->kind) ? n : 1) : 2 * (n - 1) / n;
    return (struct demand){
        .far_hops = shots,
        .further_peers = shots * fmaxf(n - 2, 0),
        .volume = volume * group->crowding,
        .path = group->any_path,
        .spread = 1,
        .saved_start_us = work->latency && !plan->networked ? DIRECT_SINGLE_SAVES_US : 0,
        .starts_twice = is_one_shot && !plan->on_gpu && work->kind == KIND_ALL_REDUCE &&
                        work->total_bytes > HOST_ONE_SHOT_BYTES,
        .restarts = work->latency};
}

/* Over RDMA, the pieces for all peers together are enough to keep the NIC busy. */
static uint32_t direct_piece_limit(const struct algorithm *row, const struct plan *plan,
                                   bool latency, uint32_t slot_bytes) {
    (void)latency;
    if (!plan->rdma_gigabytes_s) return slot_bytes;
    uint32_t share = plan->network.slot_bytes >> exchange_levels(algorithm_members(row, plan) - 1);
    return MIN(slot_bytes, MAX(share, MIN_DIRECT_SLOT_BYTES));
}

/* With chunks, one step moves a piece for every peer, so shorter pieces are worth a channel. */
static void one_shot_adjust_partition(struct work *work, const struct plan *plan,
                                      struct piece_limits *limits) {
    if (work->latency && !plan->networked && kind_has_chunks(work->kind)) limits->min_bytes /= 2;
}

static bool direct_allows_zero_copy(const struct plan *plan, const struct work *work) {
    (void)plan, (void)work;
    return true;
}

#define DIRECT                                                                                     \
    .rdma_channels = 8, .rdma_links = DIRECT_RDMA_LINKS, .latency_takes_block = true,              \
    .piece_limit = direct_piece_limit, .demand = direct_demand
#define ONE_SHOT                                                                                   \
    RAIL_PATTERN("one-shot", direct), DIRECT, .parameter = DIRECT_ONE_SHOT, .kinds = ALL_KINDS,    \
                                              .adjust_partition = one_shot_adjust_partition
#define TWO_SHOT                                                                                   \
    RAIL_PATTERN("two-shot", direct), DIRECT, .parameter = DIRECT_TWO_SHOT, .kinds = WHOLE,        \
                                              .chunked_kinds = WHOLE
#define FLAT_DIRECT                                                                                \
    .family = "direct", .is_candidate = may_leave_rails, .route = ROUTE_WORLD,                     \
    .folds_in_rank_order = true, .tcp_channels = 8, .kernel = "direct",                            \
    .has_direct_single_kernels = true, .allows_zero_copy = direct_allows_zero_copy,                \
    .sends_first = true

/* ---- Chain ---- */

/* A member in the middle sends everything in both directions. Within one GPU, only the sum of all
 * members' traffic counts. */
static struct demand chain_demand(const struct plan *plan, const struct cost_group *group,
                                  const struct work *work) {
    float n = group->size, far = fminf(group->hosts - 1, n - 1);
    float rounds = (float)howmany(work->pieces, work->channels);
    return (struct demand){
        .local_hops = 2 * (n - 1 - far),
        .far_hops = 2 * far,
        .volume = n > 2 && group->any_path != PATH_SAME_GPU ? 2 : 2 * (n - 1) / n,
        .path = group->ring_path,
        .spread = 1,
        .is_pipelined = true,
        .fill_share = (n - 1) / (plan->networked ? (float)work->pieces : 2 * rounds),
        .has_few_slots = true};
}

static uint32_t chain_piece_limit(const struct algorithm *row, const struct plan *plan,
                                  bool latency, uint32_t slot_bytes) {
    if (latency) return 0;
    return algorithm_member_ranks(row, plan) == 1 ? plan->ring_slot_bytes : slot_bytes;
}

/* Pieces leave room in a slot for partial sums in float32. A member that is two pieces ahead of the
 * next hides a network's latency, but within a host only pushes slots out of the cache. A lead of
 * more than two links' slots would deadlock. */
static void chain_adjust_partition(struct work *work, const struct plan *plan,
                                   struct piece_limits *limits) {
    work->widening = type_is_narrow_float(work->type) ? sizeof(float) / type_bytes(work->type) : 1;
    work->parameter = plan->networked ? 2 : 1;
    limits->max_bytes /= work->widening;
    if (work->has_chunks) limits->chunks_in_series = algorithm_members(algorithm_of(work), plan);
}

static bool chain_allows_zero_copy(const struct plan *plan, const struct work *work) {
    return has_uniform_links(plan) && !work->has_chunks;
}

/* ---- Wire types ---- */

/* A ring rounds a sum at every host, so its error grows with the root of their number. Trees and
 * the exchange round it only at each level. */
enum { MOST_WIRE_RING_HOSTS = 32 };

/* All links of a step get one length, which only mapped ones may ignore. */
static bool takes_wire_type(const struct plan *plan) {
    return has_rails(plan) && plan->domains.count > 1 && plan->host_path != PATH_NETWORK;
}

static bool ring_takes_wire_type(const struct plan *plan) {
    return takes_wire_type(plan) && plan->nodes.count <= MOST_WIRE_RING_HOSTS;
}

/* A host of one rank has only the network's slots, in which float32 takes at most half the room.
 * Longer pieces then spare steps, as long as each channel still gets a pair. */
static void wire_ring_adjust_partition(struct work *work, const struct plan *plan,
                                       struct piece_limits *limits) {
    uint64_t pairs_bytes = 4 * (uint64_t)limits->max_bytes * limits->channels * plan->nranks;
    if (work->type == COMM_FLOAT32 && work->kind != KIND_REDUCE && plan->nodes.largest == 1 &&
        work->total_bytes >= pairs_bytes)
        limits->max_bytes *= 2;
}

#define WIRE                                                                                       \
    .stages = STAGES_BY_RAIL, .kernel = "wire", .uneven_kernel = "uneven_wire",                    \
    .has_wire_type = true, .is_candidate = never

/* ---- NVLS ---- */

/* This makes a large all-reduce on eight H100s 1.3 times as quick as a ring, which is what NCCL's
 * published figures show. */
static const float MULTICAST_OVERHEAD = 1.2F;

/* The switch also fetches a rank's own part, and sends it its own result. */
float algorithm_multicast_volume(enum kind kind, float ranks) {
    return MULTICAST_OVERHEAD * (kind == KIND_ALL_REDUCE ? 1 + 1 / ranks : 1);
}

/* The switch has no product, and no sum of 8-bit types. PTX does not say what its minimum and
 * maximum make of a NaN. */
bool algorithm_takes(const struct algorithm *row, const struct work *work) {
    if (!row->uses_multicast || !kind_reduces(work->kind)) return true;
    if (type_bytes(work->type) == 1 || work->op == COMM_PROD) return false;
    return work->op == COMM_SUM || work->type == COMM_INT32 || work->type == COMM_UINT32 ||
           work->type == COMM_INT64 || work->type == COMM_UINT64;
}

static bool has_multicast(const struct plan *plan) {
    const struct grouping *nodes = &plan->nodes;
    if (nodes->smallest < 2 || nodes->smallest < nodes->largest) return false;
    for (int rank = 0; rank < plan->nranks; rank++) {
        if (!plan->facts[rank].has_multicast) return false;
        for (const int *peer = grouping_ranks(nodes, nodes->of[rank]); *peer != rank; peer++)
            if (plan_transport(plan, rank, *peer) != TRANSPORT_P2P) return false;
    }
    return true;
}

static bool has_multicast_in_one_node(const struct plan *plan) {
    return plan->nodes.count == 1 && plan->nranks <= MAX_PORTS && has_multicast(plan);
}

static bool has_multicast_and_rails(const struct plan *plan) {
    return has_rails(plan) && !plan->host_rows && has_multicast(plan);
}

static struct demand nvls_demand(const struct plan *plan, const struct cost_group *group,
                                 const struct work *work) {
    struct demand demand = direct_demand(plan, group, work);
    demand.volume = algorithm_multicast_volume(work->kind, group->size);
    return demand;
}

static uint32_t nvls_piece_limit(const struct algorithm *row, const struct plan *plan, bool latency,
                                 uint32_t slot_bytes) {
    (void)row, (void)plan;
    return latency ? 0 : slot_bytes;
}

/* The switch moves whole vectors, and must not pass the end of a window's array. */
static bool nvls_allows_zero_copy(const struct plan *plan, const struct work *work) {
    (void)plan;
    return (work->total_bytes | work->chunk_bytes) % MULTICAST_ALIGNMENT == 0;
}

#define NVLS                                                                                       \
    .family = "nvls", .kernel = "nvls", .uses_multicast = true, .is_candidate = never,             \
    .piece_limit = nvls_piece_limit
#define FLAT_NVLS                                                                                  \
    NVLS, PATTERN("direct", direct), .route = ROUTE_WORLD, .can_run = has_multicast_in_one_node,   \
                                     .rdma_channels = 1, .tcp_channels = 1, .demand = nvls_demand, \
                                     .allows_zero_copy = nvls_allows_zero_copy,                    \
                                     .sends_first = true
#define STAGED_NVLS NVLS, .stages = STAGES_BY_RAIL, .can_run = has_multicast_and_rails

/* ---- The table ---- */

#define HIERARCHICAL                                                                               \
    .family = "hierarchical", .stages = STAGES_BY_RAIL, .kernel = "stages",                        \
    .uneven_kernel = "uneven_stages"

/* Where two variants cost the same, the earlier row wins. */
// clang-format off
const struct algorithm algorithms[] = {
    {"ring", RING, .family = "ring", .route = ROUTE_WORLD_RINGS, .kernel = "ring",
     .can_run = has_peers, .is_candidate = rings_keep_to_rails, .piece_limit = ring_piece_limit,
     .allows_zero_copy = ring_allows_zero_copy, .sends_first = true},
    {"tree", TREE, .family = "tree", .route = ROUTE_WORLD_TREES, .kernel = "tree",
     .can_run = has_peers, .is_candidate = may_leave_rails},
    {"tree", EXCHANGE, .family = "tree", .route = ROUTE_WORLD, .kernel = "exchange",
     .can_run = has_peers, .is_candidate = has_one_nic_per_host},
    {"one-shot", ONE_SHOT, FLAT_DIRECT, .can_run = has_all_pairs},
    {"two-shot", TWO_SHOT, FLAT_DIRECT, .can_run = has_direct_peers},

    {"hierarchical ring", RING, HIERARCHICAL, .route = ROUTE_RAIL,
     .can_run = has_rails, .is_candidate = rail_ring_is_candidate},
    {"hierarchical tree", TREE, HIERARCHICAL, .route = ROUTE_RAIL_TREES,
     .can_run = has_rails, .is_candidate = has_host_stages},
    {"hierarchical tree", EXCHANGE, HIERARCHICAL, .route = ROUTE_RAIL,
     .can_run = has_rails, .is_candidate = has_host_stages},
    {"hierarchical one-shot", ONE_SHOT, HIERARCHICAL, .route = ROUTE_RAIL, .tcp_channels = 4,
     .can_run = has_few_hosts, .is_candidate = differs_from_flat, .stash_kinds = ALL_REDUCE},
    {"hierarchical two-shot", TWO_SHOT, HIERARCHICAL, .route = ROUTE_RAIL, .tcp_channels = 4,
     .can_run = has_few_hosts, .is_candidate = differs_from_flat},

    {"chain", PATTERN("chain", chain), .family = "chain", .kinds = REDUCING, .kernel = "chain",
     .uneven_kernel = "uneven_chain",
     .route = ROUTE_RANK_ORDER, .stages = STAGES_IN_RANK_ORDER, .folds_in_rank_order = true,
     .can_run = has_peers, .is_candidate = never, .rdma_channels = INT_MAX, .tcp_channels = INT_MAX,
     .piece_limit = chain_piece_limit, .adjust_partition = chain_adjust_partition,
     .demand = chain_demand, .allows_zero_copy = chain_allows_zero_copy},

    {"hierarchical ring with a wire type", RING, WIRE, .family = "ring", .route = ROUTE_RAIL,
     .can_run = ring_takes_wire_type, .adjust_partition = wire_ring_adjust_partition},
    {"hierarchical tree with a wire type", TREE, WIRE, .family = "tree",
     .route = ROUTE_RAIL_TREES, .can_run = takes_wire_type},
    {"hierarchical tree with a wire type", EXCHANGE, WIRE, .family = "tree", .route = ROUTE_RAIL,
     .can_run = takes_wire_type},

    {"nvls", FLAT_NVLS, .parameter = DIRECT_TWO_SHOT, .kinds = ALL_REDUCE,
     .chunked_kinds = ALL_REDUCE},
    {"nvls", FLAT_NVLS, .parameter = DIRECT_ONE_SHOT, .kinds = CHUNKED},
    {"nvls ring", RING_OF(ALL_REDUCE | CHUNKED), STAGED_NVLS, .route = ROUTE_RAIL},
    {"nvls tree", TREE_OF(ALL_REDUCE), STAGED_NVLS, .route = ROUTE_RAIL_TREES},
};
// clang-format on

const int algorithm_count = sizeof algorithms / sizeof *algorithms;
_Static_assert(sizeof algorithms / sizeof *algorithms <= MAX_ALGORITHMS, "raise MAX_ALGORITHMS");

bool algorithm_is_in_family(const struct algorithm *row, int family) {
    const struct setting *setting = settings_table;
    while (setting->offset != offsetof(struct settings, algorithm)) setting++;
    return strcmp(row->family, setting->words[family]) == 0;
}

void algorithm_apply(struct work *work, const struct plan *plan, struct variant variant) {
    const struct algorithm *row = &algorithms[variant.algorithm];
    work->algorithm = variant.algorithm;
    work->latency = variant.latency;
    work->rail_pattern = row->rail_pattern;
    work->stages = row->stages;
    work->route = row->route;
    work->parameter = row->parameter;
    work->has_two_directions = row->two_direction_kinds >> work->kind & 1;
    work->has_stash = row->stash_kinds >> work->kind & 1;
    work->has_chunks = (CHUNKED | row->chunked_kinds) >> work->kind & 1;
    work->nics = plan->most_nics;
}
