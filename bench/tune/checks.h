/* Runs the collectives on every path that a job may take, and compares them with known results. */
#ifndef BENCH_TUNE_CHECKS_H
#define BENCH_TUNE_CHECKS_H

#include "session.h"

void checks_run(struct session *session);

/* Checks one communicator of `nranks` ranks with every collective, type, operator and kind of
 * buffer, and gives the wrong elements. */
uint64_t checks_run_on(struct session *session, struct contender *contender, int nranks);

/* Adds a result to the session's, and prints it. */
void checks_record(struct session *session, const char *name, uint64_t wrong);

#endif
