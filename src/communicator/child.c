#include "communicator/child.h"
#include "base/system.h"

void child_await_turn(const struct child_request *child_request) {
    while (child_request->parent->children_settled < child_request->turn) system_sleep_us(100);
}

void child_end_turn(const struct child_request *child_request) {
    child_request->parent->children_settled++;
}

struct membership_change child_proposal(const struct child_request *child_request, comm_t child) {
    comm_t parent = child_request->parent;
    return (struct membership_change){
        .stays = child_request->stays,
        .finds_lost = child_request->finds_lost,
        .aborted = {&parent->aborted, &(child ? child : parent)->aborted},
        .init_failure = child ? &child->failure : NULL};
}

comm_result_t child_confirm(comm_t parent, comm_t child, comm_result_t result) {
    failure_raise(&child->failure, result); /* this ends the other ranks' inits too */
    return bootstrap_confirm_membership(parent->peers, result == COMM_SUCCESS);
}
