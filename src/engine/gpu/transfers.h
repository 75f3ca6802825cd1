/* Packs a list's sends and receives into as few kernel launches as will hold them. */
#ifndef COMM_ENGINE_GPU_TRANSFERS_H
#define COMM_ENGINE_GPU_TRANSFERS_H

#include "engine/gpu/state.h"

comm_result_t gpu_launch_transfers(struct gpu_engine *engine, const struct task_list *list);

#endif
