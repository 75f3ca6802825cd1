#include "base/error.h"
#include "base/nccl_names.h"
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char pending[ERROR_MESSAGE_BYTES], thread_latest[ERROR_MESSAGE_BYTES];
static _Thread_local bool pending_was_printed, is_quiet;

static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static char process_latest[ERROR_MESSAGE_BYTES];

/* The thread that held it at a fork does not exist in the child. */
static void free_lock_in_child(void) { process_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, free_lock_in_child);
}

__attribute__((format(printf, 1, 0))) static void set_pending(const char *format, va_list values) {
    char message[ERROR_MESSAGE_BYTES] = "";
    vsnprintf(message, sizeof message, format, values);
    nccl_names_substitute(message, sizeof message);
    memcpy(pending, message, sizeof pending);
    pending_was_printed = false;
}

void error_format(const char *format, ...) {
    va_list values;
    va_start(values, format);
    set_pending(format, values);
    va_end(values);
}

static const char *remedy_for(int number) {
    switch (number) {
    case EMFILE: return ". Raise the descriptor limit (ulimit -n).";
    case ENFILE: return ". Raise the system's descriptor limit (fs.file-max).";
    case EFBIG: return ". Raise the file size limit (ulimit -f).";
    default: return "";
    }
}

void error_format_errno(const char *format, ...) {
    int number = errno;
    va_list values;
    va_start(values, format);
    set_pending(format, values);
    va_end(values);
    char text[128];
    error_format("%s: %s%s", pending, strerror_r(number, text, sizeof text), remedy_for(number));
    errno = number;
}

const char *error_message(void) { return pending; }

void error_recall(const char *message) {
    error_format("%s", message);
    pending_was_printed = true;
}

void error_set_quiet(bool quiet) { is_quiet = quiet; }

comm_result_t error_report(int rank, comm_result_t result) {
    if (result == COMM_SUCCESS || result == COMM_IN_PROGRESS || is_quiet) return result;
    if (!pending_was_printed) log_warn(rank, "%s", pending);
    pending_was_printed = true;
    memcpy(thread_latest, pending, sizeof pending);
    pthread_mutex_lock(&process_lock);
    memcpy(process_latest, pending, sizeof pending);
    pthread_mutex_unlock(&process_lock);
    return result;
}

const char *error_latest(void) {
    static _Thread_local char copy[ERROR_MESSAGE_BYTES];
    pthread_mutex_lock(&process_lock);
    memcpy(copy, thread_latest[0] ? thread_latest : process_latest, sizeof copy);
    pthread_mutex_unlock(&process_lock);
    return copy;
}
