/* What the GPU engine hands the kernels of comm_all_reduce_norm. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_NORM_ARGUMENTS_H
#define COMM_ENGINE_GPU_NORM_ARGUMENTS_H

#include "collectives/norm.h"
#include "engine/gpu/arguments.h"

enum {
    NORM_LEAST_WARPS = 4, /* of a team, which has a power of two */
    NORM_BATCH_TILES = 4, /* The separate kernel has this many in flight in each warp. */
};

/* Where a block receives the totals of its row's slices. It is all zeros between kernels. */
struct gpu_slice_totals {
    uint64_t words[NORM_FUSED_ROW_BYTES / NORM_SLICE_BYTES][WARP_THREADS];
};

struct gpu_norm {
    /* The separate kernel needs only `me` and the work's output. */
    struct gpu_direct_single direct;
    struct norm_call call;
    uint32_t piece_rows;
    uint32_t teams, team_warps;            /* A team takes one row at a time. */
    uint32_t tiles_each;                   /* of a row, for each warp of the team; a power of two */
    bool streams;                          /* The outputs are too large to stay in the cache. */
    uint32_t slices;                       /* of a row, in norm_sliced.cu */
    struct gpu_slice_totals *slice_totals; /* one for each block */
};

#endif
