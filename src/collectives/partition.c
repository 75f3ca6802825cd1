#include "collectives/partition.h"
#include "collectives/rail_patterns.h"
#include "collectives/routes.h"
#include "collectives/zero_copy.h"
#include <math.h>
#include <sys/param.h>

enum {
    KIB = 1024,
    CACHE_LINE_BYTES = 128,
    TILE_BYTES = 8 * KIB,
    /* Pieces shorter than these are not worth another channel. */
    MIN_LATENCY_PIECE_BYTES = KIB,
    MIN_GPU_PIECE_BYTES = 4 * KIB,
    MIN_HOST_PIECE_BYTES = 32 * KIB,
    MIN_RDMA_PIECE_BYTES = 16 * KIB,
    MIN_TCP_PIECE_BYTES = 128 * KIB,
    MIN_SPREAD_BYTES = 256 * KIB, /* From this size, every NIC gets an equal share. */
    MIN_GATED_BYTES = 12 << 20,   /* From this size, more blocks gain more than a gate costs. */
    /* From these sizes, zero-copy saves more than its handshake costs. */
    MIN_GPU_ZERO_COPY_BYTES = 2 << 20,
    MIN_HOST_ZERO_COPY_BYTES = 256 * KIB,
    MIN_HANDSHAKE_BYTES = 512 * KIB,
    /* These are for sends and receives over a network. */
    EFFICIENT_TRANSFER_SLOT_BYTES = 64 * KIB,
    NETWORK_TRANSFER_SLOT_BYTES = 256 * KIB,
    RDMA_TRANSFER_CHANNELS = 8,
    TCP_TRANSFER_CHANNELS = 4,
    WIDE_TRANSFER_CHANNELS = 4,
    TRANSFER_DEPTH = 4,
    LEAST_TRANSFER_SLOT_BYTES = 2 * KIB,
    ALL_TO_ALL_SOCKETS = 640,
    /* A team moves this much in the time that a proxy and its NIC spend on one more message. */
    MESSAGE_BYTES = 24 * KIB,
};
_Static_assert((int)SMALL_SEND_BYTES <= (int)MIN_GPU_PIECE_BYTES, "a small send takes one slot");

struct transfer_limits partition_transfer_limits = {.all_to_all_bytes = 192 << 20,
                                                    .long_bytes = 4 << 20};

/* The result is at least one, since even an empty array takes a piece. */
static uint64_t divide_up(uint64_t a, uint64_t b) { return a <= b || b == 0 ? 1 : howmany(a, b); }

/* Rounds up to the largest of three units that adds little. Tiles are for the bandwidth protocol,
 * whose fastest loops take whole ones. */
static uint64_t round_part(uint64_t bytes, const struct piece_limits *limits) {
    uint64_t unit = bytes > limits->least_tiled_bytes         ? TILE_BYTES
                    : bytes >= 4 * (uint64_t)CACHE_LINE_BYTES ? CACHE_LINE_BYTES
                                                              : PIECE_ALIGNMENT;
    return (bytes + unit - 1) & ~(unit - 1);
}

struct partition {
    uint64_t pieces;
    uint32_t piece_bytes;
    uint16_t channels;
};

/* Over RDMA, another channel shortens the pieces but adds a message. The gain and the cost are
 * equal for pieces of the geometric mean of the chunk and `message_bytes`. */
static uint64_t shortest_piece(const struct plan *plan, uint64_t bytes,
                               const struct piece_limits *limits) {
    if (!plan->rdma_gigabytes_s) return limits->min_bytes;
    return MAX(limits->min_bytes, (uint64_t)sqrtf((float)bytes * (float)limits->message_bytes));
}

/* Divides a chunk into equal pieces, the same number for each channel. */
static struct partition partition_chunk(const struct plan *plan, uint64_t bytes,
                                        const struct piece_limits *limits) {
    uint64_t min_bytes = shortest_piece(plan, bytes, limits);
    uint64_t channels = divide_up(bytes, MIN(min_bytes, limits->max_bytes));
    uint64_t most = limits->channels, multiple = limits->channel_multiple;
    if (multiple > 1 && multiple <= most) {
        channels = roundup(channels, multiple);
        most -= most % multiple;
    }
    channels = MIN(channels, most);
    uint64_t rounds = divide_up(bytes, channels * limits->max_bytes);
    uint64_t piece_bytes = round_part(divide_up(bytes, channels * rounds), limits);
    uint64_t pieces = divide_up(bytes, piece_bytes);
    channels = MIN(channels, pieces) * limits->chunks_in_series;
    return (struct partition){pieces * limits->chunks_in_series, (uint32_t)piece_bytes,
                              (uint16_t)MIN(channels, (uint64_t)limits->channels)};
}

/* Deals the pieces of the largest host's chunks out to the rails, as uneven_stages.h describes. A
 * chunk gets as many pieces as give each channel the same number of rounds. */
static struct partition deal_to_rails(const struct plan *plan, uint64_t bytes,
                                      const struct piece_limits *limits) {
    uint64_t chunks = plan->nodes.largest, rails = plan->rail_count, most = limits->channels;
    struct piece_limits of_member = *limits;
    of_member.chunks_in_series = 1;
    uint64_t channels = partition_chunk(plan, bytes * chunks / rails, &of_member).channels;
    channels = MIN(MAX(channels, divide_up(chunks, rails)), most);
    uint64_t rounds = divide_up(divide_up(bytes, limits->max_bytes) * chunks, channels * rails);
    uint64_t piece_bytes = round_part(divide_up(bytes, channels * rounds * rails / chunks), limits);
    uint64_t pieces = divide_up(divide_up(bytes, piece_bytes) * chunks, rails);
    channels = MIN(channels, pieces) * limits->chunks_in_series;
    return (struct partition){pieces * limits->chunks_in_series, (uint32_t)piece_bytes,
                              (uint16_t)MIN(channels, most)};
}

static uint64_t min_piece_bytes(const struct plan *plan, bool networked) {
    if (networked) return plan->rdma_gigabytes_s ? MIN_RDMA_PIECE_BYTES : MIN_TCP_PIECE_BYTES;
    return plan->on_gpu ? MIN_GPU_PIECE_BYTES : MIN_HOST_PIECE_BYTES;
}

/* ---- Collectives ---- */

static uint32_t host_slot_bytes(const struct plan *plan, bool latency) {
    return latency ? plan->local.line_bytes : plan->local.slot_bytes;
}

uint32_t partition_piece_limit(const struct plan *plan, struct variant variant) {
    const struct algorithm *row = &algorithms[variant.algorithm];
    uint32_t bytes = host_slot_bytes(plan, variant.latency);
    return row->piece_limit ? row->piece_limit(row, plan, variant.latency, bytes) : bytes;
}

bool partition_allows_zero_copy(const struct plan *plan) {
    return plan->direct && plan->shares_buffers && plan->nranks > 1;
}

static void choose_zero_copy(struct work *work, const struct plan *plan) {
    const struct algorithm *row = algorithm_of(work);
    uint64_t least_bytes = plan->on_gpu ? MIN_GPU_ZERO_COPY_BYTES : MIN_HOST_ZERO_COPY_BYTES;
    /* The handshake pays later where the FIFOs carry less, or make fewer hops. */
    uint64_t handshake_bytes = (uint64_t)MIN_HANDSHAKE_BYTES *
                               (kind_has_chunks(work->kind) ? 2 : 1) * (plan->nranks == 2 ? 3 : 1);
    if (row->uses_multicast) handshake_bytes = 1; /* It replaces a step, and so costs no hop. */
    bool is_allowed = work->total_bytes >= MIN(least_bytes, handshake_bytes) &&
                      work->scaling == SCALE_NONE && partition_allows_zero_copy(plan) &&
                      row->allows_zero_copy && row->allows_zero_copy(plan, work);
    bool is_large = work->total_bytes >= least_bytes && !work->latency;
    bool all_send_first = plan->on_gpu && row->sends_first && !work_has_root(work);
    work->must_answer = is_allowed && is_large && !all_send_first;
    work->tries_handshake =
        is_allowed && all_send_first && (is_large || work->total_bytes >= handshake_bytes);
}

/* A gate needs latency-protocol links between all pairs of ranks. */
static bool needs_gate(const struct work *work, const struct plan *plan) {
    return work->total_bytes >= MIN_GATED_BYTES && !work->latency &&
           plan->waiting_blocks < plan->blocks && plan->direct && !plan->networked;
}

static void divide_into_chunks(struct work *work, const struct plan *plan,
                               const struct piece_limits *limits) {
    const struct algorithm *row = algorithm_of(work);
    int chunks = algorithm_rails(row, plan) * (work->has_chunks ? algorithm_members(row, plan) : 1);
    work->chunk_bytes = kind_has_chunks(work->kind) ? work->total_bytes / plan->nranks
                        : chunks > 1 ? round_part(divide_up(work->total_bytes, chunks), limits)
                                     : work->total_bytes;
    work->input_stride = work->kind == KIND_ALL_GATHER ? 0 : work->chunk_bytes;
    work->output_stride = work->kind == KIND_REDUCE_SCATTER ? 0 : work->chunk_bytes;
}

/* Whether the work goes round a ring whose every hop is a network link between GPUs. */
static bool circles_the_network(const struct work *work, const struct plan *plan) {
    return work->stages == STAGES_BY_RAIL && work->rail_pattern == RAIL_PATTERN_ring &&
           !work_has_root(work) && !work->latency && plan->on_gpu && plan->networked &&
           plan->nodes.count == plan->domains.count;
}

/* With a pair of pieces for every team, such a ring waits for its NICs and not for its hops. More
 * blocks would then only take multiprocessors from the kernels that run beside it. */
int partition_blocks(const struct work *work, const struct plan *plan) {
    int most = work->gated ? plan->blocks : plan->waiting_blocks;
    if (!circles_the_network(work, plan) || !plan->rdma_gigabytes_s) return most;
    int enough =
        algorithm_of(work)->has_wire_type ? plan->wire_ring_blocks : plan->rail_ring_blocks;
    uint64_t pairs_bytes = 4 * (uint64_t)enough * plan->local.slot_bytes * plan->nranks;
    return work->total_bytes >= pairs_bytes ? MIN(most, enough) : most;
}

static int most_channels(const struct work *work, const struct plan *plan) {
    const struct algorithm *row = algorithm_of(work);
    /* A channel usually gets one team, which is half of a thread block. */
    bool takes_block = (work->has_two_directions && (plan->on_gpu || work->stages)) ||
                       (row->latency_takes_block && work->latency);
    int channels = partition_blocks(work, plan) * (takes_block ? 1 : 2);
    if (!plan->networked) return channels;
    int affordable = row->tcp_channels;
    if (plan->rdma_gigabytes_s)
        affordable = MAX(row->rdma_channels, row->rdma_links / (algorithm_members(row, plan) - 1));
    return MIN(MIN(channels, plan->network_channels), affordable);
}

/* Channels take a rank's NICs in turn, and its rings or trees too. With a multiple of this many
 * channels, each carries an equal share. */
static int channel_multiple(const struct work *work, const struct plan *plan) {
    if (!plan->rdma_gigabytes_s || work->total_bytes < MIN_SPREAD_BYTES) return 1;
    return plan->most_nics * routes_of_kind(plan, work->route);
}

static uint64_t least_piece_bytes(const struct work *work, const struct plan *plan) {
    if (work->latency && !plan->networked) return MIN_LATENCY_PIECE_BYTES;
    return min_piece_bytes(plan, plan->networked) / (work->latency ? 8 : 1);
}

static struct piece_limits limits_of(const struct work *work, const struct plan *plan,
                                     int channel_limit) {
    /* Rounding up to tiles shortens the last parts, and so unbalances the NICs of a host. */
    uint64_t least_tiles = plan->rdma_gigabytes_s ? 16 * (uint64_t)plan->nodes.largest : 2;
    int channels = most_channels(work, plan);
    return (struct piece_limits){
        .min_bytes = least_piece_bytes(work, plan),
        .max_bytes = partition_piece_limit(plan, (struct variant){work->algorithm, work->latency}),
        /* For each message, a team also moves a piece for every other rail. */
        .message_bytes = MESSAGE_BYTES / plan->nodes.largest / (work->latency ? 2 : 1),
        .channels = MIN(channels, channel_limit),
        .channel_multiple = channel_multiple(work, plan),
        .least_tiled_bytes = work->latency ? UINT64_MAX : least_tiles * TILE_BYTES,
        .chunks_in_series = 1};
}

/* The lowest class that holds any of the work's messages over the network, or zero. */
static int line_class_of(const struct work *work, const struct plan *plan) {
    const struct algorithm *row = algorithm_of(work);
    if (!work->latency || !plan->on_gpu || !plan->networked) return 0;
    uint64_t pieces = row->pieces_per_slot ? algorithm_members(row, plan) / 2 : 1;
    for (int line_class = 1; line_class <= FIFO_LINE_CLASSES; line_class++)
        if (2 * pieces * work->piece_bytes <= fifo_line_class_bytes(line_class)) return line_class;
    return 0;
}

/* Finds the root in the pattern's group, and sets the batch that stages take. */
static void fit_to_stages(struct work *work, const struct plan *plan) {
    work->root_index = work->root;
    if (work->stages == STAGES_IN_RANK_ORDER) {
        work->batch = 1;
        work->root_index = work->root / plan->chain_width;
        work->root_local = work->root % plan->chain_width;
    } else if (work->stages == STAGES_BY_RAIL) {
        /* One move of a broadcast writes slots both within the host and along the rail, at the same
         * offset, so it cannot be batched. */
        uint32_t room = MAX(host_slot_bytes(plan, work->latency) / work->piece_bytes, 1);
        work->batch = work->kind == KIND_BROADCAST ? 1 : MIN(room, UINT16_MAX);
        work->root_index = plan->nodes.of[work->root];
        work->root_local = plan->rail_of[work->root];
    }
    if (algorithm_is_uneven(algorithm_of(work), plan)) {
        work->root_index = plan->nodes.of[work->root];
        work->root_local = plan->nodes.index[work->root];
    }
}

void partition_work(struct work *work, const struct plan *plan, struct variant variant,
                    int channel_limit) {
    const struct algorithm *row = &algorithms[variant.algorithm];
    algorithm_apply(work, plan, variant);
    work->gated = needs_gate(work, plan);
    struct piece_limits limits = limits_of(work, plan, channel_limit);
    if (row->adjust_partition) row->adjust_partition(work, plan, &limits);
    divide_into_chunks(work, plan, &limits);
    struct partition partition = kind_has_chunks(work->kind) && algorithm_is_uneven(row, plan)
                                     ? deal_to_rails(plan, work->chunk_bytes, &limits)
                                     : partition_chunk(plan, work->chunk_bytes, &limits);
    work->pieces = partition.pieces;
    work->piece_bytes = partition.piece_bytes;
    work->channels = partition.channels;
    work->pairs_pieces = circles_the_network(work, plan);
    work->line_class = line_class_of(work, plan);
    choose_zero_copy(work, plan);
    fit_to_stages(work, plan);
}

/* ---- Sends and receives ---- */

static bool is_proxied(const struct plan *plan, int rank, int peer) {
    return peer != rank && plan_transport(plan, rank, peer) == TRANSPORT_NETWORK;
}

/* A rank's links for sends to one peer on another host. */
struct transfer_links {
    int channels;
    uint32_t slot_bytes;
    int wide_channels; /* These follow the others, and have full-size slots for long transfers. */
};

/* Shrinks the links until an all-to-all fits a budget of memory and of sockets, whatever the number
 * of ranks. */
static struct transfer_links network_transfer_links(const struct plan *plan) {
    int ends = 2 * MAX(plan->nranks - plan->domains.largest, 1);
    int most = !plan->on_gpu            ? 1
               : plan->rdma_gigabytes_s ? RDMA_TRANSFER_CHANNELS
                                        : TCP_TRANSFER_CHANNELS;
    struct transfer_links links = {
        MIN(MIN(most, plan->transfer_channels), MAX(ALL_TO_ALL_SOCKETS / ends, 1)),
        NETWORK_TRANSFER_SLOT_BYTES, 0};
    while ((uint64_t)(SMALL_SENDS + TRANSFER_DEPTH * (links.channels - 1)) * links.slot_bytes *
                   ends >
               partition_transfer_limits.all_to_all_bytes &&
           links.slot_bytes > LEAST_TRANSFER_SLOT_BYTES)
        if (links.channels > TCP_TRANSFER_CHANNELS ||
            (links.channels > 1 && links.slot_bytes <= EFFICIENT_TRANSFER_SLOT_BYTES))
            links.channels /= 2;
        else
            links.slot_bytes /= 2;
    if (plan->on_gpu && links.channels < MIN(TCP_TRANSFER_CHANNELS, plan->transfer_channels))
        links.wide_channels = MIN(WIDE_TRANSFER_CHANNELS, plan->transfer_channels - links.channels);
    return links;
}

/* Small sends all take the first channel. A kernel keeps the credit for the last slot that it
 * received until the next one runs, so between GPUs that link needs more slots than sends. */
struct fifo_size partition_transfer_link(const struct plan *plan, int rank, int peer, int channel) {
    if (is_proxied(plan, rank, peer)) {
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
    return transfer->bytes >= partition_transfer_limits.long_bytes * howmany(plan->nranks, KIB);
}

void partition_transfer(struct transfer *transfer, const struct plan *plan, int rank) {
    bool proxied = is_proxied(plan, rank, transfer->peer);
    struct transfer_links links = {plan->transfer_channels, plan->transfer_slot_bytes, 0};
    if (proxied) links = network_transfer_links(plan);
    transfer->leading = links.wide_channels && is_long(transfer, plan) ? links.channels : 0;
    if (transfer->leading)
        links = (struct transfer_links){links.wide_channels, NETWORK_TRANSFER_SLOT_BYTES, 0};
    struct piece_limits limits = {.min_bytes = min_piece_bytes(plan, proxied),
                                  .max_bytes = links.slot_bytes,
                                  .message_bytes = proxied ? MESSAGE_BYTES : 0,
                                  .channels = links.channels,
                                  .channel_multiple = 1,
                                  .least_tiled_bytes = 2 * (uint64_t)TILE_BYTES,
                                  .chunks_in_series = 1};
    struct partition partition = partition_chunk(plan, transfer->bytes, &limits);
    transfer->piece_bytes = partition.piece_bytes;
    transfer->channels = transfer->leading + partition.channels;
}
