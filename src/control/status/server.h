/* Answers status requests for all communicators of the process, on the control thread.
 *
 * Clients come through any communicator's listener, or through a unix socket that admits only the
 * process's own user. The server runs while it has a source. */
#ifndef COMM_CONTROL_STATUS_SERVER_H
#define COMM_CONTROL_STATUS_SERVER_H

#include "control/rendezvous/unique_id.h"
#include "control/status/stats.h"

/* One communicator that the server answers for. */
struct status_source {
    struct context *context;
    const struct address_book *book;
    struct stats *stats;
    struct unique_id id; /* The rank has been joining this since `joining_ms`. */
    int64_t joining_ms;
    struct status_source *next; /* The server sets this. */
};

/* Both are called without the source's lock, and not on the control thread. */
comm_result_t status_server_add(struct status_source *source);
void status_server_remove(struct status_source *source);

/* Takes over a client's socket. It is called on the control thread, while there is a source. */
void status_server_accept(int socket);

#endif
