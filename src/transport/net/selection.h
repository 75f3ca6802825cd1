/* The transport that carries a communicator's network links: the best that every rank can use. */
#ifndef COMM_TRANSPORT_NET_SELECTION_H
#define COMM_TRANSPORT_NET_SELECTION_H

#include "comm_transport.h"
#include "transport/net/network.h"
#include "transport/net/tcp/link.h"

struct verbs_rails;

struct carrier {
    enum transport kind;
    const comm_transport_t *table; /* NULL unless open */
    void *context;
    unsigned traits;
    comm_transport_options_t options;
    struct verbs_rails *rails; /* NULL unless it is verbs */
    enum nic_range range;
};

/* Called by every rank. `carrier` starts zeroed, must not move, and is closed even on an error. */
comm_result_t carrier_agree(struct carrier *carrier, const struct network_owner *owner);
void carrier_close(struct carrier *carrier);

/* The NIC for the own end of a link, or NULL for no preference. Attempt 0 gives the link's usual
 * one: the plan's, or another if that does not reach the peer's. Later attempts give the spare NICs
 * in turn, and then the usual one again. The two ends must pass the same number. */
const char *carrier_device(const struct carrier *carrier, const struct network_owner *owner,
                           const struct network_link *link, unsigned attempt);

/* Whether the port of attempt 0 is up at this end, which takes a few system calls. True if the
 * transport cannot tell. */
bool carrier_usual_device_is_up(const struct carrier *carrier, const struct network_owner *owner,
                                const struct network_link *link);

/* Of verbs: the port that the ring's end takes. */
const char *carrier_name_device(const struct carrier *carrier, const comm_transport_ring_t *ring);

/* NULL for a plug-in, whose links do not heal. */
const struct mender *carrier_mender(const struct carrier *carrier);

/* The table of the shared object at `path`, which stays loaded. */
comm_result_t carrier_load_plugin(const comm_transport_t **table, const char *path);

#endif
