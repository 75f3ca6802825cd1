/* Error messages: written where the fault is found, printed once where the call leaves the API. */
#ifndef COMM_BASE_ERROR_H
#define COMM_BASE_ERROR_H

#include "base/log.h"
#include "comm.h"
#include <stdbool.h>

#define COMM_TRY(call)                                                                             \
    do {                                                                                           \
        comm_result_t tried = (call);                                                              \
        if (tried != COMM_SUCCESS) return tried;                                                   \
    } while (0)

/* Sets this thread's pending message. Its own arguments may include error_message(). */
__attribute__((format(printf, 1, 2), cold)) void error_format(const char *format, ...);

/* The same, followed by errno's text and, where one helps, a remedy. */
__attribute__((format(printf, 1, 2), cold)) void error_format_errno(const char *format, ...);

/* Macros, so that the compiler and the analyser see that the result is no success. */
#define error_set(code, ...) (error_format(__VA_ARGS__), (code))
#define error_null(what) error_set(COMM_ERROR_ARGUMENT, "the %s is NULL", what)
#define error_from_errno(...) (error_format_errno(__VA_ARGS__), COMM_ERROR_SYSTEM)

/* This thread's pending message, without the prefix that says who speaks. */
const char *error_message(void);

/* Sets the pending message to one that has been printed, so that error_report keeps quiet. */
void error_recall(const char *message);

/* Prints the pending message, keeps it for comm_get_last_error, and returns `result`. It does
 * nothing for COMM_SUCCESS and COMM_IN_PROGRESS. */
comm_result_t error_report(int rank, comm_result_t result);

/* While this is set, error_report does nothing on this thread. */
void error_set_quiet(bool quiet);

/* A thread-local copy of this thread's latest reported message, else the process's, else "". */
const char *error_latest(void);

#endif
