#include "control/consensus/proposal.h"
#include "control/rendezvous/server.h"
#include <stdio.h>
#include <string.h>

/* The failure has the pending message. */
static void draft_failure(struct paxos *paxos, comm_result_t result, bool is_final) {
    paxos->proposal->result = result;
    paxos->proposal->is_final = is_final;
    snprintf(paxos->proposal->text, sizeof paxos->proposal->text, "%s", error_message());
}

void proposal_give_up(struct consensus *consensus, comm_result_t result) {
    draft_failure(consensus->paxos, result, true);
}

void proposal_stay_out(struct consensus *consensus) {
    proposal_give_up(
        consensus, error_set(COMM_ERROR_TIMEOUT, "the other ranks have gone on without this one"));
}

/* After an outage, a refusal may come from a rank that has shrunk without this one and has then
 * freed the old communicator. */
static bool may_go_on_elsewhere(const struct consensus *consensus, int rank) {
    enum voter_state state = consensus->paxos->voters[rank].state;
    bool is_far = consensus->book->endpoints[rank].machine !=
                  consensus->book->endpoints[consensus->rank].machine;
    return state == VOTER_SILENT ||
           (state == VOTER_REFUSED && losses_know_of_outage(consensus->losses) && is_far);
}

bool proposal_fail_without_majority(struct consensus *consensus) {
    const struct paxos *paxos = consensus->paxos;
    if (!paxos->change->finds_lost) return false;
    if (consensus->is_left_out) {
        proposal_stay_out(consensus);
        return true;
    }
    int here = 0, elsewhere = 0;
    for (int rank = 0; rank < consensus->nranks; rank++) {
        here += paxos->voters[rank].state == VOTER_LIVE;
        elsewhere += may_go_on_elsewhere(consensus, rank);
    }
    if (here > elsewhere) return false;
    proposal_give_up(consensus,
                     error_set(COMM_ERROR_TIMEOUT,
                               "only %d of the %d ranks that may be alive can reach each "
                               "other, which is no majority. If the others are surely gone, "
                               "shrink with a list of them.",
                               here, here + elsewhere));
    return true;
}

static int first_gone(const struct consensus *consensus) {
    for (int rank = 0; rank < consensus->nranks; rank++)
        if (consensus->paxos->voters[rank].state > VOTER_EXCLUDED) return rank;
    return NO_RANK;
}

static void draft_id(struct consensus *consensus) {
    struct paxos *paxos = consensus->paxos;
    comm_result_t result =
        rendezvous_server_open_session(&paxos->own_id, consensus->context->settings);
    paxos->proposal->id = paxos->own_id;
    if (result != COMM_SUCCESS)
        draft_failure(
            paxos,
            error_set(COMM_ERROR_REMOTE, "rank %d failed: %s", consensus->rank, error_message()),
            false);
}

void proposal_draft(struct consensus *consensus) {
    struct paxos *paxos = consensus->paxos;
    memset(paxos->proposal, 0, proposal_bytes(consensus));
    for (int rank = 0; rank < consensus->nranks; rank++)
        paxos->proposal->stays[rank] = paxos->voters[rank].state == VOTER_LIVE;
    int gone = first_gone(consensus);
    bool is_choosing = paxos->stage == STAGE_CHOOSING;
    if (is_choosing && (gone == NO_RANK || paxos->change->finds_lost)) {
        draft_id(consensus);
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
