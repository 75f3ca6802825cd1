/* How ranks agree, while a collective runs, to work directly on each other's registered buffers.
 * Shared with kernels.
 *
 * Registration is local, so no rank knows beforehand which buffers the others pass. There are two
 * protocols to find out, and each channel runs them for itself.
 *
 * The negotiation goes through the FIFOs. All ranks first exchange offers, which name their
 * buffers. If every rank has an offer, they exchange whether they can reach all those buffers. If
 * so, they make their zero_copy_moves, and exchange a done flag. As soon as one rank says no, all
 * fall back to the algorithm's usual steps.
 *
 * On GPUs the handshake comes first, and also serves smaller sizes. Ranks that register their
 * buffers in the same order have the same mapping ids. So a rank makes an offer only if it has
 * mapped every peer's mappings with its own ids, and equal offers from all ranks prove that all
 * reach all. Any other rank starts sending on the FIFO, which tells the others to do the same. The
 * handshake therefore needs an algorithm in which every rank sends before it receives, and it costs
 * nothing for ranks without registered buffers. */
#ifndef COMM_COLLECTIVES_ZERO_COPY_H
#define COMM_COLLECTIVES_ZERO_COPY_H

#include "collectives/pattern_direct.h"
#include <stddef.h>

/* One rank can offer this many registered regions at a time. */
enum { MAX_MAPPED_BUFFERS = 128 };

/* A peer's region as this rank has mapped it. An id is never used twice, and zero means none. */
struct __attribute__((aligned(16))) mapped_buffer {
    uint64_t id;
    char *base;
};

struct buffer_place {
    uint64_t id, offset;
};

/* A rank's buffers, and whether it agrees to zero-copy so far. */
struct __attribute__((aligned(16))) offer {
    struct buffer_place input, output;
    uint64_t yes, padding;
};

PORTABLE bool work_may_offer(const struct work *work) {
    return work->negotiates || work->tries_handshake;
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
