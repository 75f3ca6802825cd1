/* The API's calls that ask about the library or a communicator. */
#include "communicator/finished.h"

comm_result_t comm_get_version(int *version) {
    if (!version) return error_report(NO_RANK, error_null("version"));
    *version = COMM_VERSION;
    return COMM_SUCCESS;
}

const char *comm_get_error_string(comm_result_t result) {
    switch (result) {
    case COMM_SUCCESS: return "success";
    case COMM_ERROR_CUDA: return "CUDA error";
    case COMM_ERROR_SYSTEM: return "system error";
    case COMM_ERROR_INTERNAL: return "internal error";
    case COMM_ERROR_ARGUMENT: return "invalid argument";
    case COMM_ERROR_USAGE: return "invalid usage";
    case COMM_ERROR_REMOTE: return "another rank failed";
    case COMM_IN_PROGRESS: return "in progress";
    case COMM_ERROR_TIMEOUT: return "timed out";
    case COMM_ERROR_ABORTED: return "aborted";
    case COMM_ERROR_REVOKED: return "revoked";
    }
    return "unknown result";
}

const char *comm_get_last_error(comm_t comm) {
    comm_result_t result = comm ? handle_table_find(comm, &comm) : COMM_SUCCESS;
    if (result != COMM_SUCCESS) error_recall(error_message()); /* asking prints nothing */
    error_report(NO_RANK, comm ? failure_check(&comm->failure) : result);
    return error_latest();
}

comm_result_t comm_get_async_error(comm_t comm, comm_result_t *state) {
    comm_result_t result = state ? handle_table_find(comm, &comm) : error_null("state");
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    bool is_in_progress = communicator_is_in_progress(comm);
    *state = failure_result(&comm->failure);
    communicator_note_result(comm, *state);
    if (*state != COMM_SUCCESS && comm->revoked) *state = COMM_ERROR_REVOKED;
    if (*state == COMM_SUCCESS && is_in_progress) *state = COMM_IN_PROGRESS;
    return COMM_SUCCESS;
}

static comm_result_t hold_with_place(comm_t handle, comm_t *found) {
    COMM_TRY(handle_table_find(handle, found));
    /* A split's child learns its place only as it initialises. */
    return (*found)->config.nonblocking ? communicator_hold_initialised(handle, found)
                                        : communicator_hold(handle, found);
}

static comm_result_t query(comm_t comm, int *answer, size_t field_offset) {
    comm_result_t result =
        answer ? hold_with_place(comm, &comm) : error_null("place for the answer");
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    *answer = *(const int *)((const char *)comm + field_offset);
    return communicator_return(comm, COMM_SUCCESS);
}

comm_result_t comm_count(comm_t comm, int *nranks) {
    return query(comm, nranks, offsetof(struct comm, nranks));
}

comm_result_t comm_rank(comm_t comm, int *rank) {
    return query(comm, rank, offsetof(struct comm, rank));
}

comm_result_t comm_device(comm_t comm, int *device) {
    return query(comm, device, offsetof(struct comm, gpu.device));
}

comm_result_t comm_lost_ranks(comm_t comm, int *ranks, int capacity, int *count) {
    comm_result_t result = !count                   ? error_null("place for the count")
                           : !ranks && capacity > 0 ? error_null("place for the ranks")
                                                    : communicator_hold(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    bool is_up = !comm->initialising && comm->init_succeeded;
    *count = is_up ? bootstrap_list_lost(comm->peers, ranks, capacity) : 0;
    return communicator_return(comm, COMM_SUCCESS);
}

comm_result_t comm_finished_count(comm_t comm, size_t *count) {
    comm_result_t result =
        count ? communicator_hold_initialised(comm, &comm) : error_null("place for the count");
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    bool is_up = !comm->initialising && comm->init_succeeded;
    *count = is_up ? finished_count(comm) : 0;
    return communicator_return(comm, COMM_SUCCESS);
}
