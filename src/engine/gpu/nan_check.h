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
    /* This many collectives of the coming launch run before this one. It is -1 if the collective
     * has just run, and has scanned its input itself. */
    int32_t earlier;
};

#ifndef __cplusplus
#include "engine/gpu/state.h"

typedef comm_result_t gpu_launch_batch(struct gpu_engine *engine, const struct task *tasks,
                                       int count);

/* Calls `launch` for the `count` collectives, and has their inputs checked. */
comm_result_t gpu_launch_with_nan_checks(struct gpu_engine *engine, const struct task *tasks,
                                         int count, gpu_launch_batch *launch);
#endif

#endif
