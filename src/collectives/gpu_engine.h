/* Runs operations as kernels. Nothing here waits for another rank. */
#ifndef COMM_COLLECTIVES_GPU_ENGINE_H
#define COMM_COLLECTIVES_GPU_ENGINE_H

#include "collectives/task.h"

struct gpu_engine;

/* These three are called in the communicator's context. The first makes comm->gpu_engine. */
comm_result_t gpu_engine_create(comm_t comm);
void gpu_engine_destroy(struct gpu_engine *engine);

/* Whether every launch outside a graph is known to have ended. It never blocks: poll it. */
bool gpu_engine_is_idle(struct gpu_engine *engine);

/* Whether a graph that could launch its kernels still exists. */
bool gpu_engine_has_graphs(const struct gpu_engine *engine);

/* Refuses memory that the GPU cannot reach. With `may_be_unmapped` it passes addresses that are
 * not the host's either, as those of a graph's own allocations are until it runs. */
comm_result_t gpu_engine_check_pointer(comm_t comm, const void *pointer, const char *name,
                                       bool may_be_unmapped);
bool gpu_engine_is_capturing(comm_t comm, comm_stream_t stream);

comm_result_t gpu_engine_run(const struct task_list *lists, int count);

#endif
