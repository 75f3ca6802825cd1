/* Packs a list's collectives into as few kernel launches as will hold them. */
#ifndef COMM_ENGINE_GPU_COLLECTIVES_H
#define COMM_ENGINE_GPU_COLLECTIVES_H

#include "engine/gpu/state.h"

comm_result_t gpu_launch_collectives(struct gpu_engine *engine, const struct task_list *list);

#endif
