#include "collectives/gpu_state.h"
#include "collectives/layout.h"
#include "core/resident.h"
#include "core/system.h"
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>
#include <unistd.h>

/* The state is drafted in host memory, with the addresses that it will have on the GPU. */
struct draft {
    struct gpu_engine *engine;
    char *memory;
    size_t links, sequences, routes, rings, bytes; /* offsets; the status comes first */
};

static void lay_out(struct draft *draft, const struct plan *plan) {
    size_t channels = plan->channels + plan->transfer_channels;
    draft->links = roundup(sizeof(struct gpu_status), FIFO_LINE_BYTES);
    draft->sequences = draft->links + channels * plan->nranks * 2 * sizeof(struct gpu_link);
    draft->routes = draft->sequences + (plan->channels + plan->blocks) * sizeof(uint64_t);
    draft->rings = draft->routes + layout_route_count(plan) * sizeof(struct route);
    draft->bytes = draft->rings + (size_t)plan->ring_count * plan->nranks * sizeof(int32_t);
}

static comm_result_t describe_link(comm_t comm, int peer, int channel, bool sending,
                                   struct gpu_link *link) {
    *link = (struct gpu_link){.peer = peer};
    if (channel < comm->plan->channels && !links_are_pumped(&comm->links, peer))
        link->slot = link->credit = links_first_slot;
    return links_get(&comm->links, peer, channel, sending, &link->end);
}

static comm_result_t draft_link(void *context, const struct layout_link *link) {
    struct draft *draft = context;
    comm_t comm = draft->engine->comm;
    struct gpu_link *links = (struct gpu_link *)(draft->memory + draft->links);
    return describe_link(
        comm, link->peer, link->channel, link->sending,
        &links[gpu_link_index(comm->nranks, link->channel, link->peer, link->sending)]);
}

static comm_result_t draft_local_transfer_links(struct draft *draft) {
    comm_t comm = draft->engine->comm;
    const struct member *me = &comm->links.me;
    for (int i = 0; i < local_count(me); i++) {
        int peer = local_rank(me, i);
        if (peer == comm->rank || links_are_pumped(&comm->links, peer)) continue;
        for (int end = 0; end < 2 * comm->plan->transfer_channels; end++)
            COMM_TRY(
                draft_link(draft, &(struct layout_link){.channel = comm->plan->channels + end / 2,
                                                        .peer = peer,
                                                        .sending = end % 2}));
    }
    return COMM_SUCCESS;
}

static comm_result_t fill_and_upload(struct draft *draft) {
    comm_t comm = draft->engine->comm;
    const struct plan *plan = comm->plan;
    char *base = draft->engine->memory->base;
    COMM_TRY(layout_each_link(plan, comm->routes, draft_link, draft));
    COMM_TRY(draft_local_transfer_links(draft));
    memcpy(draft->memory + draft->rings, plan->rings, draft->bytes - draft->rings);
    struct route *routes = (struct route *)(draft->memory + draft->routes);
    for (int i = 0; i < layout_route_count(plan); i++) {
        routes[i] = comm->routes[i];
        if (routes[i].ring)
            routes[i].ring = (int32_t *)(base + draft->rings) + (routes[i].ring - plan->rings);
    }
    CUDA_TRY(copy_async, base, draft->memory, draft->bytes, comm->stream);
    return CUDA_CALL(stream_synchronize, comm->stream);
}

static comm_result_t create_state(struct gpu_engine *engine) {
    comm_t comm = engine->comm;
    const struct plan *plan = comm->plan;
    struct draft draft = {.engine = engine};
    lay_out(&draft, plan);
    COMM_TRY(region_create(&engine->memory, draft.bytes, comm->gpu.device));
    char *base = engine->memory->base;
    engine->rank = (struct gpu_rank){.links = (struct gpu_link *)(base + draft.links),
                                     .sequences = (uint64_t *)(base + draft.sequences),
                                     .routes = (struct route *)(base + draft.routes),
                                     .status = (struct gpu_status *)base,
                                     .journal = comm->journal,
                                     .rank = comm->rank,
                                     .nranks = comm->nranks,
                                     .ring_count = plan->ring_count,
                                     .channels = plan->channels,
                                     .depth = plan->depth,
                                     .slot_bytes = plan->slot_bytes,
                                     .line_bytes = plan->line_bytes};
    COMM_TRY(SYSTEM_ALLOCATE(draft.memory, draft.bytes));
    comm_result_t result = fill_and_upload(&draft);
    free(draft.memory);
    return result;
}

static int ranks_on_own_gpu(const struct comm *comm) {
    const struct rank_facts *own = &comm->facts[comm->rank];
    int count = 1;
    for (int rank = 0; rank < comm->nranks; rank++)
        count +=
            rank != comm->rank && memcmp(comm->facts[rank].uuid, own->uuid, sizeof own->uuid) == 0;
    return count;
}

comm_result_t gpu_engine_create(comm_t comm) {
    COMM_TRY(SYSTEM_ALLOCATE(comm->gpu_engine, 1));
    struct gpu_engine *engine = comm->gpu_engine;
    engine->comm = comm;
    engine->reaches_pageable = gpu_attribute(comm->gpu.device, CUDA_PAGEABLE_ACCESS);
    int multiprocessors = comm->facts[comm->rank].multiprocessors, sharing = ranks_on_own_gpu(comm);
    engine->max_full_blocks = multiprocessors / (2 * sharing);
    engine->load = MIN((float)(comm->plan->blocks * sharing) / (float)multiprocessors, 0.5F);
    COMM_TRY(SYSTEM_ALLOCATE(engine->opened_channels, (size_t)comm->nranks * 2));
    COMM_TRY(resident_allocate(&comm->gpu, getpagesize(), (void **)&engine->blocks_seen));
    CUDA_TRY(event_create, &engine->captured, CUDA_EVENT_NO_TIMING);
    CUDA_TRY(event_create, &engine->handover, CUDA_EVENT_NO_TIMING);
    return create_state(engine);
}

void gpu_engine_destroy(struct gpu_engine *engine) {
    if (!engine) return;
    for (int lane = 0; lane < LANES_OF_WORK; lane++)
        if (engine->own_streams[lane]) cuda.stream_destroy(engine->own_streams[lane]);
    if (engine->captured) cuda.event_destroy(engine->captured);
    if (engine->handover) cuda.event_destroy(engine->handover);
    resident_free(&engine->comm->gpu, engine->blocks_seen, getpagesize());
    region_release(engine->memory);
    free(engine->opened_channels);
    free(engine);
}

static comm_result_t open_transfer_link(struct gpu_engine *engine, int peer, int channel,
                                        bool sending) {
    comm_t comm = engine->comm;
    struct gpu_link link;
    COMM_TRY(describe_link(comm, peer, channel, sending, &link));
    CUDA_TRY(copy_async, &engine->rank.links[gpu_link_index(comm->nranks, channel, peer, sending)],
             &link, sizeof link, comm->stream);
    return CUDA_CALL(stream_synchronize, comm->stream);
}

comm_result_t gpu_open_transfer_links(struct gpu_engine *engine, const struct task_list *list) {
    comm_t comm = engine->comm;
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        if (!links_are_pumped(&comm->links, transfer->peer)) continue;
        uint16_t *opened = &engine->opened_channels[transfer->peer * 2 + transfer->sending];
        for (; *opened < transfer->channels; ++*opened) {
            struct gpu_scope scope = gpu_enter(&comm->gpu); /* a capture may be under way */
            comm_result_t result = open_transfer_link(
                engine, transfer->peer, comm->plan->channels + *opened, transfer->sending);
            gpu_leave(&comm->gpu, scope);
            COMM_TRY(result);
        }
    }
    return COMM_SUCCESS;
}

/* Copies the counter rather than making a stream wait for it: a waiting stream holds up those that
 * share its hardware queue. After a CUDA error nothing runs any more. */
bool gpu_engine_is_idle(struct gpu_engine *engine) {
    if (engine->last_stream_id == 0) return true;
    comm_stream_t stream = engine->comm->stream;
    int status = cuda.stream_query(stream);
    if (status != CUDA_OK) return status != CUDA_NOT_READY;
    if (*engine->blocks_seen == engine->blocks_launched) return true;
    return cuda.copy_async(engine->blocks_seen, &engine->rank.status->blocks_done,
                           sizeof *engine->blocks_seen, stream) != CUDA_OK;
}

bool gpu_engine_has_graphs(const struct gpu_engine *engine) { return engine->graphs > 0; }

static bool host_can_read(const void *pointer) {
    char byte;
    struct iovec to = {&byte, 1}, from = {(void *)pointer, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1;
}

comm_result_t gpu_engine_check_pointer(comm_t comm, const void *pointer, const char *name,
                                       bool may_be_unmapped) {
    if (comm->gpu_engine->reaches_pageable) return COMM_SUCCESS;
    cuda_context_t previous = gpu_switch(&comm->gpu);
    void *on_device = NULL, *answer = &on_device;
    cuda.pointer_attributes(1, &(int){CUDA_POINTER_ON_DEVICE}, &answer, pointer);
    gpu_switch_back(&comm->gpu, previous);
    if (on_device || (may_be_unmapped && !host_can_read(pointer))) return COMM_SUCCESS;
    return error_set(
        COMM_ERROR_ARGUMENT,
        "GPU %d cannot reach the %s, %p. Pass that GPU's memory or pinned host memory, "
        "or create the communicator with COMM_MEMORY_HOST.",
        comm->gpu.device, name, pointer);
}
