#include "fatal.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* libcomm's own timeout is as long as the watchdog's, and its message names the late rank. The
 * watchdog waits this much longer so that libcomm reports first. */
enum { GRACE_SECONDS = 2 };

static pthread_mutex_t activity_lock = PTHREAD_MUTEX_INITIALIZER;
static char activity[256];
static atomic_bool progressed;
static int this_process, limit_seconds;

void fatal(int status, const char *format, ...) {
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fflush(stdout);
    pthread_mutex_lock(&activity_lock);
    if (*activity)
        fprintf(stderr, "%s: process %d, %s: %s\n", program_invocation_short_name, this_process,
                activity, message);
    else
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, message);
    _exit(status); /* exit handlers would wait for kernels that may never end */
}

void *allocate_or_die(size_t count, size_t item_bytes) {
    void *memory = calloc(count ? count : 1, item_bytes);
    if (!memory) fatal(STATUS_FAILED, "no memory for %zu items of %zu bytes", count, item_bytes);
    return memory;
}

static void *watch(void *unused) {
    for (int idle_seconds = 0; idle_seconds < limit_seconds + GRACE_SECONDS;) {
        sleep(1);
        idle_seconds = atomic_exchange(&progressed, 0) ? 0 : idle_seconds + 1;
    }
    fatal(STATUS_HUNG, "no progress for %d s (see --timeout)", limit_seconds);
    return unused;
}

void watchdog_start(int process, int seconds) {
    this_process = process;
    limit_seconds = seconds;
    watchdog_activity("starting");
    if (seconds == 0) return;
    pthread_t thread;
    if (pthread_create(&thread, NULL, watch, NULL)) fatal(STATUS_FAILED, "cannot start a thread");
    pthread_detach(thread);
}

void watchdog_progress(void) { atomic_store_explicit(&progressed, 1, memory_order_relaxed); }

void watchdog_activity(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&activity_lock);
    vsnprintf(activity, sizeof activity, format, arguments);
    pthread_mutex_unlock(&activity_lock);
    va_end(arguments);
    watchdog_progress();
}
