#include "engine/engine.h"
#include "base/system.h"
#include "engine/gpu/gpu_engine.h"
#include "engine/host/host_engine.h"
#include "engine/host/one_sided.h"
#include <string.h>

comm_result_t engine_create(struct engine **engine, const struct rank_view *view) {
    return view->plan->on_gpu ? gpu_engine_create(engine, view) : host_engine_create(engine, view);
}

void engine_destroy(struct engine *engine) {
    if (engine) (engine->on_gpu ? gpu_engine_destroy : host_engine_destroy)(engine);
}

bool engine_is_idle(struct engine *engine) {
    return (engine->on_gpu ? gpu_engine_is_idle : host_engine_is_idle)(engine);
}

bool engine_has_graphs(const struct engine *engine) {
    return engine->on_gpu && gpu_engine_has_graphs(engine);
}

comm_result_t engine_check_pointer(const struct engine *engine, const void *pointer,
                                   const char *name, const comm_stream_t *stream) {
    return engine->on_gpu ? gpu_engine_check_pointer(engine, pointer, name, stream) : COMM_SUCCESS;
}

/* GPU work is only enqueued, so it goes first and runs beside the host's. */
comm_result_t engine_run(const struct task_list *lists, int count) {
    int on_gpu = 0;
    for (int i = 0; i < count; i++) on_gpu += lists[i].engine->on_gpu;
    if (on_gpu > 0) COMM_TRY(gpu_engine_run(lists, on_gpu));
    return on_gpu < count ? host_engine_run(lists + on_gpu, count - on_gpu) : COMM_SUCCESS;
}

comm_result_t engine_copy(struct engine *engine, void **copy, const void *data, size_t bytes,
                          comm_stream_t stream) {
    if (engine->on_gpu) return gpu_engine_copy(engine, copy, data, bytes, stream);
    *copy = malloc(bytes);
    if (!*copy) return system_out_of_memory(bytes, 1);
    if (data) memcpy(*copy, data, bytes);
    return COMM_SUCCESS;
}

void engine_free_copy(struct engine *engine, void *copy, comm_stream_t stream) {
    if (!engine->on_gpu)
        free(copy);
    else if (copy)
        gpu_engine_free_copy(engine, copy, stream);
}

comm_result_t engine_connect(struct engine *engine, int peer, bool sending) {
    struct one_sided *one_sided = &engine->view.windows->one_sided;
    if (one_sided_is_connected(one_sided, peer, sending)) return COMM_SUCCESS;
    struct gpu_scope scope = gpu_enter(engine->view.gpu); /* A capture may be in progress. */
    comm_result_t result = one_sided_connect(one_sided, peer, sending);
    gpu_leave(engine->view.gpu, scope);
    return result;
}

comm_result_t engine_deliver(struct engine *engine, bool *is_busy) {
    *is_busy = engine->on_gpu || host_engine_deliver(engine);
    return engine->on_gpu ? gpu_engine_deliver(engine) : COMM_SUCCESS;
}

/* Nobody announces the user's kernels, so the proxy is told of one that never ends. */
comm_result_t engine_open_to_kernels(struct engine *engine, const struct window *window,
                                     comm_device_window_t *argument) {
    for (int end = 0; end < 2 * engine->view.nranks; end++)
        COMM_TRY(engine_connect(engine, end / 2, end % 2));
    if (engine->view.links->network) network_announce(engine->view.links->network, 1);
    *argument = gpu_engine_device_window(engine, window);
    return COMM_SUCCESS;
}
