/* A rank's side of the rendezvous: it sends its join request and waits for the result.
 *
 * This runs in the thread that calls init, before the control thread takes over. */
#ifndef COMM_CONTROL_RENDEZVOUS_CLIENT_H
#define COMM_CONTROL_RENDEZVOUS_CLIENT_H

#include "base/failure.h"
#include "control/rendezvous/pending_init.h"
#include "control/rendezvous/unique_id.h"
#include "control/socket/connection.h"
#include "control/socket/listener.h"

struct rendezvous_client {
    /* The caller sets these. The first four mean the same as in struct bootstrap_owner. */
    const struct settings *settings;
    const struct failure *failure, *parent;
    struct pending_init *pending_init;
    struct unique_id unique_id;
    struct join_request join;
    struct poller *poller;
    /* The client steps the rank's listener, because neighbours may connect before it has its
     * result. It is NULL on a rank that has failed. */
    struct listener *listener;
    /* The listener's owner puts the socket of a PURPOSE_CALLBACK into this connection. */
    struct connection *callback;

    struct endpoint neighbours[RANK_BITS]; /* After a success: the ranks 1, 2, 4... ahead. */
    bool has_server; /* This rank 0 has acquired the server at COMM_ID's port. */
};

/* Blocks until all ranks have joined, or until init has failed. */
comm_result_t rendezvous_client_join(struct rendezvous_client *client);

/* Releases this process's server, if the client has used one. It follows every join. */
void rendezvous_client_finish(const struct rendezvous_client *client);

#endif
