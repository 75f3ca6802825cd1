/* One thread for the whole process, which answers for links whose own threads are elsewhere.
 *
 * It sleeps until something happens on a link's socket, so links need not poll theirs, and a peer
 * gets its answer even while the program computes. It lives as long as it has a ward. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_CLOSE_WATCHER_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_CLOSE_WATCHER_H

#include "comm.h"
#include <stdbool.h>

struct ward {
    int socket;
    /* Called after news on the socket, and again until it returns false. It must not block. */
    bool (*attend)(struct ward *ward);

    /* The rest is private. */
    struct ward *next;
    bool waiting;
};

comm_result_t warden_add(struct ward *ward);

/* Afterwards `attend` is neither running nor called again. The ward need not have been added. */
void warden_remove(struct ward *ward);

/* Calls `visit` for every ward, while none is attended. True if any call returned true. */
bool warden_visit(bool (*visit)(struct ward *ward));

#endif
