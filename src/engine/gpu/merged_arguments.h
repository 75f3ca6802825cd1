/* What the GPU engine hands the kernel of merged_direct.cu. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_MERGED_ARGUMENTS_H
#define COMM_ENGINE_GPU_MERGED_ARGUMENTS_H

#include "engine/gpu/arguments.h"

struct gpu_merged_place {
    uint16_t first_channel, channels, tag;
};

struct gpu_merged_direct {
    int32_t count;
    struct gpu_merged_place places[MAX_BATCH];
    struct gpu_direct_single calls[MAX_BATCH];
};

#endif
