/* Runs a rank's operations, as kernels or in the calling thread. */
#ifndef COMM_ENGINE_ENGINE_H
#define COMM_ENGINE_ENGINE_H

#include "engine/task.h"

/* These three are called in the rank's CUDA context, if it has one. After an error, `*engine` may
 * still need to be destroyed. */
comm_result_t engine_create(struct engine **engine, const struct rank_view *view);
void engine_destroy(struct engine *engine);

/* Whether all that was started is known to have ended. It never blocks: poll it. */
bool engine_is_idle(struct engine *engine);

/* Whether a graph that could launch its kernels still exists. */
bool engine_has_graphs(const struct engine *engine);

/* Refuses memory that the engine cannot reach from `*stream`, or from any stream if that
 * is NULL. */
comm_result_t engine_check_pointer(const struct engine *engine, const void *pointer,
                                   const char *name, const comm_stream_t *stream);

/* Starts the lists side by side; those of GPUs come first. Returns when the host's are done. */
comm_result_t engine_run(const struct task_list *lists, int count);

/* Copies `data` as the operations so far leave it, or only allocates if that is NULL. Free a copy
 * on the same stream once its use has been started, or after an error; it may be NULL. */
comm_result_t engine_copy(struct engine *engine, void **copy, const void *data, size_t bytes,
                          comm_stream_t stream);
void engine_free_copy(struct engine *engine, void *copy, comm_stream_t stream);

/* Opens the way for puts to `peer`, or from it. It never waits for the peer. */
comm_result_t engine_connect(struct engine *engine, int peer, bool sending);

/* Delivers the puts that have arrived through the FIFOs, or on a GPU starts to. Any thread may call
 * this, in the rank's context. It sets `*is_busy` if there may have been any. */
comm_result_t engine_deliver(struct engine *engine, bool *is_busy);

/* As comm_window_get_device, for an engine on a GPU. */
comm_result_t engine_open_to_kernels(struct engine *engine, const struct window *window,
                                     comm_device_window_t *argument);

#endif
