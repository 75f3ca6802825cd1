#include "collectives/cut.h"
#include "base/types.h"
#include "collectives/patterns.h"
#include <math.h>
#include <sys/param.h>

enum {
    KIB = 1024,
    VECTOR_BYTES = 16, /* chunks and pieces start on these, so every element type fits */
    CACHE_LINE_BYTES = 128,
    TILE_BYTES = 8 * KIB,
    /* The least that makes another channel pay. */
    MIN_LATENCY_PIECE_BYTES = KIB,
    MIN_GPU_PIECE_BYTES = 4 * KIB,
    MIN_HOST_PIECE_BYTES = 32 * KIB,
    MIN_RDMA_PIECE_BYTES = 16 * KIB,
    MIN_TCP_PIECE_BYTES = 128 * KIB,
    MIN_DIRECT_SLOT_BYTES = 64 * KIB,
    DIRECT_RDMA_LINKS = 96,       /* in each direction, unless the table gives more channels */
    MIN_SPREAD_BYTES = 256 * KIB, /* from here, every NIC gets its share whatever that costs */
    MIN_GATED_BYTES = 12 << 20,   /* from here, more blocks outweigh a gate */
    /* From here, the copies that registered buffers save outweigh the talk about them. */
    MIN_GPU_ZERO_COPY_BYTES = 2 << 20,
    MIN_HOST_ZERO_COPY_BYTES = 256 * KIB,
    MIN_SHORTCUT_BYTES = 512 * KIB,
    /* Sends and receives over a network. */
    NETWORK_TRANSFER_SLOT_BYTES = 256 * KIB,
    RDMA_TRANSFER_CHANNELS = 8,
    TCP_TRANSFER_CHANNELS = 4,
    WIDE_TRANSFER_CHANNELS = 4,
    TRANSFER_DEPTH = 4,
    LEAST_TRANSFER_SLOT_BYTES = 2 * KIB,
    ALL_TO_ALL_SOCKETS = 640,
    /* What a team moves in the time that one more message takes a proxy and its NIC. */
    MESSAGE_BYTES = 24 * KIB,
};
_Static_assert((int)SMALL_SEND_BYTES <= (int)MIN_GPU_PIECE_BYTES, "a small send takes one slot");

struct transfer_limits cut_transfer_limits = {.all_to_all_bytes = 192 << 20, .long_bytes = 4 << 20};

/* Never less than one: even nothing takes a piece. */
static uint64_t divide_up(uint64_t a, uint64_t b) { return a <= b || b == 0 ? 1 : howmany(a, b); }

/* What a cut must keep to. */
struct bounds {
    uint64_t min_piece_bytes;
    uint32_t max_piece_bytes;
    int channels, channel_multiple;
    uint64_t least_tiled_bytes; /* a part of more is rounded up to whole tiles */
};

/* In the largest of three units that adds little. The first is for the bandwidth protocol, whose
 * fastest loops take whole tiles. */
static uint64_t round_part(uint64_t bytes, const struct bounds *bounds) {
    uint64_t unit = bytes > bounds->least_tiled_bytes         ? TILE_BYTES
                    : bytes >= 4 * (uint64_t)CACHE_LINE_BYTES ? CACHE_LINE_BYTES
                                                              : VECTOR_BYTES;
    return (bytes + unit - 1) & ~(unit - 1);
}

struct cut {
    uint64_t pieces;
    uint32_t piece_bytes;
    uint16_t channels;
};

/* Equal pieces, as many for each channel. */
static struct cut cut_chunk(uint64_t bytes, const struct bounds *bounds) {
    uint64_t channels = divide_up(bytes, MIN(bounds->min_piece_bytes, bounds->max_piece_bytes));
    uint64_t most = bounds->channels, multiple = bounds->channel_multiple;
    if (multiple > 1 && multiple <= most) {
        channels = roundup(channels, multiple);
        most -= most % multiple;
    }
    channels = MIN(channels, most);
    uint64_t rounds = divide_up(bytes, channels * bounds->max_piece_bytes);
    uint64_t piece_bytes = round_part(divide_up(bytes, channels * rounds), bounds);
    uint64_t pieces = divide_up(bytes, piece_bytes);
    return (struct cut){pieces, (uint32_t)piece_bytes, (uint16_t)MIN(channels, pieces)};
}

static uint64_t min_piece_bytes(const struct plan *plan, bool networked) {
    if (networked) return plan->rdma_gigabytes_s ? MIN_RDMA_PIECE_BYTES : MIN_TCP_PIECE_BYTES;
    return plan->on_gpu ? MIN_GPU_PIECE_BYTES : MIN_HOST_PIECE_BYTES;
}

/* Another channel shortens the pieces and adds a message, and the two are even at this length. */
static uint64_t worth_a_message(const struct plan *plan, uint64_t bytes, uint64_t least_bytes,
                                uint32_t message_bytes) {
    return plan->rdma_gigabytes_s
               ? MAX(least_bytes, (uint64_t)sqrtf((float)bytes * (float)message_bytes))
               : least_bytes;
}

/* ---- Collectives ---- */

static uint32_t host_slot_bytes(const struct plan *plan, bool latency) {
    return latency ? plan->local.line_bytes : plan->local.slot_bytes;
}

uint32_t cut_piece_limit(const struct plan *plan, struct way way) {
    const struct algorithm *row = &algorithms[way.algorithm];
    uint32_t bytes = host_slot_bytes(plan, way.latency);
    if (row->pattern == PATTERN_RING && !row->staged) {
        /* The ring's own code for lines polls them, which it must not where a NIC writes. */
        if (way.latency) return plan->networked ? 0 : bytes;
        return plan->ring_slot_bytes;
    }
    if (pattern_is_direct(row->pattern) && plan->rdma_gigabytes_s) {
        /* What is on its way to all peers together fills the NIC. */
        int peers = (row->staged ? plan->host_count : plan->nranks) - 1;
        return MIN(bytes,
                   MAX(plan->network.slot_bytes >> exchange_levels(peers), MIN_DIRECT_SLOT_BYTES));
    }
    if (row->pattern == PATTERN_CHAIN)
        return way.latency ? 0 : plan->chain_width == 1 ? plan->ring_slot_bytes : bytes;
    if (row->pattern != PATTERN_EXCHANGE) return bytes;
    /* The last level's slot holds a piece for half of the group. */
    uint32_t top_bytes = row->staged ? plan->network.slot_bytes >> way.latency : bytes;
    bytes = MIN(bytes,
                top_bytes >> (exchange_levels(row->staged ? plan->host_count : plan->nranks) - 1));
    return bytes >= VECTOR_BYTES ? bytes : 0;
}

bool cut_allows_zero_copy(const struct plan *plan) {
    return plan->direct && plan->shares_buffers && plan->nranks > 1;
}

/* A ring gives way to zero-copy only where traffic between all pairs does no harm. */
static bool gives_way_to_zero_copy(const struct work *work, const struct plan *plan) {
    if (work->scaling != SCALE_NONE || !cut_allows_zero_copy(plan)) return false;
    bool uniform = plan->worst_path <= PATH_NVSWITCH || !plan->on_gpu || plan->nranks == 2;
    return pattern_is_direct(work->pattern) ||
           (work->pattern == PATTERN_CHAIN && uniform && !work->has_chunks) ||
           (work->pattern == PATTERN_RING && uniform && !plan->forces_ring);
}

static void choose_zero_copy(struct work *work, const struct plan *plan) {
    uint64_t least_bytes = plan->on_gpu ? MIN_GPU_ZERO_COPY_BYTES : MIN_HOST_ZERO_COPY_BYTES;
    /* The FIFOs take longer the more they carry, and the more hops. */
    uint64_t shortcut_bytes = (uint64_t)MIN_SHORTCUT_BYTES * (kind_has_chunks(work->kind) ? 2 : 1) *
                              (plan->nranks == 2 ? 3 : 1);
    bool gives_way =
        work->total_bytes >= MIN(least_bytes, shortcut_bytes) && gives_way_to_zero_copy(work, plan);
    bool all_send_first = work->pattern != PATTERN_CHAIN &&
                          (work->kind == KIND_ALL_REDUCE || kind_has_chunks(work->kind));
    work->negotiates = gives_way && work->total_bytes >= least_bytes && !work->latency;
    work->tries_shortcut = plan->on_gpu && all_send_first &&
                           (work->negotiates || (gives_way && work->total_bytes >= shortcut_bytes));
}

/* A gate talks to every rank, in the latency protocol. */
static bool needs_gate(const struct work *work, const struct plan *plan) {
    return work->total_bytes >= MIN_GATED_BYTES && !work->latency &&
           plan->waiting_blocks < plan->blocks && plan->direct && !plan->networked;
}

static void cut_into_chunks(struct work *work, const struct plan *plan,
                            const struct bounds *bounds) {
    work->has_chunks = kind_has_chunks(work->kind) || work->pattern == PATTERN_TWO_SHOT ||
                       (work->pattern == PATTERN_RING && work->kind == KIND_ALL_REDUCE);
    int chunks = work->has_chunks ? plan->nranks : work->staged ? plan->rail_count : 1;
    if (work->pattern == PATTERN_CHAIN && !work->has_chunks) chunks = plan->chain_width;
    work->chunk_bytes = kind_has_chunks(work->kind) ? work->total_bytes / chunks
                        : chunks > 1 ? round_part(divide_up(work->total_bytes, chunks), bounds)
                                     : work->total_bytes;
    work->input_stride = work->kind == KIND_ALL_GATHER ? 0 : work->chunk_bytes;
    work->output_stride = work->kind == KIND_REDUCE_SCATTER ? 0 : work->chunk_bytes;
}

static int most_channels(const struct work *work, const struct plan *plan) {
    const struct algorithm *row = &algorithms[work->algorithm];
    /* These give a whole thread block to each channel, and the others half of one. */
    bool is_paired = pattern_strands(work) == 2 && (plan->on_gpu || work->staged);
    bool is_wide = pattern_is_direct(work->pattern) && work->latency;
    int channels = cut_blocks(work, plan) * (is_paired || is_wide ? 1 : 2);
    if (!plan->networked) return channels;
    int affordable = plan->rdma_gigabytes_s ? row->rdma_channels : row->tcp_channels;
    if (plan->rdma_gigabytes_s && pattern_is_direct(work->pattern))
        affordable = MAX(affordable, DIRECT_RDMA_LINKS /
                                         ((work->staged ? plan->host_count : plan->nranks) - 1));
    return MIN(MIN(channels, plan->network_channels), affordable);
}

/* Rails share a staged work evenly by themselves, but the NICs of one rank do not, nor do rings. */
static int channel_multiple(const struct work *work, const struct plan *plan) {
    if (!plan->rdma_gigabytes_s || work->total_bytes < MIN_SPREAD_BYTES) return 1;
    if (work->pattern == PATTERN_TREE) return plan->most_nics * TREE_COUNT;
    return plan->most_nics *
           (work->pattern == PATTERN_RING && !work->staged ? plan->ring_count : 1);
}

static uint64_t least_piece_bytes(const struct work *work, const struct plan *plan) {
    /* A one-shot of chunks has a piece for every peer in hand at once. */
    bool spread = work->pattern == PATTERN_ONE_SHOT && kind_has_chunks(work->kind);
    if (work->latency && !plan->networked) return MIN_LATENCY_PIECE_BYTES / (spread ? 2 : 1);
    uint64_t bytes = min_piece_bytes(plan, plan->networked);
    if (work->latency) bytes /= 8;
    /* An exchange puts many pieces into one message. */
    if (plan->networked && work->pattern == PATTERN_EXCHANGE)
        bytes = MAX(bytes / plan->host_count, CACHE_LINE_BYTES);
    return bytes;
}

/* A broadcast writes slots of both kinds in one move, so its pieces go one at a time. */
static void cut_into_batches(struct work *work, const struct plan *plan) {
    uint32_t room = host_slot_bytes(plan, work->latency) / work->piece_bytes;
    work->batch = work->kind == KIND_BROADCAST ? 1 : MIN(room, UINT16_MAX);
    work->root_index = plan->host_of[work->root];
    work->root_rail = plan->rail_of[work->root];
}

/* Pieces leave room in a slot for a wider carry. A reduce-scatter takes the chunks of all members
 * through the same channels. A second piece of lead covers a network's latency, but within a host
 * only pushes slots out of the cache; more than two links' slots would deadlock. */
static struct cut cut_for_chain(struct work *work, const struct plan *plan, struct bounds bounds) {
    uint64_t chunks = work->has_chunks ? plan->nranks / plan->chain_width : 1;
    work->widening = type_is_narrow_float(work->type) ? sizeof(float) / type_bytes(work->type) : 1;
    work->lead = plan->networked ? 2 : 1;
    work->batch = 1;
    work->root_index = work->root / plan->chain_width;
    bounds.max_piece_bytes /= work->widening;
    int most_channels = bounds.channels;
    struct cut cut = cut_chunk(work->chunk_bytes, &bounds);
    cut.pieces *= chunks;
    cut.channels = MIN(cut.channels * chunks, (uint64_t)most_channels);
    return cut;
}

void cut_work(struct work *work, const struct plan *plan, struct way way, int channel_limit) {
    const struct algorithm *row = &algorithms[way.algorithm];
    work->algorithm = way.algorithm;
    work->pattern = row->pattern;
    work->staged = row->staged;
    work->latency = way.latency;
    work->nics = plan->most_nics;
    work->gated = needs_gate(work, plan);
    /* What whole tiles add is taken from the last parts, and so from the last NICs. */
    uint64_t least_tiles = plan->rdma_gigabytes_s ? 16 * (uint64_t)plan->largest_host : 2;
    struct bounds bounds = {least_piece_bytes(work, plan), cut_piece_limit(plan, way),
                            MIN(most_channels(work, plan), channel_limit),
                            channel_multiple(work, plan),
                            work->latency ? UINT64_MAX : least_tiles * TILE_BYTES};
    cut_into_chunks(work, plan, &bounds);
    /* For each message, a team also moves a piece for every other rail. */
    if (work->pattern != PATTERN_EXCHANGE)
        bounds.min_piece_bytes =
            worth_a_message(plan, work->chunk_bytes, bounds.min_piece_bytes,
                            MESSAGE_BYTES / plan->largest_host / (work->latency ? 2 : 1));
    work->root_index = work->root;
    struct cut cut = work->pattern == PATTERN_CHAIN ? cut_for_chain(work, plan, bounds)
                                                    : cut_chunk(work->chunk_bytes, &bounds);
    work->pieces = cut.pieces;
    work->piece_bytes = cut.piece_bytes;
    work->channels = cut.channels;
    choose_zero_copy(work, plan);
    if (work->staged) cut_into_batches(work, plan);
}

/* ---- Sends and receives ---- */

static bool is_pumped(const struct plan *plan, int rank, int peer) {
    return peer != rank && plan_transport(plan, rank, peer) == TRANSPORT_NETWORK;
}

/* A rank's links for sends to one peer on another host. */
struct transfer_links {
    int channels;
    uint32_t slot_bytes;
    int wide_channels; /* after the others, with slots of the full size, for long transfers */
};

/* So that an all-to-all keeps to a budget of memory and of sockets, whatever the number of ranks.
 */
static struct transfer_links network_transfer_links(const struct plan *plan) {
    int ends = 2 * MAX(plan->nranks - plan->largest_host, 1);
    int most = !plan->on_gpu            ? 1
               : plan->rdma_gigabytes_s ? RDMA_TRANSFER_CHANNELS
                                        : TCP_TRANSFER_CHANNELS;
    struct transfer_links links = {
        MIN(MIN(most, plan->transfer_channels), MAX(ALL_TO_ALL_SOCKETS / ends, 1)),
        NETWORK_TRANSFER_SLOT_BYTES, 0};
    while ((uint64_t)(SMALL_SENDS + TRANSFER_DEPTH * (links.channels - 1)) * links.slot_bytes *
                   ends >
               cut_transfer_limits.all_to_all_bytes &&
           links.slot_bytes > LEAST_TRANSFER_SLOT_BYTES)
        if (links.channels > TCP_TRANSFER_CHANNELS ||
            (links.channels > 1 && links.slot_bytes <= MIN_DIRECT_SLOT_BYTES))
            links.channels /= 2;
        else
            links.slot_bytes /= 2;
    if (plan->on_gpu && links.channels < MIN(TCP_TRANSFER_CHANNELS, plan->transfer_channels))
        links.wide_channels = MIN(WIDE_TRANSFER_CHANNELS, plan->transfer_channels - links.channels);
    return links;
}

/* Small sends all take the first channel. A kernel keeps the credit for the last slot that it
 * received until the next one runs, so between GPUs that link needs more slots than sends. */
struct fifo_size cut_transfer_link(const struct plan *plan, int rank, int peer, int channel) {
    if (is_pumped(plan, rank, peer)) {
        struct transfer_links links = network_transfer_links(plan);
        if (channel >= links.channels) return (struct fifo_size){2, NETWORK_TRANSFER_SLOT_BYTES, 0};
        return (struct fifo_size){channel == 0 ? SMALL_SENDS : TRANSFER_DEPTH, links.slot_bytes, 0};
    }
    uint32_t first_depth = plan->on_gpu ? 2 * SMALL_SENDS : SMALL_SENDS;
    return (struct fifo_size){channel == 0 ? first_depth : plan->local.depth,
                              plan->transfer_slot_bytes, 0};
}

/* The wide links take less memory than the transfer that opens them, and no GPU has room for an
 * all-to-all of that size among thousands of ranks. */
static bool is_long(const struct transfer *transfer, const struct plan *plan) {
    return transfer->bytes >= cut_transfer_limits.long_bytes * howmany(plan->nranks, KIB);
}

void cut_transfer(struct transfer *transfer, const struct plan *plan, int rank) {
    bool pumped = is_pumped(plan, rank, transfer->peer);
    struct transfer_links links = {plan->transfer_channels, plan->transfer_slot_bytes, 0};
    if (pumped) links = network_transfer_links(plan);
    transfer->leading = links.wide_channels && is_long(transfer, plan) ? links.channels : 0;
    if (transfer->leading)
        links = (struct transfer_links){links.wide_channels, NETWORK_TRANSFER_SLOT_BYTES, 0};
    struct bounds bounds = {min_piece_bytes(plan, pumped), links.slot_bytes, links.channels, 1,
                            2 * (uint64_t)TILE_BYTES};
    if (pumped)
        bounds.min_piece_bytes =
            worth_a_message(plan, transfer->bytes, bounds.min_piece_bytes, MESSAGE_BYTES);
    struct cut cut = cut_chunk(transfer->bytes, &bounds);
    transfer->piece_bytes = cut.piece_bytes;
    transfer->channels = transfer->leading + cut.channels;
}
