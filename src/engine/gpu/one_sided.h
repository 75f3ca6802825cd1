/* Packs the puts, signals and waits of a list into launches, on the queue of transfers. */
#ifndef COMM_ENGINE_GPU_ONE_SIDED_H
#define COMM_ENGINE_GPU_ONE_SIDED_H

#include "engine/gpu/state.h"

/* The first comes before the list's other launches, and the second after them. That one
 * begins with the MoE operations. */
comm_result_t gpu_launch_puts(struct gpu_engine *engine, const struct task_list *list);
comm_result_t gpu_launch_waits(struct gpu_engine *engine, const struct task_list *list);

#endif
