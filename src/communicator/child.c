#include "communicator/child.h"
#include "base/system.h"

void child_await_turn(const struct descent *descent) {
    while (descent->parent->descents_settled < descent->turn) system_sleep_us(100);
}

void child_end_turn(const struct descent *descent) { descent->parent->descents_settled++; }

struct membership_change child_proposal(const struct descent *descent, comm_t child) {
    comm_t parent = descent->parent;
    return (struct membership_change){
        .stays = descent->stays,
        .finds_lost = descent->finds_lost,
        .needs_health = descent->kind == DESCENT_GROW,
        .aborted = {&parent->aborted, &(child ? child : parent)->aborted},
        .init_failure = {.rank = parent->rank, .roster = &parent->roster}};
}

comm_result_t child_confirm(comm_t parent, comm_t child, comm_result_t result) {
    failure_raise(&child->failure, result); /* this ends the other ranks' inits too */
    return bootstrap_confirm_membership(parent->peers, result == COMM_SUCCESS);
}
