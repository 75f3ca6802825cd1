/* Connects to a listener at whichever of its addresses works, without blocking.
 *
 * The addresses are tried in order, each with a short head start, and then again and again. The
 * first that answers with the listener's name is used. If a connection is made but stays silent,
 * the connector waits for as long as the host answers, because the process may only be stopped. */
#ifndef COMM_CONTROL_SOCKET_CONNECTOR_H
#define COMM_CONTROL_SOCKET_CONNECTOR_H

#include "base/error.h"
#include "control/socket/paths.h"
#include "control/socket/socket.h"

struct connector;

/* Only connector_start reads what these point to, except for the paths' interfaces. */
struct connector_options {
    int64_t patience_ms;                /* It keeps trying this long. Zero means for ever. */
    bool is_one_try;                    /* It ends as soon as every address has failed once. */
    const struct paths *paths;          /* These lead to the listener's host. It may be NULL. */
    const struct interface_pair *only;  /* Unless this is NULL, no other path is tried. */
    const struct interface_pair *first; /* Unless this is NULL, this path gets a head start. */

    /* The listener has been reached at this address before. Unless it is NULL, a refusal counts
     * only from there or from a subnet of this host, and the other addresses are not waited for
     * long. */
    const union address *last_address;
    bool suspects_firewall; /* A refusal counts only if it came as a TCP reset, and not by ICMP. */
};

/* A PURPOSE_DESCRIPTOR goes to the endpoint's unix socket, and every other purpose uses TCP. */
comm_result_t connector_start(struct connector **created, const struct endpoint *endpoint,
                              struct auth_key secret, struct greeting greeting,
                              const struct connector_options *options);

/* Returns COMM_IN_PROGRESS, or success with a new `*socket` for the caller, or an error that lists
 * what was tried. The error is COMM_ERROR_REMOTE if nothing listens there, COMM_ERROR_TIMEOUT if
 * the listener cannot be reached, COMM_ERROR_USAGE if it has another secret, and COMM_ERROR_SYSTEM
 * if the fault is this process's. */
comm_result_t connector_step(struct connector *connector, const struct poller *poller, int *socket);

void connector_watch(const struct connector *connector, struct poller *poller);

/* Sets the pending message to what has been tried so far. */
void connector_describe(const struct connector *connector);

/* `connector` may be NULL. */
void connector_free(struct connector *connector);

#endif
