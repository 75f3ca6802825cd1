/* Creates and destroys the GPU engine. */
#include "engine/gpu/gpu_engine.h"
#include "base/system.h"
#include "engine/gpu/launch.h"

static void find_kernels(struct gpu_engine *engine, const struct kernels *kernels) {
    for (int index = 0; index < algorithm_count; index++)
        engine->kernels[index] =
            kernels_find(kernels, algorithm_kernel(&algorithms[index], engine->base.view.plan));
    engine->small_direct = kernels_find(kernels, "small_direct");
    engine->tiny_two_shot = kernels_find(kernels, "tiny_two_shot");
    engine->tiny_direct = kernels_find(kernels, "tiny_direct");
    engine->norm = kernels_find(kernels, "norm");
    engine->norm_sliced = kernels_find(kernels, "norm_sliced");
    engine->norm_two_shot = kernels_find(kernels, "norm_two_shot");
    engine->merged_direct = kernels_find(kernels, "merged_direct");
    engine->small_stages = kernels_find(kernels, "small_stages");
    engine->pack = kernels_find(kernels, "pack");
    engine->trace_marker = kernels_find(kernels, "trace_marker");
    engine->one_sided = kernels_find(kernels, "one_sided");
    engine->moe = kernels_find(kernels, "moe");
    engine->dispatch = kernels_find(kernels, "dispatch");
    engine->combine = kernels_find(kernels, "combine");
    engine->permute = kernels_find(kernels, "permute");
    engine->unpermute = kernels_find(kernels, "unpermute");
    engine->send_recv = kernels_find(kernels, "send_recv");
}

/* A marker on an idle stream shows the offset between the GPU's clock and the host's. The first
 * launch is slow, so it takes several. */
static comm_result_t compare_clocks(struct gpu_engine *engine) {
    engine->rank.eager = true;
    engine->streams[QUEUE_COLLECTIVES] = engine->base.view.stream;
    for (int i = 0; i < 3; i++) {
        COMM_TRY(gpu_launch_trace_marker(engine, QUEUE_COLLECTIVES, NULL, 0));
        CUDA_TRY(stream_synchronize, engine->base.view.stream);
    }
    return COMM_SUCCESS;
}

comm_result_t gpu_engine_create(struct engine **created, const struct rank_view *view) {
    struct gpu_engine *engine;
    COMM_TRY(SYSTEM_ALLOCATE(engine, 1));
    engine->base = (struct engine){*view, .on_gpu = true};
    *created = &engine->base;
    engine->reaches_pageable = gpu_attribute(view->gpu->device, CUDA_PAGEABLE_ACCESS);
    engine->sharing = sharing_of(view->plan, view->rank);
    find_kernels(engine, view->kernels);
    COMM_TRY(SYSTEM_ALLOCATE(engine->opened_channels, (size_t)view->nranks * 2));
    CUDA_TRY(event_create, &engine->join_event, CUDA_EVENT_NO_TIMING);
    COMM_TRY(gpu_state_create(engine));
    engine->order.mixes_graphs = view->mixes_graphs;
    engine->order.network = view->links->network;
    buffer_mappings_count_by(view->mappings, &engine->rank.status->blocks_done);
    COMM_TRY(
        order_open(&engine->order, view->gpu, view->stream, &engine->rank.status->blocks_done));
    return view->trace ? compare_clocks(engine) : COMM_SUCCESS;
}

void gpu_engine_destroy(struct engine *base) {
    struct gpu_engine *engine = (struct gpu_engine *)base;
    order_close(&engine->order);
    if (engine->join_event) cuda.event_destroy(engine->join_event);
    region_release(engine->memory);
    free(engine->saved);
    free(engine->opened_channels);
    free(engine);
}

bool gpu_engine_is_idle(struct engine *base) {
    return order_is_idle(&((struct gpu_engine *)base)->order);
}

bool gpu_engine_has_graphs(const struct engine *base) {
    return ((const struct gpu_engine *)base)->order.graphs > 0;
}
