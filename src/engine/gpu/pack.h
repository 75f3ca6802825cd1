/* Launches the copies before and after the combined call of a pack; see engine/packing.h. */
#ifndef COMM_ENGINE_GPU_PACK_H
#define COMM_ENGINE_GPU_PACK_H

#include "engine/gpu/state.h"
#include "engine/packing.h"

/* This also enters `started` calls in the journal, which may be one more than the pack has. */
comm_result_t gpu_launch_pack(struct gpu_engine *engine, const struct pack *pack,
                              const struct task *tasks, int started);

comm_result_t gpu_launch_unpack(struct gpu_engine *engine, const struct pack *pack,
                                const struct task *tasks);

#endif
