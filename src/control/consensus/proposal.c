#include "control/consensus/proposal.h"
#include "control/rendezvous/server.h"
#include <stdio.h>
#include <string.h>

void proposal_explain(const struct consensus *consensus) {
    char text[ERROR_MESSAGE_BYTES];
    snprintf(text, sizeof text, "%s", error_message());
    rank_table_explain(consensus->context->failure->rank_table, text, sizeof text);
    error_format("%s", text);
}

/* The failure has the pending message. */
static void draft_failure(struct paxos *paxos, comm_result_t result, enum proposal_scope scope) {
    paxos->proposal->result = result;
    paxos->proposal->scope = scope;
    paxos->proposal->absent_rank = NO_RANK;
    snprintf(paxos->proposal->text, sizeof paxos->proposal->text, "%s", error_message());
}

/* An attempt succeeds only once all of its ranks have accepted that it does. */
void proposal_give_up(struct consensus *consensus, comm_result_t result) {
    struct paxos *paxos = consensus->paxos;
    bool may_succeed = paxos->stage == STAGE_CONFIRMING && paxos->accepted &&
                       paxos->proposal->result == COMM_SUCCESS;
    proposal_explain(consensus);
    draft_failure(paxos, result, may_succeed ? ENDS_SERIES : ENDS_ATTEMPT);
}

void proposal_stay_out(struct consensus *consensus) {
    draft_failure(consensus->paxos,
                  error_set(COMM_ERROR_TIMEOUT, "the other ranks have gone on without this one"),
                  ENDS_SERIES);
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
    draft_failure(consensus->paxos,
                  error_set(COMM_ERROR_TIMEOUT,
                            "only %d of the %d ranks that may be alive can reach each "
                            "other, which is no majority. If the others are surely gone, "
                            "shrink with a list of them.",
                            here, here + elsewhere),
                  ENDS_SERIES);
    return true;
}

static int first_gone(const struct consensus *consensus) {
    for (int rank = 0; rank < consensus->nranks; rank++)
        if (consensus->paxos->voters[rank].state > VOTER_EXCLUDED) return rank;
    return NO_RANK;
}

static void draft_id(struct consensus *consensus) {
    struct paxos *paxos = consensus->paxos;
    rendezvous_server_abandon(&paxos->own_id, NULL);
    comm_result_t result =
        rendezvous_server_open_session(&paxos->own_id, consensus->context->settings);
    paxos->proposal->id = paxos->own_id;
    if (result == COMM_SUCCESS) return;
    error_format("rank %d failed: %s", consensus->rank, error_message());
    proposal_explain(consensus);
    draft_failure(paxos, COMM_ERROR_REMOTE, ENDS_INSTANCE);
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
    if (is_choosing) {
        error_format(
            "rank %d is needed for the new communicator, but has died, left or cannot be reached",
            gone);
        proposal_explain(consensus);
    } else if (*paxos->cause) {
        error_format("%s", paxos->cause);
    } else {
        return;
    }
    draft_failure(paxos, COMM_ERROR_REMOTE, ENDS_INSTANCE);
}
