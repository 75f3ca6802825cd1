/* Launches the kernel that looks for a NaN in a reduction's input. Shared with that kernel. */
#ifndef COMM_ENGINE_GPU_NAN_CHECK_H
#define COMM_ENGINE_GPU_NAN_CHECK_H

#include "base/nan.h"
#include "engine/gpu/arguments.h"

enum { NAN_LOADS_A_THREAD = 8 }; /* A thread has this many loads of 16 bytes in flight. */

struct gpu_nan_check {
    struct gpu_rank me;
    struct nan_masks masks;
    const char *input;
    uint64_t bytes, signature;
    int32_t root;
    int32_t earlier; /* This many collectives of the coming launch run before this one. */
};

#ifndef __cplusplus
#include "engine/gpu/state.h"

/* This comes just before the launch of the `count` collectives. */
comm_result_t gpu_launch_nan_checks(struct gpu_engine *engine, const struct task *tasks, int count);
#endif

#endif
