/* A reliable-connected queue pair on one port, from its creation to its connection. */
#ifndef COMM_TRANSPORT_NET_VERBS_QUEUE_PAIR_H
#define COMM_TRANSPORT_NET_VERBS_QUEUE_PAIR_H

#include "transport/net/verbs/port.h"

/* A device may take four times as long over its retries as it was asked to, so a request that has
 * had no answer for this long counts as lost. */
enum { VERBS_SILENCE_MS = 4000 };

struct verbs_pair {
    struct ibv_qp *queues;
    struct verbs_endpoint endpoint;
};

/* Makes a completion queue of `count` entries, which several pairs may share. */
comm_result_t verbs_pair_create_completions(struct ibv_cq **completions,
                                            const struct verbs_port *port, uint32_t count);

/* Makes a pair that is ready for receives to be posted. Destroy it even after an error. */
comm_result_t verbs_pair_create(struct verbs_pair *pair, const struct verbs_port *port,
                                struct ibv_cq *completions, uint32_t sends, uint32_t receives);
void verbs_pair_destroy(struct verbs_pair *pair);

/* Afterwards the pair neither sends nor acknowledges anything. */
void verbs_pair_stop(const struct verbs_pair *pair);

/* Gives COMM_IN_PROGRESS if the kernel did not learn the next hop's address in time, which it may
 * on another try. The pending message is then for a caller that gives up. */
comm_result_t verbs_pair_connect(const struct verbs_pair *pair, const struct verbs_port *port,
                                 const struct verbs_endpoint *peer);

#endif
