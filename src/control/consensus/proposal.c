/* What the leader of a council proposes. */
#include "control/consensus/paxos.h"
#include <stdio.h>
#include <string.h>

/* With the pending message. */
static void draft_failure(struct paxos *paxos, comm_result_t result, bool is_final) {
    paxos->proposal->result = result;
    paxos->proposal->is_final = is_final;
    snprintf(paxos->proposal->text, sizeof paxos->proposal->text, "%s", error_message());
}

void proposal_give_up(struct bootstrap *peers, comm_result_t result) {
    draft_failure(peers->paxos, result, true);
}

void proposal_stay_out(struct bootstrap *peers) {
    proposal_give_up(
        peers, error_set(COMM_ERROR_TIMEOUT, "the other ranks have gone on without this one"));
}

/* After an outage, a refusal may come from a rank that has shrunk without us and left the parent.
 */
static bool may_go_on_elsewhere(const struct bootstrap *peers, int rank) {
    enum voter_state state = peers->paxos->voters[rank].state;
    bool is_far = peers->endpoints[rank].machine != peers->endpoints[peers->rank].machine;
    return state == VOTER_SILENT || (state == VOTER_REFUSED && peers->saw_silence && is_far);
}

bool proposal_require_majority(struct bootstrap *peers) {
    const struct paxos *paxos = peers->paxos;
    if (!paxos->assembly->finds_lost) return false;
    if (peers->is_left_out) {
        proposal_stay_out(peers);
        return true;
    }
    int here = 0, elsewhere = 0;
    for (int rank = 0; rank < peers->nranks; rank++) {
        here += paxos->voters[rank].state == VOTER_LIVE;
        elsewhere += may_go_on_elsewhere(peers, rank);
    }
    if (here > elsewhere) return false;
    proposal_give_up(peers, error_set(COMM_ERROR_TIMEOUT,
                                      "only %d of the %d ranks that may be alive can reach each "
                                      "other, which is no majority. If the others are surely gone, "
                                      "shrink with a list of them.",
                                      here, here + elsewhere));
    return true;
}

static int first_gone(const struct bootstrap *peers) {
    for (int rank = 0; rank < peers->nranks; rank++)
        if (peers->paxos->voters[rank].state > VOTER_EXCLUDED) return rank;
    return NO_RANK;
}

static void draft_id(struct bootstrap *peers) {
    struct paxos *paxos = peers->paxos;
    comm_result_t result = bootstrap_open_id(&paxos->own_id, peers->owner.settings);
    paxos->proposal->id = paxos->own_id;
    if (result != COMM_SUCCESS)
        draft_failure(
            paxos, error_set(COMM_ERROR_REMOTE, "rank %d failed: %s", peers->rank, error_message()),
            false);
}

void proposal_draft(struct bootstrap *peers) {
    struct paxos *paxos = peers->paxos;
    memset(paxos->proposal, 0, proposal_bytes(peers));
    for (int rank = 0; rank < peers->nranks; rank++)
        paxos->proposal->stays[rank] = paxos->voters[rank].state == VOTER_LIVE;
    int gone = first_gone(peers);
    bool is_choosing = paxos->stage == STAGE_CHOOSING;
    if (is_choosing && (gone == NO_RANK || paxos->assembly->finds_lost)) {
        draft_id(peers);
        return;
    }
    if (is_choosing)
        error_format(
            "rank %d is needed for the new communicator, but has died, left or cannot be reached",
            gone);
    else if (gone != NO_RANK)
        error_format("rank %d was lost while a new communicator was being made", gone);
    else if (paxos->failed_rank != NO_RANK)
        error_format("rank %d failed while a new communicator was being made", paxos->failed_rank);
    else
        return;
    draft_failure(paxos, COMM_ERROR_REMOTE, false);
}
