/* What the GPU engine hands the kernels of MoE operations. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_MOE_ARGUMENTS_H
#define COMM_ENGINE_GPU_MOE_ARGUMENTS_H

#include "engine/gpu/arguments.h"
#include "engine/moe/call.h"

struct gpu_moe {
    struct gpu_rank me;
    uint32_t waiting_blocks; /* Only this many blocks take part in a call that needs a barrier. */
    /* dispatch.cu and combine.cu may wait for the flags on behalf of a later kernel. */
    bool awaits_flags;
    bool keeps_tokens; /* dispatch.cu leaves them in its own window, for the peers to pull. */
    struct moe_launch launch;
};

#endif
