/* A backend is an open transport, with the operations that libcomm needs beyond comm_transport_t.
 *
 * All that differs between tcp, verbs and the two kinds of plug-in is in these tables, so the proxy
 * and the failover code do not know which one they drive. */
#ifndef COMM_TRANSPORT_NET_BACKEND_H
#define COMM_TRANSPORT_NET_BACKEND_H

#include "comm_transport.h"
#include "transport/net/types.h"

struct failover_ops;

struct backend {
    const struct backend_ops *ops;
    const struct network_owner *owner;
    comm_transport_options_t options;
    enum nic_range nic_range;

    /* The `open` operation sets these. `table` is NULL unless the backend is open. */
    const comm_transport_t *table;
    void *context;
    unsigned traits;
};

/* Every operation but `open` may be NULL. */
struct backend_ops {
    enum transport kind;
    const struct failover_ops *failover; /* It is NULL if a broken link stays broken. */

    /* A link has no use for its dma-buf once it has connected. One that fails over has: it must
     * register the payload with another NIC, and a CUDA call to export it again could wait for the
     * very kernel that waits for the link. */
    bool registers_once;

    /* Whether a kernel may poll a slot in GPU memory while it arrives. Each aligned 8 bytes must
     * then be written at once, and with nothing but the slot's own data. */
    bool (*writes_whole_words)(void);

    /* Opens the transport on this rank. It may set COMM_TRANSPORT_ABSENT along with an error. */
    comm_result_t (*open)(struct backend *backend);

    /* Called by every rank once all have opened it. `*objector` becomes NO_RANK, or a rank whose
     * packets do not arrive, and then the pending message says how they were lost. */
    comm_result_t (*test_fabric)(struct backend *backend, int *objector);

    /* Whether packets get the config's traffic class. If not, the pending message says why. */
    bool (*takes_traffic_class)(const struct backend *backend);

    /* These choose a link's path. Attempt 0 gives its usual one, and failover counts up from there.
     * The first gives the NIC for this end, and both ends pass it the same attempt. The second
     * gives the bootstrap's path for the socket that a sending end connects. */
    const char *(*pick_device)(const struct backend *backend, const struct network_link *link,
                               unsigned attempt);
    int (*pick_socket_path)(const struct backend *backend, const struct network_link *link,
                            unsigned attempt);

    /* Sends are forwarded only by a transport that has the first of these, which tells whether this
     * rank can use a NIC. The second works as network_share_rail, in place of comparing names. */
    bool (*has_device)(const struct backend *backend, const char *name);
    bool (*share_rail)(const struct backend *backend, int a, int b, int channel);

    /* Makes a link use `buffers`, which outlive it, in place of its slots' payloads. */
    void (*set_user_buffers)(void *link, const struct user_buffers *buffers);

    /* Whether a receiving end has a part of its next slot. A transport has this if it finishes a
     * slot long before that has left the host, so that only the receiver can time the link. */
    bool (*has_partial_slot)(const void *link);
};

/* Gives NULL if any NIC will do. */
static inline const char *backend_pick_device(const struct backend *backend,
                                              const struct network_link *link, unsigned attempt) {
    if (backend->ops->pick_device) return backend->ops->pick_device(backend, link, attempt);
    return plan_nic(backend->owner->plan, network_link_nic_rank(link, backend->owner->rank),
                    link->channel);
}

static inline int backend_pick_socket_path(const struct backend *backend,
                                           const struct network_link *link, unsigned attempt) {
    if (!backend->ops->pick_socket_path) return BOOTSTRAP_ANY_PATH;
    return backend->ops->pick_socket_path(backend, link, attempt);
}

/* The backend need not be open. */
static inline void backend_close(struct backend *backend) {
    if (backend->table && backend->table->close) backend->table->close(backend->context);
    backend->table = NULL;
}

#endif
