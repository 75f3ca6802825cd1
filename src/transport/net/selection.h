/* Chooses the transport for a communicator's network links: the best that every rank can use. */
#ifndef COMM_TRANSPORT_NET_SELECTION_H
#define COMM_TRANSPORT_NET_SELECTION_H

#include "transport/net/backend.h"

/* Called by every rank. `backend` starts zeroed and must not move, and `owner` outlives it. Close
 * it even after an error. */
comm_result_t selection_open_backend(struct backend *backend, const struct network_owner *owner);

#endif
