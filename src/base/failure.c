#include "base/failure.h"
#include "base/log.h"
#include <sched.h>
#include <stdio.h>

comm_result_t failure_raise(struct failure *failure, comm_result_t result) {
    if (result != COMM_SUCCESS && !atomic_exchange(&failure->claimed, true)) {
        snprintf(failure->message, sizeof failure->message, "%s", error_message());
        rank_table_explain(failure->rank_table, failure->message, sizeof failure->message);
        const struct rank_table *previous = log_use_rank_table(failure->rank_table);
        if (result != COMM_ERROR_ABORTED) error_report(failure->rank, result);
        log_use_rank_table(previous);
        atomic_store_explicit(&failure->result, result, memory_order_release);
    }
    /* Another thread may be between claiming and publishing. */
    while (failure->claimed && failure_result(failure) == COMM_SUCCESS) sched_yield();
    return failure_check(failure);
}

comm_result_t failure_check(const struct failure *failure) {
    comm_result_t result = failure_result(failure);
    if (result != COMM_SUCCESS) error_recall(failure->message);
    return result;
}
