/* Small services of the operating system: time, randomness, memory and threads. */
#ifndef COMM_BASE_SYSTEM_H
#define COMM_BASE_SYSTEM_H

#include "comm.h"
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* The clock of every timeout. It stands still while this process is stopped, so that such time
 * counts against no one; hence two processes cannot compare their readings. */
int64_t system_now_ns(void);
static inline int64_t system_now_ms(void) { return system_now_ns() / 1000000; }

/* A stop shows only as a gap between readings. So it is noticed only while some thread promises a
 * heartbeat: between these two calls, that thread reads the clock every SYSTEM_HEARTBEAT_MS at
 * least.
 */
enum { SYSTEM_HEARTBEAT_MS = 100 };
void system_begin_heartbeat(void);
void system_end_heartbeat(void);

/* The machine's clock, which never stands still. */
int64_t system_machine_ns(void);

void system_sleep_us(int64_t microseconds);

/* Tells the processor that this is a spin loop. */
static inline void system_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

comm_result_t system_random(void *bytes, size_t count);

/* Reads a short file. Leaves `text` alone if it cannot. */
bool system_read_text(const char *path, char *text, size_t bytes);

/* Random, and the same for all threads of a process; a forked child gets its own. */
uint64_t system_process_token(void);

/* Gives a handle for users that this process has not given before. It is odd, so never NULL, and
 * processes count from different starts. */
void *system_new_handle(void);

/* Sets the error for an allocation of `count` items that failed. */
comm_result_t system_out_of_memory(size_t count, size_t item_bytes);

/* Sets `pointer` to `count` zeroed items, to be released with free. */
#define SYSTEM_ALLOCATE(pointer, count)                                                            \
    (((pointer) = calloc((count) > 0 ? (count) : 1, sizeof(__typeof__(*(pointer)))))               \
         ? COMM_SUCCESS                                                                            \
         : (system_out_of_memory(count, sizeof(__typeof__(*(pointer)))), COMM_ERROR_SYSTEM))

/* Starts a named thread with every signal blocked, so that none of the program's lands on it. */
comm_result_t system_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                                  void *argument);

#endif
