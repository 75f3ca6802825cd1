#include "engine/gpu/state.h"
#include "base/system.h"
#include "engine/gpu/norm_arguments.h"
#include "engine/packing.h"
#include <string.h>
#include <sys/param.h>

/* The state is drafted in host memory, with the addresses that it will have on the GPU. */
struct draft {
    struct gpu_engine *engine;
    char *memory;
    /* These are offsets, after the status at zero. The stashes come last, and are not drafted. */
    size_t slice_totals, links, sequences, passed, parked, routes, rings, rails, stashes;
};

static void lay_out(struct draft *draft, const struct plan *plan) {
    size_t channels = plan->channels + plan->transfer_channels,
           table_bytes = plan->nranks * sizeof(int32_t);
    draft->slice_totals = roundup(sizeof(struct gpu_status), FIFO_LINE_BYTES);
    draft->links = draft->slice_totals + plan->waiting_blocks * sizeof(struct gpu_slice_totals);
    draft->sequences = draft->links + channels * plan->nranks * 2 * sizeof(struct gpu_link);
    draft->passed = draft->sequences + (plan->channels + plan->blocks) * sizeof(uint64_t);
    draft->parked = draft->passed + gpu_passed_bytes(plan->transfer_channels);
    draft->routes = draft->parked + plan->blocks * sizeof(struct gpu_parked_share);
    draft->rings = draft->routes + routes_count(plan) * sizeof(struct route);
    draft->rails = draft->rings + plan->ring_count * table_bytes;
    draft->stashes = roundup(draft->rails + routes_rail_table_bytes(plan), FIFO_LINE_BYTES);
}

static uint8_t shift_of(uint32_t bytes) { return bytes ? __builtin_ctz(bytes) : 0; }

static comm_result_t describe_link(const struct rank_view *view, int peer, int channel,
                                   bool sending, struct gpu_link *link) {
    struct fifo_size size = link_plan_size(view->link_plan, peer, channel, sending);
    *link = (struct gpu_link){.peer = peer,
                              .depth = size.depth,
                              .slot_shift = shift_of(size.slot_bytes),
                              .lines_shift = shift_of(2 * size.line_bytes)};
    if (size.depth == 0) return COMM_SUCCESS;
    link->slot = link->credit = gpu_first_slot(view, peer, channel);
    COMM_TRY(links_get(view->links, peer, channel, sending, &link->end));
    link->labelled = links_are_labelled(view->links, peer);
    link->polls_lines = link->labelled && view->links->staging.gpu_direct &&
                        network_writes_whole_words(view->links->network);
    return COMM_SUCCESS;
}

/* Sends and receives get their links over the network when they first need them. */
static comm_result_t draft_links(const struct draft *draft, int peer) {
    const struct rank_view *view = &draft->engine->base.view;
    struct gpu_link *links = (struct gpu_link *)(draft->memory + draft->links);
    int channels = view->plan->channels +
                   (links_are_proxied(view->links, peer) ? 0 : view->plan->transfer_channels);
    for (int end = 0; end < 2 * channels; end++)
        COMM_TRY(describe_link(view, peer, end / 2, end % 2,
                               &links[gpu_link_index(view->nranks, end / 2, peer, end % 2)]));
    return COMM_SUCCESS;
}

/* A stash takes the table entry of the link from the own rank. It has one slot and no headers. */
static void draft_stashes(const struct draft *draft) {
    const struct rank_view *view = &draft->engine->base.view;
    struct gpu_link *links = (struct gpu_link *)(draft->memory + draft->links);
    char *stashes = draft->engine->memory->base + draft->stashes;
    for (int channel = 0; channel < view->link_plan->stash_channels; channel++)
        links[gpu_link_index(view->nranks, channel, view->rank, false)] = (struct gpu_link){
            .end.payload = stashes + (size_t)channel * view->link_plan->stash_bytes,
            .peer = view->rank,
            .depth = 1};
}

/* A multicast FIFO takes the entry of the link to the own rank. Its `payload` is this rank's copy,
 * and its `control` the multicast address of that. */
static void draft_multicast_fifos(const struct draft *draft) {
    const struct rank_view *view = &draft->engine->base.view;
    const struct nvls *nvls = &view->links->nvls;
    struct gpu_link *links = (struct gpu_link *)(draft->memory + draft->links);
    for (int channel = 0; channel < view->link_plan->multicast_channels; channel++) {
        size_t offset = channel * nvls_fifo_bytes(view->plan);
        links[gpu_link_index(view->nranks, channel, view->rank, true)] =
            (struct gpu_link){.end = {(struct fifo_control *)(nvls->multicast.base + offset),
                                      nvls->memory->base + offset},
                              .peer = view->rank,
                              .depth = view->plan->local.depth,
                              .slot_shift = shift_of(view->plan->local.slot_bytes)};
    }
}

static void draft_routes(const struct draft *draft) {
    const struct rank_view *view = &draft->engine->base.view;
    const struct plan *plan = view->plan;
    char *base = draft->engine->memory->base;
    memcpy(draft->memory + draft->rings, plan->rings, draft->rails - draft->rings);
    const int *rails = routes_rail_table(plan);
    if (rails) memcpy(draft->memory + draft->rails, rails, routes_rail_table_bytes(plan));
    struct route *routes = memcpy(draft->memory + draft->routes, view->link_plan->routes,
                                  draft->rings - draft->routes);
    for (int i = 0; i < routes_count(plan); i++)
        if (i >= ROUTE_WORLD_RINGS && i < ROUTE_WORLD_RINGS + plan->ring_count)
            routes[i].ranks = (int32_t *)(base + draft->rings) + (routes[i].ranks - plan->rings);
        else if (routes[i].ranks)
            routes[i].ranks = (int32_t *)(base + draft->rails) + (routes[i].ranks - rails);
}

static comm_result_t fill_and_upload(const struct draft *draft) {
    const struct rank_view *view = &draft->engine->base.view;
    for (int peer = 0; peer < view->nranks; peer++)
        if (peer != view->rank &&
            (view->link_plan->sizes[peer] || !links_are_proxied(view->links, peer)))
            COMM_TRY(draft_links(draft, peer));
    draft_stashes(draft);
    draft_multicast_fifos(draft);
    draft_routes(draft);
    CUDA_TRY(copy_async, draft->engine->memory->base, draft->memory, draft->stashes, view->stream);
    return CUDA_CALL(stream_synchronize, view->stream);
}

comm_result_t gpu_state_create(struct gpu_engine *engine) {
    const struct rank_view *view = &engine->base.view;
    const struct plan *plan = view->plan;
    struct draft draft = {.engine = engine};
    lay_out(&draft, plan);
    size_t stash_bytes = (size_t)view->link_plan->stash_channels * view->link_plan->stash_bytes;
    COMM_TRY(region_create(&engine->memory,
                           draft.stashes + stash_bytes + packing_buffer_bytes(view),
                           view->gpu->device));
    char *base = engine->memory->base;
    engine->state_bytes = draft.stashes;
    engine->pack_buffer = base + draft.stashes + stash_bytes;
    engine->passed = (uint64_t *)(base + draft.passed);
    engine->parked = (struct gpu_parked_share *)(base + draft.parked);
    engine->slice_totals = (struct gpu_slice_totals *)(base + draft.slice_totals);
    engine->rank = (struct gpu_rank){.links = (struct gpu_link *)(base + draft.links),
                                     .sequences = (uint64_t *)(base + draft.sequences),
                                     .routes = (struct route *)(base + draft.routes),
                                     .status = (struct gpu_status *)base,
                                     .journal = view->journal,
                                     .rank = view->rank,
                                     .nranks = view->nranks,
                                     .ring_count = plan->ring_count,
                                     .channels = plan->channels,
                                     .has_proxy = view->links->network != NULL};
    COMM_TRY(SYSTEM_ALLOCATE(draft.memory, draft.stashes));
    comm_result_t result = fill_and_upload(&draft);
    free(draft.memory);
    return result;
}

static comm_result_t open_transfer_link(struct gpu_engine *engine, int peer, int channel,
                                        bool sending) {
    const struct rank_view *view = &engine->base.view;
    struct gpu_link link;
    COMM_TRY(describe_link(view, peer, channel, sending, &link));
    CUDA_TRY(copy_async, &engine->rank.links[gpu_link_index(view->nranks, channel, peer, sending)],
             &link, sizeof link, view->stream);
    return CUDA_CALL(stream_synchronize, view->stream);
}

comm_result_t gpu_open_transfer_links(struct gpu_engine *engine, const struct task_list *list) {
    const struct rank_view *view = &engine->base.view;
    for (; engine->opened_deferred < view->link_plan->deferred_added; engine->opened_deferred++) {
        const struct deferred_link *link = &view->link_plan->deferred[engine->opened_deferred];
        struct gpu_scope scope = gpu_enter(view->gpu);
        comm_result_t result = open_transfer_link(engine, link->peer, link->channel, link->sending);
        gpu_leave(view->gpu, scope);
        COMM_TRY(result);
    }
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        if (!links_are_proxied(view->links, transfer->peer)) continue;
        uint16_t *opened = &engine->opened_channels[transfer->peer * 2 + transfer->sending];
        for (; *opened < transfer->channels; ++*opened) {
            struct gpu_scope scope = gpu_enter(view->gpu); /* A capture may be in progress. */
            comm_result_t result = open_transfer_link(
                engine, transfer->peer, view->plan->channels + *opened, transfer->sending);
            gpu_leave(view->gpu, scope);
            COMM_TRY(result);
        }
    }
    return COMM_SUCCESS;
}
