/* Lets a test plant a fault once operations are waiting, however slow the machine is. A call that
 * comes after a failure is refused and poisons nothing, so the order matters. */
#ifndef TESTS_SUPPORT_BLOCKED_H
#define TESTS_SUPPORT_BLOCKED_H

#include "rank.h"
#include <pthread.h>

/* Returns once an operation of this rank on `comm` is waiting for a peer. */
void blocked_await(comm_t comm);

/* Collective. Rank `last` returns once every other rank's next operation on `comm` is waiting. The
 * others return at once. */
void blocked_await_others(const struct rank *rank, comm_t comm, int last);

/* Starts a thread that revokes `comm` once an operation is waiting. The caller joins it. */
pthread_t blocked_revoke(comm_t comm);

#endif
