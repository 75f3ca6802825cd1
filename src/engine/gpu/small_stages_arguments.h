/* What the GPU engine hands to small_stages.cu. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_SMALL_STAGES_ARGUMENTS_H
#define COMM_ENGINE_GPU_SMALL_STAGES_ARGUMENTS_H

#include "engine/gpu/arguments.h"

/* The kernel serves up to this many hosts, of up to this many ranks. */
enum { SMALL_STAGES_WIDTH = FAST_DIRECT_RANKS };

struct gpu_small_stages {
    struct gpu_rank me;
    struct work work;
    uint32_t host, hosts, rail, rails;

    /* These have a bit for each rail, and so for each rank of the host; see stages.h. */
    uint32_t sources, targets;         /* of this rank's part, which may include the rank itself */
    uint32_t scatter_to, gather_from;  /* for the other ranks' parts */
    uint32_t network_to, network_from; /* These have a bit for each other host. */

    /* The array has one chunk for the whole rail, or a chunk for each host. Those are numbered from
     * the own host on. Byte r of an entry is the number of that chunk's part for rail r. */
    uint32_t chunks;
    uint64_t parts[SMALL_STAGES_WIDTH];
    uint32_t lines_shift; /* A piece has at most 2^lines_shift lines, and that is a warp or more. */

    uint8_t peers[2][SMALL_STAGES_WIDTH]; /* the host's ranks by rail, and the rail's by host */
};

#endif
