#include "base/system.h"
#include "base/error.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

int64_t system_machine_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Time is counted in beats of 17 ms. A gap of over 0.4 s between two readings means that the
 * process was stopped, and counts as only 50 ms. */
enum { BEAT_SHIFT = 24, STOP_BEATS = 24, COUNTED_BEATS = 3 };

static atomic_int heartbeats;
static _Atomic uint64_t
    beats; /* upper half: the beats spent stopped; lower half: the latest reading */

int64_t system_now_ns(void) {
    for (uint64_t known = beats;;) {
        int64_t now_ns = system_machine_ns();
        uint32_t beat = now_ns >> BEAT_SHIFT, gap = beat - (uint32_t)known;
        uint64_t stopped =
            (known >> 32) + (gap > STOP_BEATS && heartbeats ? gap - COUNTED_BEATS : 0);
        if (!gap || atomic_compare_exchange_weak(&beats, &known, stopped << 32 | beat))
            return now_ns - (int64_t)(stopped << BEAT_SHIFT);
    }
}

static void end_heartbeats_in_child(void) { heartbeats = 0; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, end_heartbeats_in_child);
}

void system_begin_heartbeat(void) {
    system_now_ns(); /* the gap until now was no stop */
    heartbeats++;
}

void system_end_heartbeat(void) {
    system_now_ns();
    heartbeats--;
}

void system_sleep_us(int64_t microseconds) {
    /* An absolute end, so that a stream of signals cannot stretch the sleep. */
    int64_t end_ns = system_machine_ns() + microseconds * 1000;
    struct timespec end = {end_ns / 1000000000, end_ns % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) continue;
}

comm_result_t system_random(void *bytes, size_t count) {
    for (size_t done = 0; done < count;) {
        ssize_t got = TEMP_FAILURE_RETRY(getrandom((char *)bytes + done, count - done, 0));
        if (got < 0) return error_from_errno("cannot get random bytes");
        done += got;
    }
    return COMM_SUCCESS;
}

bool system_read_text(const char *path, char *text, size_t bytes) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t got = read(file, text, bytes - 1);
    close(file);
    if (got > 0) text[got] = '\0';
    return got > 0;
}

static _Atomic uint64_t process_token;

static void draw_process_token(void) {
    uint64_t token;
    if (system_random(&token, sizeof token) != COMM_SUCCESS)
        token = (uint64_t)system_now_ns() << 22 ^ getpid();
    process_token = token;
}

static void draw_first_process_token(void) {
    draw_process_token();
    pthread_atfork(NULL, NULL, draw_process_token);
}

uint64_t system_process_token(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_first_process_token);
    return process_token;
}

void *system_new_handle(void) {
    static _Atomic uint64_t count;
    return (void *)((system_process_token() + 4 * count++) / 2 | 1);
}

comm_result_t system_out_of_memory(size_t count, size_t item_bytes) {
    return error_set(COMM_ERROR_SYSTEM, "out of host memory: cannot allocate %zu x %zu bytes",
                     count, item_bytes);
}

comm_result_t system_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                                  void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int refusal = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (refusal) {
        errno = refusal;
        return error_from_errno("out of memory or threads: cannot start %s", name);
    }
    pthread_setname_np(*thread, name);
    return COMM_SUCCESS;
}
