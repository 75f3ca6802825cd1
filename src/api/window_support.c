/* Calls for the drop-in, and for programs that build their own protocols on peer pointers. */
#include "api/for_drop_in.h"
#include "api/windows.h"
#include "communicator/communicator.h"
#include "topology/plan_paths.h"

static bool maps_in_runs_of(const struct plan *plan, int count) {
    for (int rank = 0; rank < plan->nranks; rank++)
        for (int peer = rank - rank % count; peer < rank; peer++)
            if (plan_transport(plan, rank, peer) != (plan->on_gpu ? TRANSPORT_P2P : TRANSPORT_SHM))
                return false;
    return true;
}

static int count_mapped(comm_t comm) {
    if (comm->gpu.context && !gpu_attribute(comm->gpu.device, CUDA_VIRTUAL_MEMORY)) return 0;
    const struct plan *plan = comm->resources.plan;
    int count = grouping_size(&plan->domains, plan->domains.of[0]);
    while (plan->nranks % count || !maps_in_runs_of(plan, count)) count--;
    return count;
}

/* A communicator whose init has failed has no plan and no journal. */
static comm_result_t hold_for_answer(comm_t handle, const void *answer, comm_t *comm) {
    if (!answer) return error_report(NO_RANK, error_null("place for the answer"));
    COMM_TRY(error_report(NO_RANK, communicator_hold_initialised(handle, comm)));
    if (!(*comm)->initialising && (*comm)->init_succeeded) return COMM_SUCCESS;
    return communicator_return(*comm, failure_check(&(*comm)->failure));
}

comm_result_t comm_mapped_count(comm_t comm, int *count) {
    COMM_TRY(hold_for_answer(comm, count, &comm));
    *count = count_mapped(comm);
    return communicator_return(comm, COMM_SUCCESS);
}

/* The journal's word is 0 or 1, and all processors that CUDA runs on are little-endian. */
comm_result_t comm_get_abort_flag(comm_t comm, const unsigned **flag) {
    COMM_TRY(hold_for_answer(comm, flag, &comm));
    *flag = (const unsigned *)&comm->journal->abort;
    comm->has_shared_abort_flag = true;
    return communicator_return(comm, COMM_SUCCESS);
}

static comm_result_t write_part(comm_t comm, const struct window *window, size_t offset,
                                const void *data, size_t bytes) {
    COMM_TRY(window_check_range(window, comm->rank, offset, bytes));
    if (bytes == 0) return COMM_SUCCESS;
    if (!data) return error_null("data");
    char *to = windows_peer_pointer(&comm->resources.windows, window, comm->rank) + offset;
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    comm_result_t result = one_sided_write(&comm->resources.windows.one_sided, to, data, bytes);
    gpu_leave(&comm->gpu, scope);
    return result;
}

comm_result_t comm_window_write(comm_t comm, comm_window_t window, size_t offset, const void *data,
                                size_t bytes) {
    COMM_TRY(error_report(NO_RANK, communicator_hold_initialised(comm, &comm)));
    struct window *found;
    comm_result_t result = windows_hold(&comm->resources.windows, window, &found);
    if (result != COMM_SUCCESS) return communicator_return(comm, result);
    result = write_part(comm, found, offset, data, bytes);
    windows_drop(found);
    return communicator_return(comm, result);
}
