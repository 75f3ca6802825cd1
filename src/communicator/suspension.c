#include "communicator/suspension.h"
#include "base/system.h"
#include "control/vote.h"
#include "engine/gpu/gpu_engine.h"

static struct voter voter_of(comm_t comm) {
    return (struct voter){comm->peers, &comm->failure, comm->rank, comm->nranks,
                          comm->is_suspended ? "resume" : "suspend"};
}

static comm_result_t agree(comm_t comm, comm_result_t own) {
    struct voter voter = voter_of(comm);
    return vote(&voter, own);
}

/* The same, and replaces `*slots` by its sum over all ranks. */
static comm_result_t agree_and_add(comm_t comm, comm_result_t own, int64_t *slots) {
    struct voter voter = voter_of(comm);
    int64_t *all;
    comm_result_t result = vote_and_gather(&voter, own, slots, sizeof *slots, &all);
    *slots = 0;
    for (int rank = 0; rank < comm->nranks && result == COMM_SUCCESS; rank++) *slots += all[rank];
    free(all);
    return result;
}

/* A put may still be in a FIFO, since its target need not have waited yet. */
static comm_result_t deliver_puts(comm_t comm) {
    struct resources *resources = &comm->resources;
    for (int64_t surplus_slots = resources->windows.one_sided.is_open; surplus_slots != 0;) {
        if (resources->links.network) network_announce(resources->links.network, 0);
        comm_result_t result = async_progress_flush(resources->engine);
        if (result == COMM_SUCCESS) result = communicator_await_gpu(comm);
        surplus_slots = message_fifos_surplus(&resources->windows.one_sided.fifos);
        COMM_TRY(agree_and_add(comm, result, &surplus_slots));
    }
    return COMM_SUCCESS;
}

static comm_result_t release_memory(comm_t comm) {
    struct resources *resources = &comm->resources;
    moe_list_release_memory(&resources->moes, &resources->windows);
    links_release_memory(&resources->links);
    message_fifos_release_memory(&resources->windows.one_sided.fifos);
    buffer_mappings_release_memory(resources->mappings);
    gpu_engine_release_memory(resources->engine);
    return bootstrap_all_gather(comm->peers, NULL, 0);
}

static comm_result_t suspend(comm_t comm) {
    COMM_TRY(communicator_await_gpu(comm));
    COMM_TRY(deliver_puts(comm));
    int64_t surplus_slots = 0;
    comm_result_t saved = gpu_engine_save(comm->resources.engine, &surplus_slots);
    COMM_TRY(agree_and_add(comm, saved, &surplus_slots));
    if (surplus_slots != 0)
        return error_set(COMM_ERROR_USAGE,
                         "a send has not been received, and a suspend would lose it");
    struct voter voter = voter_of(comm);
    COMM_TRY(moe_list_save(&comm->resources.moes, &comm->resources.windows, &voter));
    async_progress_stop(&comm->resources.progress);
    links_halt(&comm->resources.links);
    COMM_TRY(bootstrap_all_gather(comm->peers, NULL, 0));
    return release_memory(comm);
}

static comm_result_t restore_memory(comm_t comm) {
    COMM_TRY(gpu_engine_restore_memory(comm->resources.engine));
    COMM_TRY(buffer_mappings_restore_memory(comm->resources.mappings));
    COMM_TRY(message_fifos_restore_memory(&comm->resources.windows.one_sided.fifos));
    return links_restore_memory(&comm->resources.links, comm->stream);
}

/* A graph may hold kernels that cannot do without it. */
static comm_result_t restore_nvls(comm_t comm) {
    if (comm->resources.link_plan->multicast_channels == 0) return COMM_SUCCESS;
    struct voter voter = voter_of(comm);
    int64_t graphs = engine_has_graphs(comm->resources.engine);
    COMM_TRY(agree_and_add(comm, COMM_SUCCESS, &graphs));
    return resources_open_nvls(&comm->resources, &voter, graphs > 0);
}

static comm_result_t restart(struct resources *resources) {
    COMM_TRY(links_restart(&resources->links));
    COMM_TRY(one_sided_restart(&resources->windows.one_sided));
    return async_progress_start(&resources->progress, resources->engine);
}

static comm_result_t resume(comm_t comm) {
    struct links *links = &comm->resources.links;
    comm_result_t result = agree(comm, restore_memory(comm));
    if (result == COMM_SUCCESS) result = agree(comm, links_remap(links));
    struct voter voter = voter_of(comm);
    if (result == COMM_SUCCESS)
        result = moe_list_restore_memory(&comm->resources.moes, &comm->resources.windows, &voter);
    if (result == COMM_SUCCESS) result = restore_nvls(comm);
    if (result == COMM_SUCCESS) return failure_raise(&comm->failure, restart(&comm->resources));
    COMM_TRY(release_memory(comm));
    return result;
}

comm_result_t suspension_set(comm_t comm, bool is_suspended) {
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    comm_result_t result = !comm->gpu.context ? agree(comm, COMM_SUCCESS)
                           : is_suspended     ? suspend(comm)
                                              : resume(comm);
    gpu_leave(&comm->gpu, scope);
    if (result == COMM_SUCCESS) comm->is_suspended = is_suspended;
    return result;
}

size_t suspension_gpu_bytes(struct comm *comm) {
    struct resources *resources = &comm->resources;
    if (!comm->gpu.context) return 0;
    return gpu_engine_bytes(resources->engine) + buffer_mappings_bytes(resources->mappings) +
           links_gpu_bytes(&resources->links) +
           moe_list_bytes(&resources->moes, &resources->windows) +
           resources->windows.one_sided.fifos.staging.gpu_bytes;
}

size_t suspension_kept_gpu_bytes(struct comm *comm) {
    struct windows *windows = &comm->resources.windows;
    if (!comm->gpu.context || !windows->one_sided.is_open) return 0;
    return windows->one_sided.segment->own->bytes + windows->allocated_bytes -
           moe_list_bytes(&comm->resources.moes, windows);
}
