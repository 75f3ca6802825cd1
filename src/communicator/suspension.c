#include "communicator/suspension.h"
#include "base/system.h"
#include "engine/gpu/gpu_engine.h"
#include <stdio.h>

struct vote {
    int64_t surplus_slots; /* the slots that the rank has sent, less those that it has received */
    int32_t result;
    char cause[244];
};

static comm_result_t combine_votes(const struct vote *votes, int nranks, const char *verb) {
    int64_t surplus_slots = 0;
    for (int rank = 0; rank < nranks; rank++) {
        if (votes[rank].result != COMM_SUCCESS)
            return error_set(votes[rank].result, "rank %d cannot %s: %.243s", rank, verb,
                             votes[rank].cause);
        surplus_slots += votes[rank].surplus_slots;
    }
    if (surplus_slots == 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_USAGE, "a send has not been received, and a suspend would lose it");
}

/* A barrier after which all ranks have the error of the lowest rank that failed. If `own` is an
 * error, its message is the thread's pending one. */
static comm_result_t agree(comm_t comm, comm_result_t own, int64_t surplus_slots) {
    struct vote *votes;
    if (SYSTEM_ALLOCATE(votes, comm->nranks) != COMM_SUCCESS)
        return failure_raise(&comm->failure, COMM_ERROR_SYSTEM);
    votes[comm->rank] = (struct vote){surplus_slots, own, ""};
    if (own != COMM_SUCCESS)
        snprintf(votes[comm->rank].cause, sizeof votes->cause, "%.243s", error_message());
    comm_result_t result = bootstrap_all_gather(comm->peers, votes, sizeof *votes);
    if (result == COMM_SUCCESS)
        result = combine_votes(votes, comm->nranks, comm->is_suspended ? "resume" : "suspend");
    free(votes);
    return result;
}

static comm_result_t release_memory(comm_t comm) {
    struct resources *resources = &comm->resources;
    links_release_memory(&resources->links);
    buffer_mappings_release_memory(resources->mappings);
    gpu_engine_release_memory(resources->engine);
    return bootstrap_all_gather(comm->peers, NULL, 0);
}

static comm_result_t suspend(comm_t comm) {
    COMM_TRY(communicator_await_gpu(comm));
    int64_t surplus_slots = 0;
    comm_result_t saved = gpu_engine_save(comm->resources.engine, &surplus_slots);
    COMM_TRY(agree(comm, saved, surplus_slots));
    links_halt(&comm->resources.links);
    COMM_TRY(bootstrap_all_gather(comm->peers, NULL, 0));
    return release_memory(comm);
}

static comm_result_t restore_memory(comm_t comm) {
    COMM_TRY(gpu_engine_restore_memory(comm->resources.engine));
    COMM_TRY(buffer_mappings_restore_memory(comm->resources.mappings));
    return links_restore_memory(&comm->resources.links, comm->stream);
}

static comm_result_t resume(comm_t comm) {
    struct links *links = &comm->resources.links;
    comm_result_t result = agree(comm, restore_memory(comm), 0);
    if (result == COMM_SUCCESS) result = agree(comm, links_remap(links), 0);
    if (result == COMM_SUCCESS) return failure_raise(&comm->failure, links_restart(links));
    COMM_TRY(release_memory(comm));
    return result;
}

comm_result_t suspension_set(comm_t comm, bool is_suspended) {
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    comm_result_t result = !comm->gpu.context ? agree(comm, COMM_SUCCESS, 0)
                           : is_suspended     ? suspend(comm)
                                              : resume(comm);
    gpu_leave(&comm->gpu, scope);
    if (result == COMM_SUCCESS) comm->is_suspended = is_suspended;
    return result;
}

size_t suspension_gpu_bytes(const struct comm *comm) {
    const struct resources *resources = &comm->resources;
    if (!comm->gpu.context) return 0;
    return gpu_engine_bytes(resources->engine) + buffer_mappings_bytes(resources->mappings) +
           links_gpu_bytes(&resources->links);
}
