/* How a benchmark ends early: on an error, or when it stops making progress. */
#ifndef BENCH_FATAL_H
#define BENCH_FATAL_H

#include <stddef.h>

enum { STATUS_WRONG = 1, STATUS_USAGE = 2, STATUS_FAILED = 3, STATUS_HUNG = 4 };

/* Prints the message and the current activity, and ends the process. */
__attribute__((format(printf, 2, 3), noreturn)) void fatal(int status, const char *format, ...);

/* Gives zeroed memory, to be released with free. */
__attribute__((returns_nonnull)) void *allocate_or_die(size_t count, size_t item_bytes);

/* Ends this process, the `process`th of the run, after `seconds` without progress; 0 for never. */
void watchdog_start(int process, int seconds);
void watchdog_progress(void);

/* Counts as progress, and names the work that follows for the message if it fails or hangs. */
__attribute__((format(printf, 1, 2))) void watchdog_activity(const char *format, ...);

#endif
