/* The API's calls that wait for a communicator's operations, and end it. */
#include "api/group.h"
#include "base/system.h"
#include "communicator/teardown.h"

enum { ABORT_WAIT_MS = 500 };

/* A GPU also looks idle when its kernels have been released, or when a CUDA error has ended them.
 */
static comm_result_t synchronize(comm_t comm) {
    COMM_TRY(communicator_await_gpu(comm));
    COMM_TRY(failure_check(&comm->failure));
    if (!comm->stream) return COMM_SUCCESS;
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    int status = cuda.stream_query(comm->stream);
    gpu_leave(&comm->gpu, scope);
    return status == CUDA_NOT_READY ? COMM_SUCCESS : cuda_check(status, "stream_query");
}

comm_result_t comm_synchronize(comm_t comm) {
    comm_result_t result = communicator_hold_initialised(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    return communicator_return(comm, synchronize(comm));
}

comm_result_t comm_finalize(comm_t comm) {
    comm_result_t result = communicator_hold_initialised(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    comm->finalized = true;
    return communicator_return(comm, communicator_drain(comm));
}

/* NCCL's destroy waits for the device, and ours sets the flag that would cut kernels short. */
static void await_user_kernels(comm_t comm) {
    user_kernels_watch(&comm->user_kernels, &comm->gpu, communicator_sweep);
    while (comm->user_kernels.state == USER_KERNELS_AWAITED &&
           failure_result(&comm->failure) == COMM_SUCCESS)
        system_sleep_us(100);
}

comm_result_t comm_destroy(comm_t comm) {
    if (!comm) return COMM_SUCCESS;
    comm_t handle = comm;
    comm_result_t result = handle_table_find(handle, &comm);
    if (result != COMM_SUCCESS || comm->closed) return error_report(NO_RANK, result);
    if (group_uses(comm))
        return error_report(comm->rank, error_set(COMM_ERROR_USAGE,
                                                  "the open group has calls on the "
                                                  "communicator. End it before the destroy."));
    if (communicator_hold_initialised(handle, &comm) != COMM_SUCCESS) return COMM_SUCCESS;
    if (comm->has_shared_abort_flag && comm->settings.like_nccl) await_user_kernels(comm);
    result = communicator_drain(comm);
    if (comm->failure_is_known || comm->revoked || comm->aborted) result = COMM_SUCCESS;
    communicator_close(comm);
    communicator_sweep();
    return communicator_return(comm, result);
}

comm_result_t comm_abort(comm_t comm) {
    if (!comm) return COMM_SUCCESS;
    comm_result_t result = communicator_hold(comm, &comm);
    if (result != COMM_SUCCESS) return comm ? COMM_SUCCESS : error_report(NO_RANK, result);
    teardown_at_abort(comm);
    comm->aborted = true;
    failure_raise(&comm->failure, error_set(COMM_ERROR_ABORTED, "the communicator was aborted"));
    if (!comm->initialising && comm->journal) journal_abort(comm->journal);
    communicator_close(comm);
    communicator_drop(comm);
    /* A call on another thread may hold the last reference. The process may exit once we return,
     * so let that call tell the other ranks first. */
    int64_t end_ms = system_now_ms() + ABORT_WAIT_MS;
    while (!comm->released && !group_uses(comm) && system_now_ms() < end_ms) system_sleep_us(100);
    return COMM_SUCCESS;
}
