/* The API's calls that free a communicator's GPU memory for a while, and count it. */
#include "api/group.h"
#include "api/prepare.h"
#include "communicator/suspension.h"

static comm_result_t submit_suspension(comm_t comm, bool suspends) {
    COMM_TRY(failure_check(&comm->failure));
    if (comm->is_suspended == suspends)
        return error_set(COMM_ERROR_USAGE, "the communicator is %s",
                         suspends ? "suspended already" : "not suspended");
    if (group_uses(comm))
        return error_set(COMM_ERROR_USAGE, "the open group has calls on the communicator. End it "
                                           "before the suspend.");
    struct request *request;
    COMM_TRY(prepare_request(&request, &comm->config, false));
    comm->references++;
    comm->suspension_is_pending = true;
    request->suspension = comm;
    return group_submit_request(request);
}

static comm_result_t set_suspended(comm_t comm, bool suspends) {
    comm_result_t result = communicator_hold_initialised(comm, &comm);
    if (result != COMM_SUCCESS) return group_return(NO_RANK, result);
    result = group_return_for(comm, submit_suspension(comm, suspends));
    communicator_drop(comm);
    return result;
}

comm_result_t comm_suspend(comm_t comm) { return set_suspended(comm, true); }

comm_result_t comm_resume(comm_t comm) { return set_suspended(comm, false); }

comm_result_t comm_mem_stats(comm_t comm, size_t *releasable, size_t *fixed, int *is_suspended) {
    comm_result_t result = communicator_hold_initialised(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    size_t bytes = !comm->initialising && comm->init_succeeded ? suspension_gpu_bytes(comm) : 0;
    bool is_fixed = bytes && !gpu_attribute(comm->gpu.device, CUDA_VIRTUAL_MEMORY);
    if (releasable) *releasable = is_fixed ? 0 : bytes;
    if (fixed) *fixed = is_fixed ? bytes : suspension_kept_gpu_bytes(comm);
    if (is_suspended) *is_suspended = comm->is_suspended;
    return communicator_return(comm, COMM_SUCCESS);
}
