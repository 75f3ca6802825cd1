/* How ranks agree, as a collective runs, to work straight on each other's registered buffers.
 *
 * Registration is local, so no rank knows beforehand what the others pass. On each channel all
 * ranks exchange offers; if every offer is good, whether they can reach them all; and if so they
 * make their zero_copy_moves on the buffers, and exchange a last word to say that they are done.
 * At the first no, all fall back to the FIFOs.
 *
 * On GPUs a shortcut comes before that, and serves smaller sizes too. Ranks that register alike
 * have the same window ids. So a rank offers at once if it has mapped every peer's windows of its
 * own ids, and equal offers from all prove that all reach all. Any other rank just starts on the
 * FIFOs, and its first slot is its no: the shortcut is for works in which every rank sends before
 * it receives, and costs those without registered buffers nothing. Shared with kernels. */
#ifndef COMM_COLLECTIVES_ZERO_COPY_H
#define COMM_COLLECTIVES_ZERO_COPY_H

#include "collectives/pattern_direct.h"
#include <stddef.h>

/* Regions that one rank can have on offer. */
enum { MAX_WINDOWS = 128 };

/* A peer's region as this rank has mapped it. An id is never used twice, and zero is none. */
struct __attribute__((aligned(16))) window {
    uint64_t id;
    char *base;
};

struct window_place {
    uint64_t id, offset;
};

/* What goes into the slots, in every exchange. */
struct __attribute__((aligned(16))) offer {
    struct window_place input, output;
    uint64_t yes, padding;
};

PORTABLE bool work_may_offer(const struct work *work) {
    return work->negotiates || work->tries_shortcut;
}

/* In a table of MAX_WINDOWS for each rank. */
PORTABLE size_t window_index(int rank, uint64_t id) {
    return (size_t)rank * MAX_WINDOWS + id % MAX_WINDOWS;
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

/* Ports are ranks, and stand for their buffers. */
PORTABLE struct move zero_copy_move(const struct work *work, const struct route *route,
                                    uint64_t piece) {
    return direct_move(work, route, direct_own_chunk(work, route), piece, 0);
}

#endif
