/* Runs the instances of Paxos by which survivors agree, whether or not the communicator has failed.
 *
 * A shrink or a grow takes two instances. The first chooses the ranks and an id, and the second
 * decides whether their init counts. The lowest rank that is not gone leads, and every other rank
 * pings the one below it. docs/architecture.md has the reasoning. This file only decides what to
 * send, and rpc.h carries the messages. */
#ifndef COMM_CONTROL_CONSENSUS_PAXOS_H
#define COMM_CONTROL_CONSENSUS_PAXOS_H

#include "control/consensus/state.h"

/* `members` has a non-zero entry for each rank that takes part. */
void paxos_begin_instance(struct consensus *consensus, const uint8_t *members);

/* Notes why the init between the two instances fails, unless a cause is known already. */
void paxos_note_cause(struct consensus *consensus, const char *cause);

/* Leads if it is this rank's turn to, and checks for an abort or a timeout. */
void paxos_step(struct consensus *consensus, int64_t now_ms);

/* Fills in the next request, and returns the proposal that follows it, or NULL. `*peer` becomes its
 * receiver, or NO_RANK if no request is due. */
const struct proposal *paxos_next_request(struct consensus *consensus, int *peer,
                                          struct paxos_message *request);

/* Fills in the reply, and returns the proposal that follows it, or NULL. */
const struct proposal *paxos_handle_request(struct consensus *consensus, int peer,
                                            const struct paxos_message *request,
                                            const struct proposal *proposal,
                                            struct paxos_message *reply);

/* Every request ends in one of these two calls. For the second, `connection` has ended. */
void paxos_handle_reply(struct consensus *consensus, int peer, const struct paxos_message *request,
                        const struct paxos_message *reply, const struct proposal *proposal);
void paxos_handle_no_reply(struct consensus *consensus, int peer,
                           const struct paxos_message *request,
                           const struct connection *connection);

#endif
