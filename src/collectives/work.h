/* One rank's share of a collective: the call, its algorithm, and how its array is partitioned.
 *
 * The array is divided into chunks, such as one for each rank, and every chunk into pieces of equal
 * length. Channel c takes pieces c, c + channels and so on, each through the same series of steps.
 * Shared with kernels. */
#ifndef COMM_COLLECTIVES_WORK_H
#define COMM_COLLECTIVES_WORK_H

#include "base/signature.h"

enum scaling { SCALE_NONE, SCALE_BY_VALUE, SCALE_BY_POINTER };

/* Whether a pattern runs on hosts, between a scatter and a gather inside each (see stages.h). */
enum stages {
    STAGES_NONE,          /* The pattern is flat: its members are ranks. */
    STAGES_BY_RAIL,       /* A host folds its ranks in the order of their rails. */
    STAGES_IN_RANK_ORDER, /* A host folds its ranks in the order of their numbers. */
};

/* The fields before `toward_root` are the same on every rank. */
struct work {
    uint64_t signature;
    uint64_t total_bytes, chunk_bytes;
    uint64_t input_stride, output_stride; /* between chunks; zero if the buffer holds only one */
    uint64_t pieces;
    uint32_t piece_bytes;
    int32_t root;
    int32_t root_index; /* the root's member in the group that the pattern runs on */
    int32_t divisor;    /* A finished reduction is divided by this. */
    uint16_t channels;
    uint16_t batch; /* With stages, a slot within the host takes this many pieces. */
    uint8_t kind, type;
    uint8_t op;           /* sum, product, minimum or maximum */
    uint8_t latency;      /* It uses the latency protocol, and not the bandwidth protocol. */
    uint8_t must_answer;  /* Every rank takes part in the handshake of zero_copy.h. */
    uint8_t gated;        /* A gate kernel runs before it; see plan.waiting_blocks. */
    uint8_t algorithm;    /* the index of its row in the table of algorithms */
    uint8_t rail_pattern; /* enum rail_pattern, for the hierarchical kernel */
    uint8_t stages;       /* enum stages */
    uint8_t has_chunks;   /* The array has a chunk for each member of the pattern's group. */
    uint8_t root_local;   /* With stages, this is the root's local index; see stages_local_index. */
    uint8_t nics;         /* plan.most_nics */
    uint8_t widening;     /* Above one, partial sums travel this many times wider than elements. */
    uint8_t parameter;    /* Each pattern may give this a meaning of its own. */
    uint8_t route;        /* enum route_kind */
    uint8_t has_two_directions : 1; /* Each channel runs two series of steps side by side. */
    uint8_t has_stash : 1;          /* See stages.h. */
    uint8_t pairs_pieces : 1;       /* See stages_next_step. */
    uint8_t line_class : 2; /* Unless zero, its network messages fit fifo_line_class_bytes. */

    uint8_t toward_root[2];  /* For each tree, the bit of the port that leads to `root`, or zero. */
    uint8_t tries_handshake; /* Only a rank with an offer takes part in that handshake. */
    uint8_t scaling;         /* Unless SCALE_NONE, the input is multiplied by `scale` when read. */
    uint64_t scale;          /* the bits of an accumulator, or the address of an element */
    const char *input;
    char *output;
};

PORTABLE int work_directions(const struct work *work) { return work->has_two_directions ? 2 : 1; }

/* The length of the piece at `start`, in a chunk that ends at `end`. */
PORTABLE uint32_t piece_length(uint64_t start, uint64_t end, uint32_t piece_bytes) {
    return start >= end ? 0 : end - start < piece_bytes ? (uint32_t)(end - start) : piece_bytes;
}

/* `value` modulo `count`, for a value between -count and 2 * count. A GPU divides slowly. */
PORTABLE int wrap(int value, int count) {
    return value < 0 ? value + count : value >= count ? value - count : value;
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

#endif
