/* What the verbs links of one communicator share: the ports, and what is known of the fabric. */
#ifndef COMM_TRANSPORT_NET_VERBS_INSTANCE_H
#define COMM_TRANSPORT_NET_VERBS_INSTANCE_H

#include "transport/net/verbs/port_table.h"

struct verbs_instance {
    struct verbs_port_list port_list;
    struct verbs_port_table port_table; /* It is empty if all ports reach each other. */
    int rank;
    bool gpu_needs_flush;
    atomic_int pair_count;        /* This counts the queue pairs of all its links. */
    atomic_bool warned_of_device; /* A link has said that a planned NIC is unusable. */
};

/* `*opened` becomes a struct verbs_instance, which `settings` outlive. It fails if rings of
 * `ring_bytes` in all could not be registered. */
comm_result_t verbs_instance_open(void **opened, unsigned *traits, const struct settings *settings,
                                  int rank, size_t ring_bytes);
void verbs_instance_close(void *opaque);

#endif
