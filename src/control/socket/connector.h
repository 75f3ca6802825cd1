/* Reaching a listener at whichever of its addresses works, without blocking.
 *
 * Addresses are tried in order, each with a short head start and then again and again, and the
 * first that answers with the listener's name is used. A connection that is made but silent is
 * waited for as long as its host answers: its process may only be stopped. */
#ifndef COMM_CONTROL_SOCKET_CONNECTOR_H
#define COMM_CONTROL_SOCKET_CONNECTOR_H

#include "control/socket/paths.h"
#include "control/socket/wire.h"
#include "control/sockets.h"

struct connector;

/* What they point to is needed only by connector_start, but for the interfaces. */
struct connector_options {
    int64_t patience_ms;                /* zero for ever */
    bool is_one_try;                    /* it ends as soon as every address has failed */
    const struct paths *paths;          /* to the listener's host, or NULL */
    const struct interface_pair *only;  /* NULL for all of its addresses */
    const struct interface_pair *first; /* NULL, or the one that gets a head start */

    /* An address at which the listener has been reached, or NULL. With one, a refusal counts only
     * from there or from a subnet of this host, and without a long wait for the other addresses. */
    const union address *last_address;
    bool suspects_firewall; /* a refusal counts only if TCP itself gave it */
};

/* A descriptor is fetched over the contact's unix socket; all else goes over TCP. */
comm_result_t connector_start(struct connector **created, const struct endpoint *endpoint,
                              struct auth_key secret, struct greeting greeting,
                              const struct connector_options *options);

/* COMM_IN_PROGRESS, or success with the caller's new `*socket`, or an error that lists what was
 * tried: COMM_ERROR_REMOTE if nothing listens there, COMM_ERROR_TIMEOUT if it cannot be reached,
 * COMM_ERROR_USAGE if it has another secret, COMM_ERROR_SYSTEM if the fault is this process's. */
comm_result_t connector_step(struct connector *connector, const struct poller *poller, int *socket);

void connector_watch(const struct connector *connector, struct poller *poller);

/* Sets the pending message to what has been tried so far. */
void connector_describe(const struct connector *connector);

/* `connector` may be NULL. */
void connector_free(struct connector *connector);

#endif
