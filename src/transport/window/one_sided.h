/* Sets up the state that one-sided calls work on: the signals, the ways to each peer, and the table
 * of windows. It lies in the engine's memory, in the layout of comm/device_layout.h. */
#ifndef COMM_TRANSPORT_WINDOW_ONE_SIDED_H
#define COMM_TRANSPORT_WINDOW_ONE_SIDED_H

#include "transport/window/message_fifos.h"
#include "transport/window/segments.h"

/* Starts zeroed, but for `fifos.links`, `stream` and `lock`. */
struct one_sided {
    struct message_fifos fifos;
    comm_stream_t stream;
    pthread_mutex_t lock; /* It is held to open a FIFO. */

    atomic_bool is_open;
    struct comm_one_sided state; /* The engine adds `wait`. */
    uint32_t *finished_blocks;   /* The blocks of a kernel count here, and leave it zero. */
    struct segment *segment;
};

/* Called by every rank, and succeeds on all or on none. */
comm_result_t one_sided_open(struct one_sided *one_sided, struct segments *segments,
                             const struct voter *voter);
void one_sided_close(struct one_sided *one_sided, struct segments *segments);

static inline const struct member *one_sided_member(const struct one_sided *one_sided) {
    return &one_sided->fifos.links->me;
}

static inline bool one_sided_is_connected(const struct one_sided *one_sided, int peer,
                                          bool sending) {
    return one_sided->fifos.ends[peer][sending].control ||
           segments_are_mapped(one_sided_member(one_sided), peer);
}

/* Opens an end of the FIFO with `peer`, which is on the network, unless it is open. It never
 * waits for the peer. Any thread may call this, in the GPU's context. */
comm_result_t one_sided_connect(struct one_sided *one_sided, int peer, bool sending);

/* Copies host bytes into the engine's memory, and waits for that. Call it in the GPU's context. */
comm_result_t one_sided_write(const struct one_sided *one_sided, const void *to, const void *from,
                              size_t bytes);

/* Lets puts through the FIFOs reach a window. Zero bytes end that. */
comm_result_t one_sided_set_window(struct one_sided *one_sided, uint64_t id, char *base,
                                   size_t bytes);

/* Fails if a kernel of some rank has put data outside a window of this one. */
comm_result_t one_sided_check_puts(const struct one_sided *one_sided);

/* Adds the FIFOs to the network again, after a resume. */
comm_result_t one_sided_restart(struct one_sided *one_sided);

#endif
