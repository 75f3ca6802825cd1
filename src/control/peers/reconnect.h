/* Restores a peer connection whose socket has broken.
 *
 * The rank that made the connection connects again, and the other rank pings. For both, a refusal
 * shows that the peer has died, and silence until the outage limit shows that it is lost.
 *
 * This goes on after the peer's goodbye too. A peer that is leaving waits until all that it has
 * sent is known to have arrived, and only a new socket can tell it so. */
#ifndef COMM_CONTROL_PEERS_RECONNECT_H
#define COMM_CONTROL_PEERS_RECONNECT_H

#include "control/peers/address_book.h"
#include "control/peers/context.h"
#include "control/peers/peer_connection.h"

/* Starts the next try if one is due. It does nothing to a connection that works or has ended. */
void reconnect_step(const struct context *context, struct address_book *book,
                    struct peer_connection *link, int64_t now_ms);

/* The time at which a connection in the state CONNECTION_BROKEN next needs a step. */
int64_t reconnect_due_ms(const struct context *context, const struct address_book *book,
                         const struct peer_connection *link);

#endif
