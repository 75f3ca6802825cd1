/* The tcp backend, which spreads links over the paths that the bootstrap knows to each peer. */
#ifndef COMM_TRANSPORT_NET_TCP_BACKEND_H
#define COMM_TRANSPORT_NET_TCP_BACKEND_H

#include "transport/net/backend.h"

extern const struct backend_ops tcp_backend;

#endif
