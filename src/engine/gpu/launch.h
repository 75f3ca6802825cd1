/* Launches one kernel on the stream of one of the engine's queues, and counts it for order.h. */
#ifndef COMM_ENGINE_GPU_LAUNCH_H
#define COMM_ENGINE_GPU_LAUNCH_H

#include "engine/gpu/state.h"

comm_result_t gpu_launch(struct gpu_engine *engine, enum queue queue, cuda_function_t function,
                         int blocks, int threads, void *arguments);

/* The same for a kernel that waits for no other rank, and so cannot keep one from the GPU. */
comm_result_t gpu_launch_local(struct gpu_engine *engine, enum queue queue,
                               cuda_function_t function, int blocks, int threads, void *arguments);

/* The arguments for a kernel of direct_single.cuh, without the spread of its threads. */
struct gpu_direct_single gpu_direct_arguments(const struct gpu_engine *engine,
                                              const struct work *work);

/* Records in the trace that `count` operations begin on a queue or, if `count` is zero, that those
 * before have ended. */
comm_result_t gpu_launch_trace_marker(struct gpu_engine *engine, enum queue queue,
                                      const struct trace_subject *subjects, int count);

#endif
