/* The backend for InfiniBand and RoCE, which picks the NIC and the spare NICs of each link. */
#ifndef COMM_TRANSPORT_NET_VERBS_BACKEND_H
#define COMM_TRANSPORT_NET_VERBS_BACKEND_H

#include "transport/net/backend.h"

extern const struct backend_ops verbs_backend;

#endif
