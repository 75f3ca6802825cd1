/* Runs operations as kernels. Nothing here waits for another rank. */
#ifndef COMM_ENGINE_GPU_GPU_ENGINE_H
#define COMM_ENGINE_GPU_GPU_ENGINE_H

#include "engine/task.h"

/* engine.h describes the functions of the same names. */
comm_result_t gpu_engine_create(struct engine **created, const struct rank_view *view);
void gpu_engine_destroy(struct engine *base);
bool gpu_engine_is_idle(struct engine *base);
bool gpu_engine_has_graphs(const struct engine *base);
comm_result_t gpu_engine_check_pointer(const struct engine *base, const void *pointer,
                                       const char *name, const comm_stream_t *stream);
comm_result_t gpu_engine_run(const struct task_list *lists, int count);
comm_result_t gpu_engine_copy(struct engine *base, void **copy, const void *data, size_t bytes,
                              comm_stream_t stream);
void gpu_engine_free_copy(struct engine *base, void *copy, comm_stream_t stream);
comm_result_t gpu_engine_deliver(struct engine *base);

/* Describes `window` to kernels. With NULL, the result serves only for signals. */
comm_device_window_t gpu_engine_device_window(const struct engine *base,
                                              const struct window *window);

size_t gpu_engine_bytes(const struct engine *base);

/* Copies the state of an idle engine to host memory. `*surplus_slots` becomes the number of slots
 * that its transfers have sent, less those received. After that, gpu_engine_release_memory frees
 * the GPU memory, and gpu_engine_restore_memory restores it. */
comm_result_t gpu_engine_save(struct engine *base, int64_t *surplus_slots);
void gpu_engine_release_memory(struct engine *base);
comm_result_t gpu_engine_restore_memory(struct engine *base);

#endif
