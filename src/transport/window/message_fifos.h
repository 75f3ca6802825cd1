/* The FIFOs that carry puts and signals to ranks whose memory is not mapped: links of the network,
 * or host memory that two GPUs without peer access share. comm/device_fifo.h has their protocol. */
#ifndef COMM_TRANSPORT_WINDOW_MESSAGE_FIFOS_H
#define COMM_TRANSPORT_WINDOW_MESSAGE_FIFOS_H

#include "comm/device_layout.h"
#include "control/vote.h"
#include "transport/links.h"

/* No other link has this channel. */
enum { MESSAGE_CHANNEL = 1 << 16 };

/* One end. */
struct message_fifo {
    struct fifo_control *_Atomic control; /* the processor's address; NULL until the end is open */
    struct comm_fifo empty;               /* as the engine addresses it, before its first slot */
    struct staged_link *staged;           /* It is NULL within a host. */
    struct region *shared;
    void *pinned;
};

/* Starts zeroed, but for `links`. */
struct message_fifos {
    struct links *links;
    struct staging staging;
    struct message_fifo (*ends)[2]; /* by peer, and by `sending` */
};

/* Called by every rank. It opens the FIFOs within the host. */
comm_result_t message_fifos_create(struct message_fifos *fifos, const struct voter *voter);
void message_fifos_destroy(struct message_fifos *fifos);

/* Prepares an end on the network, and never waits for the peer. The caller then sets `control`. */
comm_result_t message_fifos_connect(struct message_fifos *fifos, int peer, bool sending);

/* Gives the number of slots that have been published at an open end and not yet been returned. */
int message_fifo_pending(const struct message_fifo *fifo);

/* Gives the slots that this rank has sent, less those that it has delivered. */
int64_t message_fifos_surplus(const struct message_fifos *fifos);

/* As the functions of links.h with the same endings. The FIFOs are empty, and start anew. */
void message_fifos_release_memory(struct message_fifos *fifos);
comm_result_t message_fifos_restore_memory(struct message_fifos *fifos);
comm_result_t message_fifos_restart(struct message_fifos *fifos);

#endif
