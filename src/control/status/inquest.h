/* Finds the culprit of a rank's stall on a thread of its own, since the control thread must be free
 * to answer. */
#ifndef COMM_CONTROL_STATUS_INQUEST_H
#define COMM_CONTROL_STATUS_INQUEST_H

#include "control/contact.h"

struct inquest;

/* `contact` and `secret` are the rank's own. NULL if it cannot start. */
struct inquest *inquest_start(uint64_t identity, int rank, const struct contact *contact,
                              struct key secret);

/* NULL until it is over; then the culprit in words, which may be empty. */
const char *inquest_finding(const struct inquest *inquest);

/* Ends it, within a few hundredths of a second. It takes NULL. */
void inquest_free(struct inquest *inquest);

#endif
