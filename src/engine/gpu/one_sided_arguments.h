/* What the GPU engine hands the kernels of one_sided.cu. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_ONE_SIDED_ARGUMENTS_H
#define COMM_ENGINE_GPU_ONE_SIDED_ARGUMENTS_H

#include "comm/device_layout.h"
#include "engine/gpu/arguments.h"

/* Each byte of the arguments slows a launch, so there is a kernel with room for only a few. */
enum { FEW_ONE_SIDED = 3, MAX_ONE_SIDED = 48 };

enum one_sided_kind { ONE_SIDED_PUT, ONE_SIDED_SIGNAL, ONE_SIDED_WAIT, ONE_SIDED_KINDS };

/* A put, a signal or a wait. No two signals or waits of a launch have the same peer and signal. */
struct gpu_one_sided_entry {
    int32_t peer, place;
    int32_t signal; /* A put has one only if that goes in its last slot. */
    uint32_t count; /* of signals, or for a put of the bytes that a block takes at a time */
    const char *source;
    char *target; /* It is NULL if the peer is not mapped, and then the next two count. */
    uint64_t window, offset, bytes;
};

/* The entries follow this, kind by kind. A launch of several blocks has either puts or waits. */
struct gpu_one_sided {
    struct gpu_rank me;
    comm_device_window_t all; /* It names no window. */
    uint32_t *finished_blocks;
    int32_t counts[ONE_SIDED_KINDS];
    bool only_delivers; /* The launch is out of order, has no entries, and is not counted. */
};

#endif
