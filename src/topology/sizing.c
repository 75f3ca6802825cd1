/* How many thread blocks and channels a communicator gets, and how large their slots are. */
#include "base/error.h"
#include "base/system.h"
#include "topology/plan_steps.h"
#include "topology/speeds.h"
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    KIB = 1024,
    MIB = KIB * KIB,
    SMALLEST_SLOT_BYTES = 4 * KIB,
    EFFICIENT_SLOT_BYTES = 16 * KIB, /* below this, fewer blocks do better than smaller slots */
    SPEED_MARGIN_PERCENT = 120,      /* of the blocks over the links */
    MOST_BLOCKS_FOR_MARGIN = 32,     /* more are taken only for payload that the links can carry */
    PCIE_BLOCK_GIGABYTES_S = 5,      /* where a NIC's slots are in host memory */
    TCP_CHANNELS = 16,               /* each takes a socket for every link */
    RDMA_SLOT_BYTES = 256 * KIB,     /* a channel has one piece on the network at a time */
    LONGEST_SLOT_BYTES = 512 * KIB,
    RDMA_HOP_US = 6,
    MOST_TRANSFER_LINKS = 600, /* to one rank from all others of its domain */
    LEAST_TRANSFER_CHANNELS = 4,
    RAIL_AND_TREE_PEERS = 8, /* About this many send to a rank from other nodes of its domain. */
    FEW_CHANNELS = 16,       /* beyond this, two slots each keep a network busy */
};

/* By class of link: the fewest blocks, and the sizes before the limit on memory. Over PCIe, it is
 * the round trips that take more blocks than the link's speed would say. */
static const struct {
    int blocks;
    uint32_t slot_bytes, ring_slot_bytes, line_bytes;
} wanted[] = {
    [PATH_SAME_GPU] = {64, 64 * KIB, 64 * KIB, 32 * KIB},
    [PATH_NVSWITCH] = {8, 64 * KIB, 256 * KIB, 16 * KIB},
    [PATH_NVLINK] = {8, 64 * KIB, 256 * KIB, 8 * KIB},
    [PATH_PCIE_SWITCH] = {4, 128 * KIB, 128 * KIB, 8 * KIB},
    [PATH_HOST_BRIDGE] = {8, 128 * KIB, 128 * KIB, 8 * KIB},
    [PATH_ACROSS_SOCKETS] = {2, 256 * KIB, 256 * KIB, 8 * KIB},
    [PATH_HOST_MEMORY] = {1, 64 * KIB, 64 * KIB, 0},
    [PATH_NETWORK] = {4, 512 * KIB, 512 * KIB, 16 * KIB},
};

/* The class of link that a host's rings run on, or the network where they have none. */
static enum path sizing_path(const struct plan *plan) {
    return plan->networked && plan->domains.largest == 1 ? PATH_NETWORK : plan->local_path;
}

static int blocks_for(int gigabytes_s, int block_gigabytes_s) {
    return howmany(gigabytes_s * SPEED_MARGIN_PERCENT, 100 * block_gigabytes_s);
}

/* Gives the payload that a rank can send in a collective, in GB/s. Among n hosts, a host's NICs
 * carry at least (n - 1) / n times what each of its ranks sends, so they may be the limit. */
static float payload_gigabytes_s(const struct plan *plan, enum path path, int nic) {
    float own = speeds_of(plan, path, 1).gigabytes_s[0] + (float)nic,
          hosts = (float)plan->domains.count;
    if (plan->domains.count == 1) return own;
    return fminf(own, speeds_of(plan, PATH_NETWORK, plan->ring_spread).gigabytes_s[0] * hosts /
                          (hosts - 1));
}

static void count_blocks(struct plan *plan) {
    enum path path = sizing_path(plan);
    bool has_nvlinks = (path == PATH_NVSWITCH || path == PATH_NVLINK) && plan->nvlink_gigabytes_s;
    int local = has_nvlinks ? plan->nvlink_gigabytes_s
                : path == PATH_SAME_GPU || path == PATH_NETWORK
                    ? 0
                    : (int)speeds_of(plan, path, 1).gigabytes_s[0];
    int nic = howmany(plan->rdma_gigabytes_s, plan->nodes.largest);
    plan->link_gigabytes_s = local + nic;
    int blocks = blocks_for(local + nic, BLOCK_GIGABYTES_S);
    if (blocks > MOST_BLOCKS_FOR_MARGIN)
        blocks = MAX(MOST_BLOCKS_FOR_MARGIN,
                     (int)ceilf(payload_gigabytes_s(plan, path, nic) / BLOCK_GIGABYTES_S));
    blocks = MAX(blocks, blocks_for(nic, PCIE_BLOCK_GIGABYTES_S));
    blocks =
        MAX(blocks, MAX(wanted[path].blocks, plan->networked ? wanted[PATH_NETWORK].blocks : 0));
    while (2 * blocks % (plan->ring_count * (plan->networked ? plan->most_nics : 1))) blocks++;
    plan->blocks = plan->waiting_blocks = blocks;
    plan->size_reason = "enough to outrun a rank's links";
}

static void limit_blocks(struct plan *plan, int blocks, const char *reason) {
    if (blocks >= plan->blocks) return;
    plan->blocks = blocks;
    plan->size_reason = reason;
}

static int compare_uuids(const void *left, const void *right, void *context) {
    const struct rank_facts *facts = context;
    return memcmp(facts[*(const int *)left].uuid, facts[*(const int *)right].uuid,
                  sizeof facts->uuid);
}

/* Blocks spin on each other, so those of all ranks on a GPU must be resident together. Ranks that
 * are on different emulated hosts may share a GPU too. */
static comm_result_t limit_to_resident_blocks(struct plan *plan) {
    int *ranks;
    COMM_TRY(SYSTEM_ALLOCATE(ranks, plan->nranks));
    memcpy(ranks, plan->nodes.members, plan->nranks * sizeof *ranks);
    qsort_r(ranks, plan->nranks, sizeof *ranks, compare_uuids, (void *)plan->facts);
    int half_gpu = INT_MAX;
    for (int i = 0, first = 0; i < plan->nranks; i++) {
        if (compare_uuids(&ranks[first], &ranks[i], (void *)plan->facts) != 0) first = i;
        int multiprocessors = MAX(plan->facts[ranks[i]].multiprocessors, 1),
            sharing = MAX(i - first + 1, plan->facts[ranks[i]].gpu_sharers);
        int resident = 1 << (31 - __builtin_clz(multiprocessors));
        limit_blocks(plan, MAX(resident / sharing, 1),
                     "the blocks of all ranks on a GPU must fit on it together");
        if ((sharing - 1) * plan->blocks <= multiprocessors / 2 || plan->facts->emulated_gpus)
            continue;
        plan->waiting_blocks = MIN(plan->waiting_blocks, MAX(multiprocessors / 2 / sharing, 1));
        half_gpu = MIN(half_gpu, multiprocessors / 2);
    }
    plan->early_ranks = MIN(half_gpu / MAX(plan->blocks, 1), plan->nranks);
    free(ranks);
    return COMM_SUCCESS;
}

static int count_domain_peers(const struct plan *plan) {
    return MAX(plan->domains.largest, plan->facts->emulated_gpus) - 1;
}

/* Every rank of a domain may send to every other. In a large one a pair gets only some of the
 * blocks, and it takes several pairs to fill a GPU's links. */
static int most_transfer_channels(const struct plan *plan) {
    int share = MOST_TRANSFER_LINKS / MAX(count_domain_peers(plan), 1);
    return MIN(plan->blocks, MAX(share, LEAST_TRANSFER_CHANNELS));
}

/* The most memory that the links from the domain's other ranks can take. Any of the node's may send
 * on the channels of the direct patterns, but only a neighbour in a ring or tree on the rest. */
static uint64_t link_bytes(const struct plan *plan) {
    uint64_t senders = count_domain_peers(plan), peers = senders, blocks = plan->blocks;
    if (plan->nodes.count > plan->domains.count && !plan->direct)
        peers = MIN(peers, (uint64_t)plan->nodes.largest - 1 + RAIL_AND_TREE_PEERS);
    uint64_t slot = plan->local.slot_bytes, lines = 2 * (uint64_t)plan->local.line_bytes;
    uint64_t channels =
        plan->networked && !plan->rdma_gigabytes_s ? MIN(2 * blocks, TCP_CHANNELS) : 2 * blocks;
    uint64_t for_sends = senders * most_transfer_channels(plan) * slot;
    uint64_t for_ring = peers ? channels * (plan->ring_slot_bytes - slot) : 0;
    return (peers * channels * (slot + lines) + for_sends + for_ring) * plan->local.depth;
}

/* Real links get room for the blocks that they need, and more between hosts, where a piece within
 * the host is also one on the network. Ranks that share a GPU do best with slots that fit
 * its L2. A domain of several hosts has many more peers. */
static uint64_t budget_bytes(const struct plan *plan) {
    uint64_t blocks = sizing_path(plan) == PATH_SAME_GPU ? 0 : plan->blocks;
    uint64_t for_blocks = plan_has_mnnvl(plan) ? 10 * blocks : 9 * blocks / 2;
    return MAX(plan->rdma_gigabytes_s ? 100 : 60, for_blocks) * MIB;
}

/* Reduces whichever size matters least, and returns false if none can be reduced. */
static bool shrink(struct plan *plan) {
    struct fifo_size *size = &plan->local;
    if (size->line_bytes > SMALLEST_SLOT_BYTES && size->slot_bytes <= 4 * size->line_bytes)
        size->line_bytes /= 2;
    else if (size->slot_bytes <= EFFICIENT_SLOT_BYTES && plan->blocks > 1 &&
             sizing_path(plan) == PATH_SAME_GPU)
        limit_blocks(plan, plan->blocks - 1,
                     "more would not fit the GPU memory set aside for links");
    else if (size->slot_bytes > SMALLEST_SLOT_BYTES)
        size->slot_bytes /= 2;
    else
        return false;
    plan->ring_slot_bytes = MIN(plan->ring_slot_bytes, 4 * size->slot_bytes);
    return true;
}

static void drop_rings_without_a_channel(struct plan *plan) {
    int *speed = plan->domains.count > 1 ? &plan->rdma_gigabytes_s : &plan->nvlink_gigabytes_s;
    *speed = *speed * plan->channels / plan->ring_count;
    plan->ring_count = plan->channels;
}

/* A team stands still at the fence after each slot. Where a limit has divided the blocks by
 * `fewer`, no others fill that time, so their memory goes into longer slots. */
static uint32_t lengthen(uint32_t slot_bytes, int fewer, uint64_t most_bytes) {
    for (; fewer >= 2 && 2ULL * slot_bytes <= most_bytes; fewer /= 2) slot_bytes *= 2;
    return slot_bytes;
}

/* Gives the factor by which the blocks have become fewer, rounded down. */
static int keep_to_limit(struct plan *plan, int most_blocks) {
    int fewer = plan->blocks / most_blocks;
    limit_blocks(plan, most_blocks, "COMM_MAX_BLOCKS or the config allows no more");
    plan->ring_slot_bytes = lengthen(plan->ring_slot_bytes, fewer, LONGEST_SLOT_BYTES);
    return fewer;
}

/* The slots for sends grow only over NVLink, since a block outruns PCIe as it is, and only into
 * what the budget has left. The first link to each peer is deep. */
static uint32_t transfer_slot_bytes(const struct plan *plan, int fewer) {
    if (!plan->on_gpu) return plan->local.slot_bytes;
    uint32_t bytes = MIN(plan->local.slot_bytes, wanted[sizing_path(plan)].slot_bytes);
    if (plan->domains.largest == 1 || plan->host_path > PATH_NVLINK) return bytes;
    uint64_t slots = (uint64_t)(plan->domains.largest - 1) *
                     (FIFO_HEADERS + plan->local.depth * (plan->transfer_channels - 1));
    uint64_t left = budget_bytes(plan) - MIN(link_bytes(plan), budget_bytes(plan));
    return lengthen(bytes, fewer, MIN(LONGEST_SLOT_BYTES, left / slots));
}

static void fit_to_memory(struct plan *plan) {
    for (uint64_t budget = budget_bytes(plan); link_bytes(plan) > budget && shrink(plan);) continue;
    while (2 * plan->blocks > plan->ring_count && 2 * plan->blocks % plan->ring_count)
        limit_blocks(plan, plan->blocks - 1, "every ring gets the same number of channels");
}

/* GPUDirect is decided only later, so this goes by where the NICs are. */
static bool may_stage_in_host_memory(const struct plan *plan) {
    for (const struct rank_facts *facts = plan->facts; facts < plan->facts + plan->nranks; facts++)
        if (facts->nics.path > PATH_PCIE_SWITCH && facts->nics.path <= PATH_ACROSS_SOCKETS)
            return true;
    return false;
}

/* Among h hosts of n ranks, a rank's NIC carries (h - 1) / (h n - 1) of what that rank sends, and a
 * wire type divides that by `shortening`. A larger host has fewer rails than ranks. Pairs of pieces
 * make a block about a third quicker, which is the margin, unless it also converts. */
static int count_ring_blocks(const struct plan *plan, int shortening) {
    int hosts = plan->nodes.count, nic = howmany(plan->rdma_gigabytes_s, plan->nodes.smallest);
    int sent = howmany(nic * (hosts * plan->nodes.largest - 1), MAX(hosts - 1, 1)) * shortening;
    int blocks =
        shortening > 1 ? blocks_for(sent, BLOCK_GIGABYTES_S) : howmany(sent, BLOCK_GIGABYTES_S);
    blocks = MAX(blocks, wanted[PATH_NETWORK].blocks);
    return may_stage_in_host_memory(plan) ? MAX(blocks, blocks_for(nic, PCIE_BLOCK_GIGABYTES_S))
                                          : blocks;
}

/* If a limit leaves too few blocks to fill the NICs, the hierarchical algorithms get longer slots
 * as the ring does. */
static void lengthen_for_rails(struct plan *plan, int fewer) {
    if (plan->networked && plan->rdma_gigabytes_s && plan->blocks < count_ring_blocks(plan, 1))
        plan->local.slot_bytes = lengthen(plan->local.slot_bytes, fewer, LONGEST_SLOT_BYTES);
}

static void size_network(struct plan *plan, const struct settings *settings) {
    plan->rail_ring_blocks = count_ring_blocks(plan, 1);
    plan->wire_ring_blocks = count_ring_blocks(plan, settings->wire_type == COMM_WIRE_INT8 ? 4 : 2);
    plan->rdma_hop_us = RDMA_HOP_US;
    plan->network_channels =
        plan->rdma_gigabytes_s ? plan->channels : MIN(plan->channels, TCP_CHANNELS);
    plan->network =
        (struct fifo_size){.depth = plan->network_channels > FEW_CHANNELS ? 2 : 4,
                           .slot_bytes = wanted[PATH_NETWORK].slot_bytes / (plan->on_gpu ? 1 : 2)};
    /* A processor pays for each message, and little for a long one. */
    if (!plan->on_gpu) plan->local.slot_bytes = plan->ring_slot_bytes = plan->network.slot_bytes;
}

comm_result_t sizing_choose(struct plan *plan, const struct settings *settings) {
    enum path path = sizing_path(plan);
    count_blocks(plan);
    /* A GPU pays microseconds for each step's fence, so its memory is better spent on long slots.
     */
    plan->local =
        (struct fifo_size){plan->on_gpu ? 2 : 4, wanted[path].slot_bytes, wanted[path].line_bytes};
    plan->ring_slot_bytes = wanted[path].ring_slot_bytes;
    if (path == PATH_NETWORK && !(plan->on_gpu && plan->rdma_gigabytes_s))
        plan->local.line_bytes = 0;
    if (plan->on_gpu && plan->rdma_gigabytes_s) {
        plan->local.slot_bytes = MAX(plan->local.slot_bytes, RDMA_SLOT_BYTES);
        plan->ring_slot_bytes = MAX(plan->ring_slot_bytes, RDMA_SLOT_BYTES);
    }
    if (plan->on_gpu)
        COMM_TRY(limit_to_resident_blocks(plan));
    else
        limit_blocks(plan, 1, "the calling thread does the work");
    plan->is_capped = settings->max_blocks > 0;
    int fewer = plan->is_capped ? keep_to_limit(plan, settings->max_blocks) : 1;
    if (plan->on_gpu) lengthen_for_rails(plan, fewer);
    if (plan->on_gpu) fit_to_memory(plan);
    plan->channels = 2 * plan->blocks;
    plan->waiting_blocks = MIN(plan->waiting_blocks, plan->blocks);
    plan->transfer_channels = MIN(plan->waiting_blocks, most_transfer_channels(plan));
    if (plan->networked) size_network(plan, settings);
    plan->transfer_slot_bytes = transfer_slot_bytes(plan, fewer);
    if (plan->ring_count > plan->channels) drop_rings_without_a_channel(plan);
    return COMM_SUCCESS;
}
