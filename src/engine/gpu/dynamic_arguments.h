/* What the GPU engine hands the kernel of dynamic.cu. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_DYNAMIC_ARGUMENTS_H
#define COMM_ENGINE_GPU_DYNAMIC_ARGUMENTS_H

#include "engine/dynamic/call.h"
#include "engine/gpu/arguments.h"

struct gpu_dynamic {
    struct gpu_rank me;
    struct dynamic_launch launch;
};

#endif
