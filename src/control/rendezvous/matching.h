/* Decides which of the sessions at COMM_ID's port a rank belongs to.
 *
 * A rank joins the session that knows its id, as rank 0's or as that of a rank that has joined. If
 * none does, a rank with an id that was sent to it waits. An id is a rank's own if the rank or its
 * launcher made it. Such an id is matched by order: it goes to the oldest session that lacks the
 * rank and whose rank 0 has an id of its own too. Where the order does not decide, the sessions in
 * doubt fail. */
#ifndef COMM_CONTROL_RENDEZVOUS_MATCHING_H
#define COMM_CONTROL_RENDEZVOUS_MATCHING_H

#include "control/rendezvous/session.h"

/* `sessions` has the oldest first. NULL means that a rank 0 opens a new session, and that any other
 * rank retries later. */
struct session *matching_find(struct session *sessions, const struct join_request *join);

/* Gives `session`, the newest of `sessions`, to the rank 0 that sent `join`. */
void matching_open(struct session *sessions, struct session *session,
                   const struct join_request *join);

#endif
