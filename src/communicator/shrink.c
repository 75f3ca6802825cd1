#include "communicator/shrink.h"
#include "base/system.h"
#include <sys/param.h>

/* Kernels that a revoke has released end at once, unless other work is ahead of them. */
enum { RELEASED_KERNELS_MS = 200 };

static comm_result_t find_least_finished(comm_t parent, comm_t child, uint64_t *least) {
    uint64_t *counts;
    COMM_TRY(SYSTEM_ALLOCATE(counts, child->nranks));
    *least = counts[child->rank] = communicator_count_finished(parent, RELEASED_KERNELS_MS);
    comm_result_t result = bootstrap_all_gather(child->peers, counts, sizeof *counts);
    for (int rank = 0; rank < child->nranks; rank++) *least = MIN(*least, counts[rank]);
    free(counts);
    return result;
}

static comm_result_t shrink(const struct child_request *child_request, comm_t child,
                            struct init_arguments *init) {
    comm_t parent = child_request->parent;
    struct membership_change membership_change = child_proposal(child_request, child);
    COMM_TRY(bootstrap_agree_membership(parent->peers, &membership_change));
    init->id = membership_change.id;
    for (int old = 0; old < parent->nranks; old++) {
        if (old == parent->rank) child->rank = child->failure.rank = child->nranks;
        child->nranks += membership_change.stays[old] != 0;
    }
    uint64_t finished = 0;
    comm_result_t result = init_communicator(child, init, &membership_change.init_failure);
    if (result == COMM_SUCCESS) result = find_least_finished(parent, child, &finished);
    COMM_TRY(child_confirm(parent, child, result));
    parent->finished_on_all = finished + 1;
    return COMM_SUCCESS;
}

comm_result_t shrink_run(const struct child_request *child_request, comm_t child,
                         struct init_arguments *init) {
    child_await_turn(child_request);
    comm_result_t result = shrink(child_request, child, init);
    child_end_turn(child_request);
    return result;
}
