/* What split, shrink and grow have in common: each makes a child from a parent communicator. */
#ifndef COMM_COMMUNICATOR_CHILD_H
#define COMM_COMMUNICATOR_CHILD_H

#include "communicator/init.h"

/* What this rank has asked for. */
struct child_request {
    comm_t parent;
    enum { CHILD_SPLIT, CHILD_SHRINK, CHILD_GROW, CHILD_WINDOW } kind;
    int turn;       /* its place among the parent's requests, in the order of the calls */
    int color, key; /* the arguments of a split */
    uint8_t
        *stays; /* a flag for each of the parent's ranks; NULL in the split of a healthy parent */
    bool finds_lost; /* the ranks must first agree on which of those that stay are lost */
};

/* Waits until the parent's earlier requests have finished with its control plane. */
void child_await_turn(const struct child_request *child_request);

/* Lets the parent's next request begin. */
void child_end_turn(const struct child_request *child_request);

/* What this rank proposes when the parent's ranks agree on the child's members. */
struct membership_change child_proposal(const struct child_request *child_request, comm_t child);

/* Given how the child's init has ended here, gives the result that all ranks agree on. */
comm_result_t child_confirm(comm_t parent, comm_t child, comm_result_t result);

#endif
