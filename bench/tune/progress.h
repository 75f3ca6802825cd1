/* The progress bar, and the lines that are printed above it. Only the first worker prints. */
#ifndef BENCH_TUNE_PROGRESS_H
#define BENCH_TUNE_PROGRESS_H

#include "session.h"

/* `share` is how much of the step is done. Without a terminal, each fifth gets a line. */
void progress_show(const struct session *session, const char *step, double share);

__attribute__((format(printf, 2, 3))) void progress_print(const struct session *session,
                                                          const char *format, ...);

#endif
