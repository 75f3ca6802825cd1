/* Checks and times every algorithm, protocol and number of blocks, at each size. Each candidate
 * gets a communicator of its own, with a tuning that chooses it everywhere. */
#ifndef BENCH_TUNE_TRIALS_H
#define BENCH_TUNE_TRIALS_H

#include "session.h"

/* Fills in at most `most` of the session's layouts, with all candidates but those that use
 * multicast. */
void trials_run(struct session *session, int most);

/* Adds the candidates that use multicast, and gives true if there are some and all were right. */
bool trials_run_multicast(struct session *session);

#endif
