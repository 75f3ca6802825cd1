/* Watches a link's socket from an event loop, and answers when the other end starts to close.
 *
 * So a link need not poll its socket, and the peer gets its answer even while the program computes.
 */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_CLOSE_WATCHER_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_CLOSE_WATCHER_H

#include "control/socket/event_loop.h"

struct close_status {
    bool is_closing;   /* The closing handshake is under way, and needs to be polled. */
    bool socket_ended; /* Nothing more will be read from the socket. */
};

/* Starts zeroed, but for the first two fields. */
struct close_watcher {
    int socket;
    /* Reads the socket dry and progresses the handshake, without blocking. It is called when the
     * socket has input, and then again for as long as the link is closing. */
    struct close_status (*progress)(struct close_watcher *watcher);

    /* The rest is private. */
    struct event_loop_member member;
    struct close_status status;
    int64_t input_ms; /* The socket last had input at this time. */
};

comm_result_t close_watcher_start(struct close_watcher *watcher);

/* Afterwards `progress` is neither running nor called again. The watcher need not have started. */
void close_watcher_stop(struct close_watcher *watcher);

/* Calls `visit` with every started watcher of the process, while the loop progresses none. Returns
 * whether any call returned true. */
static inline bool close_watcher_visit(bool (*visit)(void *watcher)) {
    return event_loop_visit(EVENT_LOOP_PLUGIN, visit);
}

#endif
