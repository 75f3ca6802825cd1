/* Which of the meetings at COMM_ID's port a rank belongs to.
 *
 * A rank joins the meeting that knows its id: as rank 0's, or as that of a rank that is seated.
 * Failing that, an id that was sent waits. One that the rank made itself stands in for rank 0's at
 * the oldest meeting with its seat free, if rank 0 also made its own. Where there is no telling
 * which meeting a stand-in means, those in doubt fail. */
#ifndef COMM_CONTROL_RENDEZVOUS_MATCHING_H
#define COMM_CONTROL_RENDEZVOUS_MATCHING_H

#include "control/rendezvous/session.h"

/* `sessions` has the oldest first. NULL means that a rank 0 opens a new one, and that any other
 * rank comes again later. */
struct session *matching_find(struct session *sessions, const struct join_request *join);

/* Makes `session`, the newest of `sessions`, the one of the rank 0 that sent `join`. */
void matching_open(struct session *sessions, struct session *session,
                   const struct join_request *join);

#endif
