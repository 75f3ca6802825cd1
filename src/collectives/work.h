/* One rank's share of a collective, and the words in which step patterns describe it.
 *
 * The array is cut into chunks, one for each rank or just one, and every chunk alike into pieces.
 * Channel c takes pieces c, c + channels and so on, each through the same series of steps. A step
 * waits for slots, moves data, and hands slots on. Shared with kernels. */
#ifndef COMM_COLLECTIVES_WORK_H
#define COMM_COLLECTIVES_WORK_H

#include "base/signature.h"

enum pattern {
    PATTERN_RING,
    PATTERN_TREE,
    PATTERN_EXCHANGE,
    PATTERN_ONE_SHOT,
    PATTERN_TWO_SHOT,
    PATTERN_CHAIN
};

/* A pattern numbers a rank's neighbours as ports, and names sets of them by bits. One port stands
 * for the rank's own buffers: the input as a source, the output as a target. */
enum { MAX_PORTS = 32, TREE_PORTS = 4 };

enum scaling { SCALE_NONE, SCALE_BY_VALUE, SCALE_BY_POINTER };

/* The fields before `toward_root` are the same on every rank. */
struct work {
    uint64_t signature;
    uint64_t total_bytes, chunk_bytes;
    uint64_t input_stride, output_stride; /* between chunks; zero in a buffer that holds one */
    uint64_t pieces;
    uint32_t piece_bytes;
    int32_t root;
    int32_t root_index; /* in the group that the pattern runs on */
    int32_t divisor;    /* of a finished reduction */
    uint16_t channels;
    uint16_t batch; /* in stages: how many pieces a slot within the host holds */
    uint8_t kind, type;
    uint8_t op;         /* sum, product, minimum or maximum */
    uint8_t latency;    /* the protocol */
    uint8_t negotiates; /* as zero_copy.h describes */
    uint8_t gated;      /* see plan.waiting_blocks */
    uint8_t algorithm;  /* its row in the table */
    uint8_t pattern;
    uint8_t staged;     /* the pattern runs along the rail, as stages.h describes */
    uint8_t has_chunks; /* for the pattern: one for each member of its group */
    uint8_t root_rail;
    uint8_t nics;     /* plan.most_nics */
    uint8_t widening; /* in a chain: how many times the carry is wider than an element */
    uint8_t lead;     /* in a chain: by how many pieces a member is ahead of the next */

    uint8_t toward_root[2]; /* in each tree, the bit of the port that leads to `root`, or zero */
    uint8_t tries_shortcut; /* of zero_copy.h */
    uint8_t scaling;        /* the input is multiplied by `scale` as it is read */
    uint64_t scale;         /* the bits of an accumulator, or the address of an element */
    const char *input;
    char *output;
};

/* A rank's place in one ring or tree over a group: the world, or its rail. Members of the group go
 * by their index in it. The other patterns need only the first two fields. */
struct route {
    int32_t index, size;
    int32_t position;               /* in a ring; in a chain, among the ranks of its member */
    int32_t neighbours[TREE_PORTS]; /* ring: previous, next; tree: children, then parent; or -1 */
    int16_t rail, rail_count;       /* along a rail: this rank's, and the size of a host */
    const int32_t *ranks; /* of a ring over the world by position; along a rail, plan.rails */
};

/* A rank's routes, in their order. */
enum {
    TREE_COUNT = 2,
    WORLD_TREES = 0,
    RAIL_TREES = 2,
    RAIL_RING = 4,
    CHAIN_ROUTE = 5,
    WORLD_RINGS = 6
};

/* A rank sends twice as much in one tree as in the other, so each of its NICs must serve both. */
PORTABLE int work_tree(const struct work *work, int channel) {
    return (work->nics > 1 ? channel / work->nics : channel) % TREE_COUNT;
}

PORTABLE int route_index(const struct work *work, int channel, int ring_count) {
    if (work->pattern == PATTERN_CHAIN) return CHAIN_ROUTE;
    if (work->pattern != PATTERN_RING)
        return (work->staged ? RAIL_TREES : WORLD_TREES) + work_tree(work, channel);
    return work->staged ? RAIL_RING : WORLD_RINGS + (ring_count > 1 ? channel % ring_count : 0);
}

/* Never includes the own port. A slot may be awaited in one step and released in a later one. */
struct step {
    uint32_t await, release;
    uint32_t fill, send; /* a slot may be filled over several steps, of which the last sends it */
    uint32_t sent_bytes; /* covers all that the moves write into any one slot */
    uint32_t moves;      /* independent of each other */
    uint32_t
        host_offset; /* in stages: where, by the moves' offsets, a slot within the host begins */
};

/* Folds the sources in port order, and writes the result to every target. */
struct move {
    uint32_t from, to;
    uint32_t bytes;
    uint32_t from_offset, to_offset; /* within slots */
    bool finishes;                   /* the fold is complete, so the divisor applies */
    int32_t chunk;
    uint64_t input_offset, output_offset;
};

PORTABLE bool pattern_is_direct(int pattern) {
    return pattern == PATTERN_ONE_SHOT || pattern == PATTERN_TWO_SHOT;
}

PORTABLE uint32_t port_bit(int port) { return 1U << port; }

/* `value` modulo `count`, for a value between -count and 2 * count: a GPU divides slowly. */
PORTABLE int wrap(int value, int count) {
    return value < 0 ? value + count : value >= count ? value - count : value;
}

PORTABLE uint32_t piece_length(uint64_t start, uint64_t end, uint32_t piece_bytes) {
    return start >= end ? 0 : end - start < piece_bytes ? (uint32_t)(end - start) : piece_bytes;
}

/* Moves one piece of one chunk. The last chunks of an array may be short or empty. */
PORTABLE struct move work_move(const struct work *work, int chunk, uint64_t piece, uint32_t from,
                               uint32_t to) {
    uint64_t start = piece * work->piece_bytes, before = chunk * work->chunk_bytes;
    uint64_t end = before + work->chunk_bytes;
    if (end > work->total_bytes) end = work->total_bytes;
    struct move move = {from,
                        to,
                        piece_length(before + start, end, work->piece_bytes),
                        0,
                        0,
                        false,
                        chunk,
                        chunk * work->input_stride + start,
                        chunk * work->output_stride + start};
    return move;
}

PORTABLE uint64_t work_input_bytes(const struct work *work, int rank) {
    if (work->kind == KIND_BROADCAST && rank != work->root) return 0;
    return work->kind == KIND_ALL_GATHER ? work->chunk_bytes : work->total_bytes;
}

PORTABLE uint64_t work_output_bytes(const struct work *work, int rank) {
    if (work->kind == KIND_REDUCE && rank != work->root) return 0;
    return work->kind == KIND_REDUCE_SCATTER ? work->chunk_bytes : work->total_bytes;
}

struct byte_range {
    uint64_t offset, bytes;
};

/* The part of the output that is the rank's input and already holds its right result, which a
 * failure must not overwrite. Only calls in place have one: the rank's own chunk in an all-gather,
 * the root's buffer in a broadcast, and a reduction of one rank that does not scale. */
PORTABLE struct byte_range work_kept_range(const struct work *work, int rank, int nranks) {
    struct byte_range kept = {0, 0};
    uint64_t offset = work->kind == KIND_ALL_GATHER ? rank * work->chunk_bytes : 0;
    bool is_result = !kind_reduces(work->kind) || (nranks == 1 && work->scaling == SCALE_NONE);
    if (is_result && (uintptr_t)work->input == (uintptr_t)work->output + offset) {
        kept.offset = offset;
        kept.bytes = work_input_bytes(work, rank);
    }
    return kept;
}

/* What a failure fills with 0xFF bytes: part 0 lies before the kept range, and part 1 after it. */
enum { POISONED_PARTS = 2 };

PORTABLE struct byte_range work_poisoned_range(const struct work *work, int rank, int nranks,
                                               int part) {
    struct byte_range kept = work_kept_range(work, rank, nranks);
    uint64_t start = part ? kept.offset + kept.bytes : 0;
    struct byte_range range = {start, (part ? work_output_bytes(work, rank) : kept.offset) - start};
    return range;
}

/* The step that consists of one move. */
PORTABLE struct step step_around(struct move move, int own_port) {
    uint32_t links = ~port_bit(own_port);
    struct step step = {
        move.from & links, move.from & links, move.to & links, move.to & links, move.bytes, 1, 0};
    return step;
}

/* ---- Sends and receives: one chunk, cut the same way, over links of their own ---- */

/* At least SMALL_SENDS sends to a peer, of up to SMALL_SEND_BYTES, end before they are received. */
enum { SMALL_SENDS = 8, SMALL_SEND_BYTES = 4096 };

/* In each direction, how many of a group are sure to progress together. */
enum { MAX_TRANSFERS = 32 };

struct transfer {
    const char *input; /* of a send */
    char *output;      /* of a receive, or of a send to the own rank */
    uint64_t bytes;
    uint32_t piece_bytes;
    int32_t peer;
    int32_t after; /* -1, or which transfer of its list must move each byte of the buffer first */
    uint16_t channels;
    bool sending;
    /* So many of the first channels are too narrow for its pieces. Each takes an empty one, so that
     * it still pairs with a transfer of another size, as a mismatch. */
    uint8_t leading;
};

/* A failure leaves a copy onto itself alone, since that buffer already holds its right result. */
PORTABLE bool transfer_is_poisoned(const struct transfer *transfer) {
    return transfer->output && transfer->output != transfer->input;
}

/* The channels that take its pieces in turn. */
PORTABLE uint32_t transfer_width(const struct transfer *transfer) {
    return transfer->channels - transfer->leading;
}

PORTABLE uint64_t transfer_first_start(const struct transfer *transfer, int channel) {
    if (channel < transfer->leading) return transfer->bytes;
    return (uint64_t)(channel - transfer->leading) * transfer->piece_bytes;
}

/* An empty transfer still takes one slot, so that it pairs with its other half. */
PORTABLE bool transfer_has_piece(const struct transfer *transfer, uint64_t start) {
    return start < transfer->bytes || start == 0;
}

PORTABLE uint64_t transfer_signature(const struct transfer *transfer) {
    return signature_pack(transfer->bytes, KIND_TRANSFER, 0, 0);
}

#endif
