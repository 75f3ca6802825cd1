/* Finds the culprit of a rank's stall on a thread of its own, since the control thread must be free
 * to answer. */
#ifndef COMM_CONTROL_STATUS_ROOT_CAUSE_THREAD_H
#define COMM_CONTROL_STATUS_ROOT_CAUSE_THREAD_H

#include "control/socket/endpoint.h"

struct root_cause_thread;

/* `endpoint` and `secret` are the rank's own. NULL if it cannot start. */
struct root_cause_thread *root_cause_thread_start(uint64_t identity, int rank,
                                                  const struct endpoint *endpoint,
                                                  struct auth_key secret);

/* NULL until it is over; then the culprit in words, which may be empty. */
const char *inquest_finding(const struct root_cause_thread *search);

/* Ends it, within a few hundredths of a second. It takes NULL. */
void root_cause_thread_free(struct root_cause_thread *search);

#endif
