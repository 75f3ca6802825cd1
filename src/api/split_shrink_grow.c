/* The API's calls that make a communicator from another, and revoke, which prepares for them. */
#include "api/group.h"
#include "api/prepare.h"
#include "base/system.h"
#include "communicator/grow.h"
#include <string.h>

static void revoke_operations(comm_t comm) {
    comm->revoked = true;
    bootstrap_revoke(comm->peers);
}

comm_result_t comm_revoke(comm_t comm) {
    comm_result_t result = communicator_hold(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    if (comm->initialising || !comm->init_succeeded)
        result = error_set(COMM_ERROR_USAGE, "a communicator that has not come up cannot be "
                                             "revoked. Abort it instead.");
    else
        revoke_operations(comm);
    return communicator_return(comm, result);
}

static comm_result_t hold_parent(comm_t handle, comm_t *parent, comm_t *child) {
    if (!child) return error_null("place for the communicator");
    *child = NULL;
    return communicator_hold_initialised(handle, parent);
}

/* Checks that the init has succeeded, whatever has happened since. The child of a shrink can even
 * have a failure before its init succeeds, so this waits for the init itself. */
static comm_result_t check_init_succeeded(comm_t parent) {
    while (parent->initialising) system_sleep_us(100);
    if (parent->init_succeeded) return COMM_SUCCESS;
    return error_set(COMM_ERROR_USAGE, "the communicator never came up: %s",
                     parent->failure.message);
}

static comm_result_t leave_parent(comm_t parent, comm_result_t result) {
    result = group_return_for(parent, result);
    communicator_drop(parent);
    return result;
}

/* Takes over `child_request.stays`. */
static comm_result_t prepare_child(struct request **request, struct child_request child_request,
                                   const comm_config_t *given) {
    comm_config_t config;
    comm_result_t result = prepare_config(&config, given ? given : &child_request.parent->config);
    if (result == COMM_SUCCESS)
        result = prepare_request(request, &config, child_request.color != COMM_SPLIT_NO_COLOR);
    if (result != COMM_SUCCESS) {
        free(child_request.stays);
        return result;
    }
    child_request.parent->references++;
    (*request)->child_request = child_request;
    return COMM_SUCCESS;
}

static comm_result_t submit_child(struct request *request, comm_t *handle) {
    comm_t child = request->comm, parent = request->child_request.parent;
    if (!child) return prepare_submit(request, handle, COMM_SUCCESS);
    child->identity = parent->identity;
    child->parent = parent;
    bool keeps_name =
        request->child_request.kind != CHILD_SPLIT && *parent->rank_table.label == '"';
    if (keeps_name && !*child->rank_table.label)
        memcpy(child->rank_table.label, parent->rank_table.label, LABEL_BYTES);
    comm_memory_t memory = child->config.memory;
    bool inherits =
        memory == COMM_MEMORY_AUTO || (memory == COMM_MEMORY_GPU && parent->gpu.context);
    return prepare_submit(request, handle,
                          inherits ? gpu_attach_like(&child->gpu, &parent->gpu)
                                   : prepare_gpu(&child->gpu, memory));
}

static comm_result_t list_who_stays(struct child_request *child_request, const int *excluded,
                                    int count) {
    comm_t parent = child_request->parent;
    if (count > 0 && !excluded) return error_null("list of excluded ranks");
    for (int i = 0; i < count; i++) {
        COMM_TRY(prepare_check_rank(parent->nranks, excluded[i]));
        if (excluded[i] == parent->rank)
            return error_set(COMM_ERROR_ARGUMENT,
                             "rank %d is excluded, so it must not call the shrink", parent->rank);
    }
    COMM_TRY(SYSTEM_ALLOCATE(child_request->stays, parent->nranks));
    memset(child_request->stays, 1, parent->nranks);
    for (int i = 0; i < count; i++) child_request->stays[excluded[i]] = 0;
    return COMM_SUCCESS;
}

static comm_result_t split(comm_t parent, int color, int key, comm_t *handle,
                           const comm_config_t *given) {
    if (color < 0 && color != COMM_SPLIT_NO_COLOR)
        return error_set(COMM_ERROR_ARGUMENT, "the colour, %d, is negative", color);
    struct child_request child_request = {parent, CHILD_SPLIT, .color = color, .key = key};
    COMM_TRY(parent->revoked ? list_who_stays(&child_request, NULL, 0)
                             : communicator_check_usable(parent));
    struct request *request;
    COMM_TRY(prepare_child(&request, child_request, given));
    return submit_child(request, handle);
}

comm_result_t comm_split(comm_t comm, int color, int key, comm_t *child,
                         const comm_config_t *config) {
    comm_result_t result = hold_parent(comm, &comm, child);
    if (result != COMM_SUCCESS) return group_return(NO_RANK, result);
    return leave_parent(comm, split(comm, color, key, child, config));
}

static comm_result_t shrink(comm_t parent, const int *excluded, int count, comm_t *handle,
                            const comm_config_t *given) {
    struct child_request child_request = {parent, CHILD_SHRINK,
                                          .finds_lost = count == COMM_SHRINK_LOST};
    if (count < 0 && !child_request.finds_lost)
        return error_set(COMM_ERROR_ARGUMENT, "the count of excluded ranks, %d, is negative",
                         count);
    COMM_TRY(check_init_succeeded(parent));
    COMM_TRY(list_who_stays(&child_request, excluded, count));
    struct request *request;
    COMM_TRY(prepare_child(&request, child_request, given));
    if (child_request.finds_lost) revoke_operations(parent);
    parent->failure_is_known = true;
    bootstrap_skip_release_delay(parent->peers);
    return submit_child(request, handle);
}

comm_result_t comm_shrink(comm_t comm, const int *excluded, int count, comm_t *child,
                          const comm_config_t *config) {
    comm_result_t result = hold_parent(comm, &comm, child);
    if (result != COMM_SUCCESS) return group_return(NO_RANK, result);
    return leave_parent(comm, shrink(comm, excluded, count, child, config));
}

comm_result_t comm_get_grow_id(comm_t comm, comm_unique_id_t *id) {
    comm_result_t result =
        id ? communicator_hold_usable(comm, &comm) : error_null("place for the id");
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    result = comm->children_settled == comm->children_requested
                 ? grow_create_id(comm, id)
                 : error_set(COMM_ERROR_USAGE, "a split, shrink or grow is still under way");
    return communicator_return(comm, result);
}

/* A parent that has failed is left to the request, which tells the newcomers. */
static comm_result_t grow(comm_t parent, int nranks, const comm_unique_id_t *id, comm_t *handle,
                          const comm_config_t *given) {
    COMM_TRY(check_init_succeeded(parent));
    COMM_TRY(prepare_check_rank(nranks, 0));
    if (nranks <= parent->nranks)
        return error_set(COMM_ERROR_ARGUMENT, "a communicator of %d ranks cannot grow to %d",
                         parent->nranks, nranks);
    if (parent->revoked)
        return error_set(COMM_ERROR_REVOKED,
                         "a revoked communicator cannot grow. Shrink it first.");
    struct child_request child_request = {parent, .kind = CHILD_GROW};
    COMM_TRY(list_who_stays(&child_request, NULL, 0));
    struct request *request;
    COMM_TRY(prepare_child(&request, child_request, given));
    if (id) request->init.id = *id;
    request->comm->failure.rank = request->comm->rank = parent->rank;
    request->comm->nranks = nranks;
    return submit_child(request, handle);
}

comm_result_t comm_grow(comm_t comm, int nranks, const comm_unique_id_t *id, comm_t *child,
                        const comm_config_t *config) {
    comm_result_t result = hold_parent(comm, &comm, child);
    if (result != COMM_SUCCESS) return group_return(NO_RANK, result);
    return leave_parent(comm, grow(comm, nranks, id, child, config));
}
