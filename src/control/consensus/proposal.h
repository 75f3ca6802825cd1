/* Decides what a rank proposes. Each function writes the proposal of the current instance. */
#ifndef COMM_CONTROL_CONSENSUS_PROPOSAL_H
#define COMM_CONTROL_CONSENSUS_PROPOSAL_H

#include "control/consensus/state.h"

/* The leader calls this once every rank has promised or is gone, and none has accepted a proposal.
 */
void proposal_draft(struct consensus *consensus);

/* If this side has no majority, or has been left out, proposes a final failure and returns true. */
bool proposal_fail_without_majority(struct consensus *consensus);

/* Adds to the pending message who its ranks are. The new communicator would number them otherwise.
 */
void proposal_explain(const struct consensus *consensus);

/* Proposes to give the attempt up, with the pending message. */
void proposal_give_up(struct consensus *consensus, comm_result_t result);

/* Proposes the final failure of a rank that the others have gone on without. */
void proposal_stay_out(struct consensus *consensus);

#endif
