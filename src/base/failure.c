#include "base/failure.h"
#include "base/log.h"
#include <sched.h>
#include <stdio.h>

comm_result_t failure_raise(struct failure *failure, comm_result_t result) {
    if (result != COMM_SUCCESS && !atomic_exchange(&failure->claimed, true)) {
        snprintf(failure->message, sizeof failure->message, "%s", error_message());
        roster_explain(failure->roster, failure->message, sizeof failure->message);
        const struct roster *previous = log_speak_for(failure->roster);
        if (result != COMM_ERROR_ABORTED) error_report(failure->rank, result);
        log_speak_for(previous);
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
