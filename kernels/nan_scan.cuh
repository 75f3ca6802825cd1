// Looks for a NaN or an infinity in a reduction's input, for COMM_CHECK_NAN.
#pragma once

#include "engine/gpu/nan_check.h"
#include "move.cuh"

constexpr uint64_t NOWHERE = ~0ULL;

DEVICE uint64_t nan_flags(Vector vector, const nan_masks &masks) {
    return nan_flags(vector.x | uint64_t(vector.y) << 32, &masks) |
           nan_flags(vector.z | uint64_t(vector.w) << 32, &masks);
}

// Gives the first of this thread's vectors that has one. A thread has so many `loads` in flight.
template <int loads>
DEVICE uint64_t scan(const char *vectors, uint64_t count, const nan_masks &masks,
                     ThreadGroup group) {
    FOR_ROLLED (uint64_t start = group.thread / WARP_THREADS * WARP_THREADS * loads + lane_index();
                start < count; start += group.threads * loads) {
        const char *at = vectors + start * sizeof(Vector);
        int left = int(count - start < WARP_THREADS * loads ? count - start : WARP_THREADS * loads);
        Vector loaded[loads] = {};
        FOR_UNROLLED (int i = 0; i < loads; i++)
            load_bulk_if<true>(i * WARP_THREADS < left, at + i * WARP_THREADS * sizeof(Vector),
                               loaded[i]);
        uint64_t flags = 0;
        FOR_UNROLLED (Vector vector : loaded) flags |= nan_flags(vector, masks);
        FOR_ROLLED (int i = 0; flags && i < left; i += WARP_THREADS)
            if (nan_flags(load_bulk<false>(at + i * sizeof(Vector)), masks)) return start + i;
    }
    return NOWHERE;
}

// A large ring calls this before each move that reads the input, while its control warp waits for
// the slots. The move then finds the piece in L2, so the input still leaves memory only once. The
// kernel of nan_check.cu comes after the ring, and reports what this has found.
DEVICE_CALLED void scan_piece(gpu_status *status, const char *input, uint64_t offset,
                              uint32_t bytes, int type, ThreadGroup group) {
    constexpr int LOADS = 19; // Seven warps then take a piece of 64 KiB in one pass.
    nan_masks masks = nan_masks_of(type);
    uint64_t first = scan<LOADS>(input + offset, bytes / sizeof(Vector), masks, group);
    if (first == NOWHERE) return;
    offset += first * sizeof(Vector);
    local_maximum(&status->nan_complement,
                  ~nan_find(input, offset, offset + sizeof(Vector), &masks));
}
