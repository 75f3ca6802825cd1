#include "control/consensus/paxos.h"
#include "base/system.h"
#include "control/consensus/proposal.h"
#include <string.h>
#include <sys/param.h>

enum {
    FIRST_REPLY_MS = 200,   /* After this long without a reply, the next rank is pinged too. */
    LEARN_MS = 1000,        /* After this long, ranks learn the decision by their pings. */
    OTHER_SERIES_MS = 2000, /* A rank may be this far behind with its last shrink. */
    LEADER_SLACK_MS = 3000, /* The leader times out first, as it knows who is missing. */
    /* A silent rank is left out only once its own connections must have shown it the outage. */
    SILENCE_SLACK_MS = 5000,
};

static void ask_all(struct consensus *consensus, enum paxos_request request) {
    struct paxos *paxos = consensus->paxos;
    paxos->request = request;
    paxos->asking_ms = system_now_ms();
    for (int rank = 0; rank < consensus->nranks; rank++) {
        paxos->voters[rank].has_replied = false;
        paxos->voters[rank].due_ms = 0;
    }
}

void paxos_begin_instance(struct consensus *consensus, const uint8_t *members) {
    struct paxos *paxos = consensus->paxos;
    for (int rank = 0; rank < consensus->nranks; rank++) {
        enum voter_state state =
            losses_of_rank(consensus->losses, rank) == LOSS_ENDED ? VOTER_ENDED : VOTER_LIVE;
        paxos->voters[rank] = (struct voter){.state = members[rank] ? state : VOTER_EXCLUDED};
    }
    paxos->began_ms = system_now_ms();
    paxos->voted_ms = paxos->stage == STAGE_CHOOSING ? paxos->began_ms : 0;
    paxos->failed_rank = paxos->awaited_rank = NO_RANK;
    paxos->promised = paxos->accepted = paxos->ballot = 0;
    ask_all(consensus, REQUEST_PING);
}

/* Makes the current proposal the decision of the instance, and begins the next instance if any. */
static void conclude(struct consensus *consensus) {
    struct paxos *paxos = consensus->paxos;
    struct paxos_series *series = paxos->series;
    const struct proposal *proposal = paxos->proposal;
    if (proposal->result == COMM_SUCCESS && !proposal->stays[consensus->rank])
        proposal_stay_out(consensus);
    memcpy(series->decided, proposal, proposal_bytes(consensus));
    series->has_given_up = proposal->is_final;
    series->instance++;
    pthread_cond_broadcast(&consensus->context->changed);
    if (proposal->result != COMM_SUCCESS && !paxos->voted_ms)
        failure_raise(&paxos->change->init_failure,
                      error_set(proposal->result, "%s", proposal->text));
    if (proposal->result != COMM_SUCCESS || paxos->stage == STAGE_CONFIRMING) {
        paxos->stage = STAGE_OVER;
        return;
    }
    paxos->change->id = proposal->id;
    memcpy(paxos->change->stays, proposal->stays, consensus->nranks);
    paxos->stage = STAGE_CONFIRMING;
    paxos_begin_instance(consensus, proposal->stays);
}

static void give_up(struct consensus *consensus, comm_result_t result) {
    proposal_give_up(consensus, result);
    conclude(consensus);
}

static void take_proposal(struct consensus *consensus, const struct proposal *proposal,
                          uint64_t ballot) {
    memcpy(consensus->paxos->proposal, proposal, proposal_bytes(consensus));
    consensus->paxos->accepted = ballot;
}

/* An init that waits at the rendezvous for a lost rank learns of the loss only from here. */
static void note_failed_rank(struct consensus *consensus, int rank) {
    struct paxos *paxos = consensus->paxos;
    if (paxos->stage != STAGE_CONFIRMING || paxos->failed_rank != NO_RANK || rank == NO_RANK)
        return;
    paxos->failed_rank = rank;
    if (!paxos->voted_ms)
        failure_raise(&paxos->change->init_failure,
                      error_set(COMM_ERROR_REMOTE, "rank %d was lost, or failed in init", rank));
}

static bool is_current(const struct consensus *consensus, const struct paxos_message *header) {
    const struct paxos *paxos = consensus->paxos;
    return paxos && paxos->stage != STAGE_OVER && paxos->series->name == header->series &&
           paxos->series->instance == header->instance;
}

static void add_observations(const struct consensus *consensus, struct paxos_message *header) {
    header->failed_rank = consensus->paxos->failed_rank;
    header->awaited_rank = consensus->paxos->awaited_rank;
    header->knows_of_outage = losses_know_of_outage(consensus->losses);
    header->is_left_out = consensus->is_left_out;
}

static void merge_observations(struct consensus *consensus, int peer,
                               const struct paxos_message *header) {
    if (header->knows_of_outage) losses_note_outage(consensus->losses);
    consensus->is_left_out |= header->is_left_out;
    note_failed_rank(consensus, header->failed_rank);
    if (peer < consensus->rank) consensus->paxos->awaited_rank = header->awaited_rank;
}

/* ---- Leading ---- */

/* The nearest rank below `rank` that is not gone, or NO_RANK. */
static int next_below(const struct paxos *paxos, int rank) {
    do rank--;
    while (rank >= 0 && paxos->voters[rank].state != VOTER_LIVE);
    return rank;
}

static bool all_have_replied(struct consensus *consensus) {
    struct paxos *paxos = consensus->paxos;
    paxos->voters[consensus->rank].has_replied = paxos->voted_ms != 0;
    paxos->awaited_rank = NO_RANK;
    for (int rank = consensus->nranks - 1; rank >= 0; rank--) {
        const struct voter *voter = &paxos->voters[rank];
        if (voter->state == VOTER_LIVE && !voter->has_replied) paxos->awaited_rank = rank;
        if (voter->state > VOTER_EXCLUDED) note_failed_rank(consensus, rank);
    }
    return paxos->awaited_rank == NO_RANK;
}

/* Returns true if the leader has moved on to its next request. */
static bool lead(struct consensus *consensus, int64_t now_ms) {
    struct paxos *paxos = consensus->paxos;
    if (paxos->request == REQUEST_LEARN) {
        if (all_have_replied(consensus) || now_ms >= paxos->asking_ms + LEARN_MS)
            conclude(consensus);
        return paxos->request != REQUEST_LEARN;
    }
    if (paxos->request == REQUEST_PING || paxos->promised > paxos->ballot) {
        paxos->ballot = ((paxos->promised >> RANK_BITS) + 1) << RANK_BITS | consensus->rank;
        paxos->promised = paxos->ballot;
        ask_all(consensus, REQUEST_PREPARE);
    }
    if (!all_have_replied(consensus)) return false;
    if (proposal_fail_without_majority(consensus) || paxos->request == REQUEST_ACCEPT) {
        ask_all(consensus, REQUEST_LEARN);
        return true;
    }
    if (!paxos->accepted) proposal_draft(consensus);
    paxos->accepted = paxos->ballot;
    ask_all(consensus, REQUEST_ACCEPT);
    return true;
}

static void check_time(struct consensus *consensus, int64_t now_ms) {
    struct paxos *paxos = consensus->paxos;
    int64_t limit_ms = consensus->context->settings->init_timeout_ms;
    bool leads = paxos->request != REQUEST_PING;
    if (!paxos->voted_ms || paxos->request == REQUEST_LEARN ||
        now_ms < deadline_after(paxos->voted_ms + (leads ? 0 : LEADER_SLACK_MS), limit_ms))
        return;
    int rank =
        paxos->awaited_rank != NO_RANK ? paxos->awaited_rank : next_below(paxos, consensus->rank);
    proposal_give_up(consensus, error_set(COMM_ERROR_TIMEOUT,
                                          "rank %d did not come to the shrink within %.1f s "
                                          "(COMM_INIT_TIMEOUT). To go on without it, exclude it.",
                                          rank, limit_ms / 1e3));
    if (leads)
        ask_all(consensus, REQUEST_LEARN);
    else
        conclude(consensus);
}

void paxos_step(struct consensus *consensus, int64_t now_ms) {
    struct paxos *paxos = consensus->paxos;
    if (!paxos || paxos->stage == STAGE_OVER) return;
    if (*paxos->change->aborted[0] || *paxos->change->aborted[1])
        give_up(consensus, error_set(COMM_ERROR_ABORTED, "the communicator was aborted"));
    if (paxos->stage == STAGE_CHOOSING && paxos->change->needs_health &&
        context_has_failed(consensus->context))
        give_up(consensus, failure_check(consensus->context->failure));
    while (paxos->stage != STAGE_OVER && next_below(paxos, consensus->rank) == NO_RANK &&
           lead(consensus, now_ms))
        continue;
    if (paxos->stage != STAGE_OVER) check_time(consensus, now_ms);
}

/* ---- Sending requests ---- */

static bool is_due(const struct voter *voter, int64_t now_ms) {
    return voter->state == VOTER_LIVE && !voter->is_being_asked && !voter->has_replied &&
           now_ms >= voter->due_ms;
}

/* The lowest rank worth pinging: the first below this one that replies, or has had no time to. */
static int lowest_watched(const struct consensus *consensus, int64_t now_ms) {
    const struct paxos *paxos = consensus->paxos;
    for (int rank = consensus->rank; (rank = next_below(paxos, rank)) != NO_RANK;) {
        const struct voter *voter = &paxos->voters[rank];
        bool is_slow = voter->is_being_asked && now_ms >= voter->asked_ms + FIRST_REPLY_MS;
        if (!is_slow && !voter->silent_ms) return rank;
    }
    return 0;
}

const struct proposal *paxos_next_request(struct consensus *consensus, int *peer,
                                          struct paxos_message *request) {
    struct paxos *paxos = consensus->paxos;
    *peer = NO_RANK;
    if (!paxos || paxos->stage == STAGE_OVER) return NULL;
    int64_t now_ms = system_now_ms();
    bool leads = paxos->request != REQUEST_PING;
    int first = leads ? consensus->rank + 1 : lowest_watched(consensus, now_ms);
    int count = (leads ? consensus->nranks : consensus->rank) - first;
    /* The ranks are taken in rotation, so that silent ones cannot use up all calls. */
    for (int i = 0; i < count && *peer == NO_RANK; i++) {
        paxos->next_to_ask = (paxos->next_to_ask + 1) % count;
        if (is_due(&paxos->voters[first + paxos->next_to_ask], now_ms))
            *peer = first + paxos->next_to_ask;
    }
    if (*peer == NO_RANK) return NULL;
    paxos->voters[*peer].is_being_asked = true;
    paxos->voters[*peer].asked_ms = now_ms;
    *request = (struct paxos_message){paxos->series->name, paxos->series->instance, paxos->ballot,
                                      .type = paxos->request};
    add_observations(consensus, request);
    return paxos->request >= REQUEST_ACCEPT ? paxos->proposal : NULL;
}

/* Returns NULL if the request was of another instance. The longer an instance takes, the less often
 * it sends requests. */
static struct voter *end_request(struct consensus *consensus, int peer,
                                 const struct paxos_message *request) {
    if (!is_current(consensus, request)) return NULL;
    struct paxos *paxos = consensus->paxos;
    struct voter *voter = &paxos->voters[peer];
    int64_t now_ms = system_now_ms(), pause_ms = MIN((now_ms - paxos->began_ms) / 4, 100);
    voter->is_being_asked = false;
    voter->due_ms = now_ms + pause_ms + (request->type == REQUEST_PING ? TICK_MS : 0);
    if (request->type == paxos->request) voter->due_ms += 1 + consensus->nranks / 4;
    voter->has_replied |= request->type == REQUEST_LEARN;
    return voter;
}

static void handle_vote(struct consensus *consensus, int peer, const struct paxos_message *request,
                        const struct paxos_message *reply, const struct proposal *proposal) {
    struct paxos *paxos = consensus->paxos;
    merge_observations(consensus, peer, reply);
    if (request->type != paxos->request || request->ballot != paxos->ballot ||
        request->type == REQUEST_PING || request->type == REQUEST_LEARN)
        return;
    paxos->promised = MAX(paxos->promised, reply->ballot);
    if (reply->ballot != paxos->ballot) return;
    paxos->voters[peer].has_replied = true;
    if (proposal && reply->accepted > paxos->accepted)
        take_proposal(consensus, proposal, reply->accepted);
}

void paxos_handle_reply(struct consensus *consensus, int peer, const struct paxos_message *request,
                        const struct paxos_message *reply, const struct proposal *proposal) {
    struct voter *voter = end_request(consensus, peer, request);
    if (!voter || consensus->paxos->request == REQUEST_LEARN) return;
    int64_t now_ms = system_now_ms();
    voter->silent_ms = 0;
    /* A shrink with no list can wait for the other rank to give up the one that has a list. */
    bool is_in_other_series =
        reply->type == REPLY_OTHER_SERIES && !consensus->paxos->change->finds_lost;
    if (!is_in_other_series || !voter->other_series_ms) voter->other_series_ms = now_ms;
    if (reply->type == REPLY_VOTED) {
        handle_vote(consensus, peer, request, reply, proposal);
    } else if (reply->type == REPLY_GAVE_UP) {
        voter->state = VOTER_SILENT; /* It is alive, and may yet go on with a list. */
    } else if (reply->type == REPLY_DECIDED && proposal) {
        take_proposal(consensus, proposal, 0);
        conclude(consensus);
    } else if (reply->type == REPLY_MOVED_ON) {
        proposal_stay_out(consensus);
        conclude(consensus);
    } else if (now_ms >= voter->other_series_ms + OTHER_SERIES_MS) {
        consensus->had_other_list = true;
        give_up(consensus, error_set(COMM_ERROR_USAGE,
                                     "rank %d and rank %d exclude different ranks from the shrink",
                                     MIN(peer, consensus->rank), MAX(peer, consensus->rank)));
    } else if (request->type == REQUEST_PING) {
        consensus->paxos->awaited_rank = peer;
    }
}

void paxos_handle_no_reply(struct consensus *consensus, int peer,
                           const struct paxos_message *request,
                           const struct connection *connection) {
    struct voter *voter = end_request(consensus, peer, request);
    if (!voter || consensus->paxos->request == REQUEST_LEARN) return;
    int64_t patience_ms = context_patience_ms(consensus->context);
    if (connection->end_result == COMM_ERROR_SYSTEM) {
        give_up(consensus, error_set(COMM_ERROR_SYSTEM, "%s", connection->reason));
    } else if (connection->end_result == COMM_ERROR_TIMEOUT) {
        if (!voter->silent_ms) voter->silent_ms = voter->asked_ms;
        if (losses_of_rank(consensus->losses, peer) != LOSS_NONE ||
            system_now_ms() >= deadline_after(voter->silent_ms + SILENCE_SLACK_MS, patience_ms))
            voter->state = VOTER_SILENT;
    } else if (!connection->was_open) {
        voter->state = VOTER_REFUSED;
    }
}

/* ---- Replying ---- */

static enum paxos_reply reply_from_history(const struct consensus *consensus, int peer,
                                           const struct paxos_message *request,
                                           const struct proposal **proposal) {
    const struct paxos_series *series = consensus->all_series;
    while (series && series->name != request->series) series = series->next;
    if (series && series->has_given_up) return REPLY_GAVE_UP;
    if (series && series->instance > request->instance) {
        *proposal = series->decided;
        return series->instance == request->instance + 1 ? REPLY_DECIDED : REPLY_MOVED_ON;
    }
    const struct paxos *paxos = consensus->paxos;
    if (consensus->had_other_list) return REPLY_OTHER_SERIES;
    return paxos && paxos->series != series && paxos->stage == STAGE_CHOOSING &&
                   paxos->voters[peer].state != VOTER_EXCLUDED
               ? REPLY_OTHER_SERIES
               : REPLY_NOT_YET;
}

const struct proposal *paxos_handle_request(struct consensus *consensus, int peer,
                                            const struct paxos_message *request,
                                            const struct proposal *proposal,
                                            struct paxos_message *reply) {
    struct paxos *paxos = consensus->paxos;
    *reply = (struct paxos_message){.type = REPLY_NOT_YET};
    if (!is_current(consensus, request)) {
        const struct proposal *remembered = NULL;
        reply->type = reply_from_history(consensus, peer, request, &remembered);
        return remembered;
    }
    merge_observations(consensus, peer, request);
    /* A leader that is announcing its decision keeps that decision. */
    if (paxos->request == REQUEST_LEARN) return NULL;
    if (request->type == REQUEST_LEARN && proposal) {
        take_proposal(consensus, proposal, 0);
        conclude(consensus);
        return NULL;
    }
    if (!paxos->voted_ms) return NULL;
    if (request->type != REQUEST_PING && request->ballot >= paxos->promised) {
        paxos->promised = request->ballot;
        if (request->type == REQUEST_ACCEPT && proposal)
            take_proposal(consensus, proposal, request->ballot);
    }
    *reply = (struct paxos_message){
        .ballot = paxos->promised, .accepted = paxos->accepted, .type = REPLY_VOTED};
    add_observations(consensus, reply);
    return request->type == REQUEST_PREPARE && paxos->accepted ? paxos->proposal : NULL;
}
