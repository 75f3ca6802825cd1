/* The tcp transport. */
#ifndef COMM_TRANSPORT_NET_TCP_LINK_H
#define COMM_TRANSPORT_NET_TCP_LINK_H

#include "transport/net/failover/failover_ops.h"
#include "transport/net/loans.h"

extern const comm_transport_t tcp_transport;
extern const struct mender tcp_mender;

/* Makes a link of tcp_transport use `loans`, which outlive it. */
void tcp_use_loans(void *link, const struct loans *loans);

/* Whether a receiving end has a part of its next slot. */
bool tcp_is_within_slot(const void *link);

#endif
