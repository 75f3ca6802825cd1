#include "engine/engine.h"
#include "base/system.h"
#include "engine/gpu/gpu_engine.h"
#include "engine/host/host_engine.h"
#include <string.h>

comm_result_t engine_create(struct engine **engine, const struct rank_view *view) {
    return view->plan->on_gpu ? gpu_engine_create(engine, view) : host_engine_create(engine, view);
}

void engine_destroy(struct engine *engine) {
    if (engine) (engine->on_gpu ? gpu_engine_destroy : host_engine_destroy)(engine);
}

bool engine_is_idle(struct engine *engine) { return !engine->on_gpu || gpu_engine_is_idle(engine); }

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
    memcpy(*copy, data, bytes);
    return COMM_SUCCESS;
}

void engine_free_copy(struct engine *engine, void *copy, comm_stream_t stream) {
    if (!engine->on_gpu)
        free(copy);
    else if (copy)
        gpu_engine_free_copy(engine, copy, stream);
}
