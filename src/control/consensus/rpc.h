/* Carries the requests and replies of Paxos.
 *
 * Each request has a connection of its own, so that a refusal shows that a rank has ended. */
#ifndef COMM_CONTROL_CONSENSUS_RPC_H
#define COMM_CONTROL_CONSENSUS_RPC_H

#include "control/consensus/state.h"

/* It starts zeroed, except for `consensus`. */
struct rpc {
    struct consensus *consensus;
    struct call *calls;
};

/* Takes over a socket on which a request will arrive. */
void rpc_accept(struct rpc *rpc, int socket, const struct greeting *greeting);

/* Handles the messages that have arrived, steps Paxos, and sends the requests that are due. */
void rpc_step(struct rpc *rpc, int64_t now_ms);
void rpc_watch(const struct rpc *rpc, struct poller *poller);
void rpc_free(struct rpc *rpc);

#endif
