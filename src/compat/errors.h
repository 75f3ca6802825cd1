/* Gives results and messages as NCCL's callers expect them. */
#ifndef COMM_COMPAT_ERRORS_H
#define COMM_COMPAT_ERRORS_H

#include "base/error.h"

/* Turns libcomm's result into one that NCCL has, and keeps a failure's message for
 * ncclGetLastError. Every result of libcomm's leaves through here or through compat_state. */
comm_result_t compat_result(comm_result_t result);

/* The same for the state of `comm`, which no call of this thread need have caused. */
comm_result_t compat_state(comm_t comm, comm_result_t state);

/* Prints and keeps an error that the drop-in itself found, and returns `result`. */
__attribute__((format(printf, 2, 3), cold)) comm_result_t compat_fail(comm_result_t result,
                                                                      const char *format, ...);

#define compat_null(call, what) compat_fail(COMM_ERROR_ARGUMENT, "%s: the %s is NULL", call, what)

/* The same for an error of src/base/, whose message is pending. It passes a success on. */
static inline comm_result_t compat_report(comm_result_t result) {
    return result == COMM_SUCCESS ? result : compat_fail(result, "%s", error_message());
}

/* These hand the message of a failure from one thread to another. */
const char *compat_thread_message(void);
void compat_keep_message(const char *message);

#endif
