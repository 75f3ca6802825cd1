/* Launches the dispatches, combines and all-to-all-vs of a list, on the queue of transfers. */
#ifndef COMM_ENGINE_GPU_MOE_H
#define COMM_ENGINE_GPU_MOE_H

#include "engine/gpu/state.h"

/* `all` describes the rank's signals, and no window. */
comm_result_t gpu_launch_moe(struct gpu_engine *engine, const struct task_list *list,
                             const comm_device_window_t *all);

#endif
