/* One end of a link of the tcp transport, whose slots travel on the link's own socket. */
#ifndef COMM_TRANSPORT_NET_TCP_LINK_H
#define COMM_TRANSPORT_NET_TCP_LINK_H

#include "transport/net/failover/failover_ops.h"
#include "transport/net/user_buffers.h"

extern const comm_transport_t tcp_transport;

/* These are operations of backend.h and failover_ops.h, which describe them. */
void tcp_link_set_user_buffers(void *link, const struct user_buffers *buffers);
bool tcp_link_has_partial_slot(const void *link);
comm_result_t tcp_link_halt(void *opaque, uint64_t *resume_offset);
comm_result_t tcp_link_reopen(void **opaque, void *context, const comm_transport_ring_t *ring,
                              uint64_t resume_offset, void *address);
enum link_health tcp_link_check_health(void *opaque, int64_t *silent_ms);
bool tcp_link_has_unacknowledged(void *opaque);
void tcp_link_abandon(void *opaque);

#endif
