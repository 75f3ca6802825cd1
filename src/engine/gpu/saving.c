/* Keeps the kernels' state in host memory while the communicator is suspended. */
#include "base/system.h"
#include "engine/gpu/gpu_engine.h"
#include "engine/gpu/state.h"

size_t gpu_engine_bytes(const struct engine *base) {
    return ((const struct gpu_engine *)base)->memory->bytes;
}

static comm_result_t copy_state(const struct gpu_engine *engine, void *to, const void *from) {
    CUDA_TRY(copy_async, to, from, engine->state_bytes, engine->base.view.stream);
    return CUDA_CALL(stream_synchronize, engine->base.view.stream);
}

comm_result_t gpu_engine_save(struct engine *base, int64_t *surplus_slots) {
    struct gpu_engine *engine = (struct gpu_engine *)base;
    const struct rank_view *view = &base->view;
    if (!engine->saved) COMM_TRY(SYSTEM_ALLOCATE(engine->saved, engine->state_bytes));
    COMM_TRY(copy_state(engine, engine->saved, engine->memory->base));
    struct gpu_link *links =
        (struct gpu_link *)(engine->saved + ((char *)engine->rank.links - engine->memory->base));
    *surplus_slots = 0;
    for (int channel = 0; channel < view->plan->channels + view->plan->transfer_channels; channel++)
        for (int end = 0; end < 2 * view->nranks; end++) {
            int peer = end / 2, sending = end % 2;
            struct gpu_link *link = &links[gpu_link_index(view->nranks, channel, peer, sending)];
            if (peer == view->rank) continue;
            if (channel >= view->plan->channels)
                *surplus_slots += sending ? (int64_t)link->slot : -(int64_t)link->slot;
            if (!links_are_renewed(view->links, peer)) continue;
            link->slot = link->credit = gpu_first_slot(view, peer, channel);
            link->clean_class = 0;
        }
    return COMM_SUCCESS;
}

void gpu_engine_release_memory(struct engine *base) {
    region_release_memory(((struct gpu_engine *)base)->memory);
}

comm_result_t gpu_engine_restore_memory(struct engine *base) {
    struct gpu_engine *engine = (struct gpu_engine *)base;
    COMM_TRY(region_restore_memory(engine->memory));
    return copy_state(engine, engine->memory->base, engine->saved);
}
