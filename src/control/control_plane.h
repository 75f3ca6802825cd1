/* Puts the parts of one rank's control plane together, and runs them on the control thread. */
#ifndef COMM_CONTROL_CONTROL_PLANE_H
#define COMM_CONTROL_CONTROL_PLANE_H

#include "control/consensus/membership.h"
#include "control/peers/data_sockets.h"
#include "control/peers/fd_passing.h"
#include "control/socket/listener.h"
#include "control/status/server.h"
#include "control/status/watchdog.h"

/* This is the handle of bootstrap.h. No part sees it: each is given only the parts that it uses,
 * and those are listed before it. */
struct bootstrap {
    struct context context;
    struct address_book book;
    struct mesh *mesh;
    struct first_cause_relay first_cause;
    struct losses *losses;
    struct failures *failures;
    struct gather *gather;
    struct progress *progress;
    struct data_sockets *data_sockets;
    struct fd_passing *fd_passing;
    struct membership *membership;
    struct first_nan *first_nan;
    struct stats *stats;
    struct stall *stall;
    struct watchdog *watchdog;
    struct status_source status_source;

    struct listener *listener;
    struct connection callback; /* The rendezvous may deliver its result on this connection. */
    uint64_t process;           /* The process with this token created the control plane. */
    bool is_observed;           /* The status server has the source. */
    bool has_started;           /* The rendezvous is over. */
    int64_t ticked_ms;
};

/* Allocates the handle and its context, which is all that a rank needs to report a failed init. */
comm_result_t control_plane_create(struct bootstrap **created, const struct settings *settings,
                                   struct failure *failure, struct journal *journal, int rank,
                                   int nranks);

/* Creates the other parts. They start no thread and open no socket yet. */
comm_result_t control_plane_create_parts(struct bootstrap *plane);

/* Opens the rank's listener on any allowed port but that of `id`, and shows the rank to observers.
 */
comm_result_t control_plane_listen(struct bootstrap *plane, const struct unique_id *id);

/* Connects to the neighbours, and hands the control plane to the control thread. */
comm_result_t control_plane_start(struct bootstrap *plane,
                                  const struct endpoint neighbours[RANK_BITS]);

/* Passes a message from another rank to the part that it is for. */
void control_plane_dispatch(struct bootstrap *plane, struct peer_connection *link,
                            const struct message *message);

/* Takes the lock, sends the goodbye or the failure, and blocks until that has got out or until
 * `end_ms`. */
void control_plane_stop(struct bootstrap *plane, int64_t end_ms);

/* Stops the control plane if it runs, and frees it, however far it was created. */
void control_plane_free(struct bootstrap *plane);

#endif
