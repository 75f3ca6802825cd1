#include "engine/gpu/state.h"
#include <string.h>
#include <sys/param.h>

struct sharing sharing_of(const struct plan *plan, int rank) {
    const struct rank_facts *own = &plan->facts[rank];
    int ranks = 1;
    for (int other = 0; other < plan->nranks && !own->posed_gpus; other++)
        ranks += other != rank && memcmp(plan->facts[other].uuid, own->uuid, sizeof own->uuid) == 0;
    if (!own->posed_gpus) ranks = MAX(ranks, own->gpu_sharers);
    return (struct sharing){own->multiprocessors / (2 * ranks), own->multiprocessors,
                            MIN((float)(plan->blocks * ranks) / (float)own->multiprocessors, 0.5F)};
}

/* A full block takes a whole multiprocessor. Two communicators could so fill the GPU that neither
 * has all its ranks running; with half blocks they cannot. */
int sharing_block_threads(const struct sharing *sharing, int blocks) {
    return blocks <= sharing->max_full_blocks ? BLOCK_THREADS : BLOCK_THREADS / 2;
}

int sharing_permille(const struct sharing *sharing, int blocks, int threads) {
    return 1000 * blocks * MIN(threads, BLOCK_THREADS) / BLOCK_THREADS / sharing->multiprocessors;
}

/* A chain runs best if its first ranks are ahead of the rest, so those are the ones left out. */
static uint32_t ranks_held_at_gate(const struct work *work, const struct plan *plan) {
    int start = plan_ring_position(plan, 0, work->root);
    if (work->kind == KIND_REDUCE) start++;
    uint32_t held = 0;
    for (int i = plan->early_ranks; i < plan->nranks; i++)
        held |= port_bit(plan->rings[(start + i) % plan->nranks]);
    return held;
}

/* A one-shot without data: every rank sends the work's header to those that are held. */
comm_result_t sharing_launch_gate(struct gpu_engine *engine, const struct work *work) {
    const struct rank_view *view = &engine->base.view;
    uint32_t held = ranks_held_at_gate(work, view->plan), own = port_bit(view->rank);
    struct gpu_direct_single arguments = {
        .me = engine->rank,
        .work = {.signature = work->signature, .root = work->root, .latency = true},
        .phases = {{.to = held}, {.from = held & own ? direct_everyone(view->wiring->routes) : 0}},
        .is_gate = true};
    return gpu_launch(engine, QUEUE_COLLECTIVES, engine->tiny_direct->functions[true][COMM_INT8], 1,
                      2 * WARP_THREADS, &arguments);
}

bool sharing_is_crowded(const struct task_list *lists, int count, const struct gpu *gpu) {
    float load = 0;
    for (const struct task_list *list = lists; list < lists + count; list++)
        if (list->engine->view.gpu->context == gpu->context)
            load += gpu_engine_of(list)->sharing.load *
                    (float)((list->collective_count > 0) + (list->transfer_count > 0));
    return load > 1;
}
