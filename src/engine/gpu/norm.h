/* Launches the kernels of comm_all_reduce_norm. */
#ifndef COMM_ENGINE_GPU_NORM_H
#define COMM_ENGINE_GPU_NORM_H

#include "engine/gpu/state.h"

/* Unless the task's norm is fused, its all-reduce must have been launched. */
comm_result_t gpu_launch_norm(struct gpu_engine *engine, const struct task *task);

#endif
