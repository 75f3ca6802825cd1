/* Asks a stalled communicator's ranks what they are doing, and follows the waits to the root cause.
 *
 * This runs on a thread of its own, because the control thread must be free to answer. Each process
 * is asked directly, since a stopped one would pass nothing on. */
#ifndef COMM_CONTROL_STATUS_ROOT_CAUSE_THREAD_H
#define COMM_CONTROL_STATUS_ROOT_CAUSE_THREAD_H

#include "control/status/root_cause.h"

struct root_cause_thread;

/* A search among `nranks` ranks ends within this time. */
int64_t root_cause_thread_limit_ms(int nranks);

/* Starts at the waits of `rank`, a rank of this process in the communicator `comm_hash`. `endpoint`
 * and `secret` are that rank's own. Returns NULL if the thread cannot start. */
struct root_cause_thread *root_cause_thread_start(uint64_t comm_hash, int rank, int nranks,
                                                  const struct endpoint *endpoint,
                                                  struct auth_key secret);

bool root_cause_thread_is_done(const struct root_cause_thread *search);

/* Once it is done, this is the root cause in words. It is empty if none was found. */
const char *root_cause_thread_text(const struct root_cause_thread *search);

/* Once it is done, this has an entry for each rank, and that of the starting rank has a report. It
 * is NULL if this process did not answer. */
const struct status_rank *root_cause_thread_ranks(const struct root_cause_thread *search);

/* Ends the search within a few hundredths of a second. `search` may be NULL. */
void root_cause_thread_free(struct root_cause_thread *search);

#endif
