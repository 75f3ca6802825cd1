/* The first error that broke a communicator, readable from any thread without blocking. */
#ifndef COMM_BASE_FAILURE_H
#define COMM_BASE_FAILURE_H

#include "base/error.h"
#include "base/rank_table.h"
#include <stdatomic.h>
#include <stdbool.h>

/* Starts zeroed, but for the first two fields. */
struct failure {
    atomic_int rank;
    const struct rank_table *rank_table; /* NULL, or who the ranks in its message are */
    atomic_bool claimed;
    _Atomic comm_result_t result; /* published after `message` */
    char message[ERROR_MESSAGE_BYTES];
};

/* Makes this thread's pending message the failure and prints it, unless there is one already or
 * `result` is COMM_ERROR_ABORTED, which is kept quietly. Returns failure_check. The watchdog then
 * tells the other ranks and releases the running operations. */
comm_result_t failure_raise(struct failure *failure, comm_result_t result);

static inline comm_result_t failure_result(const struct failure *failure) {
    return atomic_load_explicit(&failure->result, memory_order_acquire);
}

/* The failure's result, with its message made this thread's pending one; or COMM_SUCCESS. */
comm_result_t failure_check(const struct failure *failure);

#endif
