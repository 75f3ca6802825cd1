/* The transport for InfiniBand and RoCE. */
#ifndef COMM_TRANSPORT_NET_VERBS_SETUP_H
#define COMM_TRANSPORT_NET_VERBS_SETUP_H

#include "transport/net/failover/failover_ops.h"
#include "transport/net/verbs_choice.h"

struct verbs_opened {
    struct verbs_choice choice;
    int rank;
    atomic_int pair_count; /* of all its links */
    atomic_bool warned_of_device;
};

/* It has no `open`, since it needs more of the settings than a plug-in is given. */
extern const comm_transport_t verbs_transport;
extern const struct mender verbs_mender;

/* `*opened` becomes a struct verbs_opened. `settings` outlive it. */
comm_result_t verbs_open(void **opened, unsigned *traits, const struct settings *settings, int rank,
                         size_t ring_bytes);

#endif
