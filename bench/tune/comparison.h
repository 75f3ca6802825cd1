/* Times libcomm with and without the new file, beside any peers that --compare names. */
#ifndef BENCH_TUNE_COMPARISON_H
#define BENCH_TUNE_COMPARISON_H

#include "session.h"

/* `tuning` may be NULL. */
void comparison_run(struct session *session, const struct tuning *tuning);

/* The heading of a column of struct comparison. */
const char *comparison_column_name(const struct session *session, int column);

#endif
