/* Creates, connects and destroys the links of verbs/link.h, at first and again after a failure. */
#ifndef COMM_TRANSPORT_NET_VERBS_SETUP_H
#define COMM_TRANSPORT_NET_VERBS_SETUP_H

#include "transport/net/failover/failover_ops.h"

/* Its context is a struct verbs_instance. */
extern const comm_transport_t verbs_transport;

/* These are operations of failover_ops.h, which describes them. A resume offset counts slots. */
comm_result_t verbs_setup_halt(void *opaque, uint64_t *resume_offset);
comm_result_t verbs_setup_reopen(void **opaque, void *context, const comm_transport_ring_t *ring,
                                 uint64_t resume_offset, void *address);
enum link_health verbs_setup_check_health(void *opaque, int64_t *silent_ms);
void verbs_setup_abandon(void *opaque);

#endif
