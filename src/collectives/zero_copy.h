/* How ranks agree, as a collective starts, to work directly on each other's windows or registered
 * buffers. Shared with kernels.
 *
 * No rank knows beforehand which buffers the others pass, so each channel begins with a handshake:
 * a barrier whose words are the ranks' offers. An offer names each buffer by an id and an offset.
 * A window has one id on all ranks, and so have buffers that all have registered in the same order.
 * A rank makes an offer only if it has mapped every peer's memory with its own ids, so equal ids
 * from all ranks prove that all reach all. They then make their zero_copy_moves, and end with a
 * second barrier of done flags. Otherwise all take the algorithm's usual steps.
 *
 * Where every rank of a GPU's algorithm sends before it receives, a rank without an offer just
 * starts sending on the FIFO, which tells the others to do the same. That costs nothing. Elsewhere
 * the work says `must_answer`, and such a rank sends an empty offer. */
#ifndef COMM_COLLECTIVES_ZERO_COPY_H
#define COMM_COLLECTIVES_ZERO_COPY_H

#include "base/fifo.h"
#include "collectives/pattern_direct.h"

/* One rank can offer this many registered regions at a time. */
enum { MAX_MAPPED_BUFFERS = 128 };

/* A peer's region as this rank has mapped it. An id is never used twice, and zero means none. */
struct __attribute__((aligned(16))) mapped_buffer {
    uint64_t id;
    char *base;
};

/* The ids of windows have this bit, and are not in the table of mappings. */
#define WINDOW_ID_BIT (UINT64_C(1) << 63)

struct buffer_place {
    uint64_t id, offset;
    char *base; /* In a window, rank r's offset counts from base + r * stride. */
    uint64_t stride;
};

/* The buffers of a rank that others read and write. The id of one that none uses is zero. */
struct offer {
    struct buffer_place input, output;
    bool yes;
    bool is_symmetric; /* This rank could take the short path of kernels/symmetric.cuh. */
};

/* The words of an offer, as they travel. An empty offer has the signature zero. */
enum offer_word { OFFER_SIGNATURE, OFFER_INPUT_ID, OFFER_OUTPUT_ID, OFFER_INPUT, OFFER_OUTPUT };

/* Ranks that disagree on the root must not agree on zero-copy. There are at most 32 ranks, so
 * the root fits the five bits that a signature leaves free. */
PORTABLE uint64_t offer_signature(struct fifo_header stamp) {
    return stamp.signature | stamp.envelope << 59;
}

/* With these kinds a rank can finish before another has begun. */
PORTABLE bool work_has_root(const struct work *work) {
    return work->kind == KIND_REDUCE || work->kind == KIND_BROADCAST;
}

PORTABLE bool work_may_offer(const struct work *work) {
    return work->must_answer || work->tries_handshake;
}

/* The index of a mapping in a table that has MAX_MAPPED_BUFFERS entries for each rank. */
PORTABLE size_t mapped_buffer_index(int rank, uint64_t id) {
    return (size_t)rank * MAX_MAPPED_BUFFERS + id % MAX_MAPPED_BUFFERS;
}

/* A channel covers the same pieces as it would on the FIFOs, so channels may decide differently.
 * A rank takes its own chunk of each; where there is one chunk, the ranks take pieces in turn. */
PORTABLE uint64_t zero_copy_first_piece(const struct work *work, const struct route *route,
                                        int channel) {
    int turn = work->has_chunks ? 0 : (route->index + channel) % route->size;
    return (uint64_t)channel + (uint64_t)turn * work->channels;
}

PORTABLE uint64_t zero_copy_stride(const struct work *work, const struct route *route) {
    return (uint64_t)work->channels * (work->has_chunks ? 1 : route->size);
}

/* In this move, port r stands for the buffers of rank r. */
PORTABLE struct move zero_copy_move(const struct work *work, const struct route *route,
                                    uint64_t piece) {
    return direct_phase_move(work, route, direct_own_chunk(work, route), piece, 0);
}

#endif
