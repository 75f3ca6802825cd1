#include "communicator/shrink.h"
#include "communicator/finished.h"

static comm_result_t shrink(const struct child_request *child_request, comm_t child,
                            struct init_arguments *init) {
    comm_t parent = child_request->parent;
    struct membership_change membership_change = child_proposal(child_request, child);
    COMM_TRY(bootstrap_agree_membership(parent->peers, &membership_change));
    init->id = membership_change.id;
    for (int old = 0; old < parent->nranks; old++) {
        if (old == parent->rank) child->failure.rank = child->rank = child->nranks;
        child->nranks += membership_change.stays[old] != 0;
    }
    struct finished_counts counts = {0};
    comm_result_t result = init_communicator(child, init, NULL);
    if (result == COMM_SUCCESS) result = finished_compare(parent, child, &counts);
    COMM_TRY(child_confirm(parent, child, result));
    finished_keep(parent, &counts);
    return COMM_SUCCESS;
}

comm_result_t shrink_run(const struct child_request *child_request, comm_t child,
                         struct init_arguments *init) {
    child_await_turn(child_request);
    comm_result_t result = shrink(child_request, child, init);
    child_end_turn(child_request);
    return result;
}
