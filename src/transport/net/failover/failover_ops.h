/* The operations that a built-in transport provides so that a link can outlive its connection.
 *
 * The `progress` of such a transport returns COMM_ERROR_TIMEOUT when the path is at fault. A resume
 * offset says how much the receiving end has, in the transport's own unit: bytes or slots. */
#ifndef COMM_TRANSPORT_NET_FAILOVER_FAILOVER_OPS_H
#define COMM_TRANSPORT_NET_FAILOVER_FAILOVER_OPS_H

#include "comm_transport.h"
#include <stdbool.h>
#include <stdint.h>

struct backend;
struct network_link;

/* The last two come with a pending message. */
enum link_health {
    LINK_HEALTHY, /* Something has arrived since the last check, or nothing is in flight. */
    LINK_WAITING, /* Nothing has arrived, but the receiver may only be late. */
    LINK_RESET,   /* The connection is broken, and its path may still work. */
    LINK_SILENT,  /* The path is dead. */
};

struct failover_ops {
    /* A path's name covers both of its ends. When one link then has to leave a path, all other
     * links on it move too, and do not each pause to find it dead. */
    bool paths_are_end_to_end;

    /* An error from `progress` suggests a dead path, so the next attempt takes another. Without
     * this it suggests a mere reset, and the same path is tried first. */
    bool errors_blame_path;

    /* Stops using the connection, if there is one. `progress` then only delivers what has arrived.
     * A receiving end gives its resume offset, which is final if the sender has halted first. */
    comm_result_t (*halt)(void *link, uint64_t *resume_offset);

    /* Takes the place of `create` for a halted link whose ring has a new socket and device. `*link`
     * is NULL if `create` never succeeded. Connecting then goes on as it did the first time. */
    comm_result_t (*reopen)(void **link, void *context, const comm_transport_ring_t *ring,
                            uint64_t resume_offset, void *address);

    /* Writes up to BOOTSTRAP_PATH_NAME_BYTES that name the path of `ring` if it had `socket`. The
     * name starts with that of the local NIC, and a space ends that part. */
    void (*name_path)(const struct backend *backend, const comm_transport_ring_t *ring, int socket,
                      char *name);

    /* The rest is for sending ends. */

    /* Whether a link that `attempt` has connected over `socket` is on its usual path. */
    bool (*is_on_usual_path)(const struct backend *backend, const struct network_link *link,
                             unsigned attempt, int socket);

    /* Whether the link's usual NIC is up. It is NULL if only a new connection can tell. */
    bool (*usual_device_is_up)(const struct backend *backend, const struct network_link *link);

    /* Called now and then, whether or not `progress` is. It may set `*silent_ms` to the time for
     * which the path has surely been dead. */
    enum link_health (*check_health)(void *link, int64_t *silent_ms);

    /* Whether the link has finished slots that it may have to send again. NULL means never. */
    bool (*has_unacknowledged)(void *link);

    /* For a halted link whose other end is gone, this finishes the slots that were being sent. */
    void (*abandon)(void *link);
};

#endif
