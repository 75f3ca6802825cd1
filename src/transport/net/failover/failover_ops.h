/* What a built-in transport adds to its table, so that a link can outlive its connection.
 *
 * Such a transport's `progress` gives COMM_ERROR_TIMEOUT when the path is at fault. A mark says how
 * much the receiving end has, in the transport's own unit. */
#ifndef COMM_TRANSPORT_NET_FAILOVER_FAILOVER_OPS_H
#define COMM_TRANSPORT_NET_FAILOVER_FAILOVER_OPS_H

#include "comm_transport.h"
#include <stdbool.h>
#include <stdint.h>

enum health {
    HEALTH_SOUND,   /* something has arrived since the last look, or nothing is on its way */
    HEALTH_WAITING, /* perhaps for a late receiver */
    HEALTH_RESET,   /* these two come with a pending message */
    HEALTH_SILENT,
};

struct mender {
    /* Stops using the connection, if there is one. `progress` then only hands over what is here.
     * The receiving end gives its mark, which is final if the sending end has halted first. */
    comm_result_t (*halt)(void *link, uint64_t *mark);

    /* In place of `create`, for a halted link whose ring has a new socket and device. `*link` is
     * NULL if `create` never succeeded. Connecting then goes as at first. */
    comm_result_t (*reopen)(void **link, void *context, const comm_transport_ring_t *ring,
                            uint64_t mark, void *address);

    /* The rest is for sending ends. */

    /* Now and then, whether or not `progress` is being called. `*silent_ms` is how long a path has
     * surely been dead. */
    enum health (*examine)(void *link, int64_t *silent_ms);

    /* Whether it has called slots finished that it may yet have to send again. NULL for never. */
    bool (*owes)(void *link);

    /* Of a halted link whose other end is gone: finishes the slots that had set out. */
    void (*forsake)(void *link);
};

#endif
