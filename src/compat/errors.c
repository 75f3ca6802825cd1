#include "compat/errors.h"
#include "compat/nccl_api.h"
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* Kept here, since libcomm knows neither the drop-in's own errors nor, when PyTorch asks with a
 * NULL communicator, which one it has just seen fail. */
static _Thread_local char thread_message[ERROR_MESSAGE_BYTES];
static char process_message[ERROR_MESSAGE_BYTES];
static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;

/* The thread that held it at a fork does not exist in the child. */
static void free_lock_in_child(void) { process_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, free_lock_in_child);
}

const char *compat_thread_message(void) { return thread_message; }

void compat_keep_message(const char *message) {
    snprintf(thread_message, ERROR_MESSAGE_BYTES, "%s", message);
    pthread_mutex_lock(&process_lock);
    memcpy(process_message, thread_message, ERROR_MESSAGE_BYTES);
    pthread_mutex_unlock(&process_lock);
}

static bool is_failure(comm_result_t result) {
    return result != COMM_SUCCESS && result != COMM_IN_PROGRESS;
}

comm_result_t compat_state(comm_t comm, comm_result_t state) {
    if (!is_failure(state)) return state;
    compat_keep_message(comm_get_last_error(comm));
    if (state == COMM_ERROR_TIMEOUT) return COMM_ERROR_REMOTE;
    return state == COMM_ERROR_ABORTED || state == COMM_ERROR_REVOKED ? COMM_ERROR_USAGE : state;
}

comm_result_t compat_result(comm_result_t result) { return compat_state(NULL, result); }

comm_result_t compat_fail(comm_result_t result, const char *format, ...) {
    char message[ERROR_MESSAGE_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    log_warn(NO_RANK, "%s", message);
    compat_keep_message(message);
    return result;
}

const char *ncclGetErrorString(comm_result_t result) { return comm_get_error_string(result); }

const char *ncclGetLastError(comm_t comm) {
    comm_result_t state;
    if (comm && comm_get_async_error(comm, &state) == COMM_SUCCESS && is_failure(state) &&
        state != COMM_ERROR_REVOKED)
        return comm_get_last_error(comm);
    static _Thread_local char copy[ERROR_MESSAGE_BYTES];
    pthread_mutex_lock(&process_lock);
    memcpy(copy, thread_message[0] ? thread_message : process_message, ERROR_MESSAGE_BYTES);
    pthread_mutex_unlock(&process_lock);
    return copy[0] ? copy : comm_get_last_error(NULL);
}
