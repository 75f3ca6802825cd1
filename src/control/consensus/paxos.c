#include "control/consensus/paxos.h"
#include "base/system.h"
#include "control/consensus/proposal.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    FIRST_REPLY_MS = 200,   /* After this long without a reply, the next rank is pinged too. */
    LEARN_MS = 1000,        /* After this long, ranks learn the decision by their pings. */
    OTHER_SERIES_MS = 2000, /* A rank may be this far behind with its last shrink. */
    SLOW_REPLY_MS = 1000,   /* A rank that takes this long to reply counts as missing. */
    LEADER_SLACK_MS = 3000, /* The ranks that know best who is missing time out first. */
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
        paxos->voters[rank] = (struct voter){.state = members[rank] ? state : VOTER_EXCLUDED,
                                             .awaited_rank = NO_RANK};
    }
    paxos->began_ms = system_now_ms();
    paxos->voted_ms = paxos->stage == STAGE_CHOOSING ? paxos->began_ms : 0;
    paxos->awaited_rank = NO_RANK;
    *paxos->cause = '\0';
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
    bool is_over = proposal->result != COMM_SUCCESS || paxos->stage == STAGE_CONFIRMING;
    uint64_t next = is_over ? attempt_start(series->instance) + 2 : series->instance + 1;
    if (proposal->scope == ENDS_INSTANCE) {
        memcpy(series->decided, proposal, proposal_bytes(consensus));
        series->decided_end = series->instance + 1;
        series->given_up_from = attempt_start(next);
    } else {
        memcpy(series->given_up, proposal, proposal_bytes(consensus));
        series->failed_end = next;
    }
    series->instance = next;
    pthread_cond_broadcast(&consensus->context->changed);
    if (proposal->result != COMM_SUCCESS && !paxos->voted_ms)
        failure_raise(paxos->change->init_failure,
                      error_set(proposal->result, "%s", proposal->text));
    if (is_over) {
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

/* Concludes with what another rank has decided or given up. */
static void learn(struct consensus *consensus, const struct proposal *proposal) {
    take_proposal(consensus, proposal, 0);
    int32_t *result = &consensus->paxos->proposal->result;
    if (*result == COMM_ERROR_ABORTED || *result == COMM_ERROR_SYSTEM) *result = COMM_ERROR_REMOTE;
    conclude(consensus);
}

/* An init that waits at the rendezvous for a lost rank learns of the loss only from here. */
void paxos_note_cause(struct consensus *consensus, const char *cause) {
    struct paxos *paxos = consensus->paxos;
    if (paxos->stage != STAGE_CONFIRMING || *paxos->cause || !*cause) return;
    snprintf(paxos->cause, sizeof paxos->cause, "%s", cause);
    if (!paxos->voted_ms)
        failure_raise(paxos->change->init_failure,
                      error_set(COMM_ERROR_REMOTE, "%s", paxos->cause));
}

static void note_lost_rank(struct consensus *consensus, int rank) {
    if (consensus->paxos->stage != STAGE_CONFIRMING || *consensus->paxos->cause) return;
    error_format("rank %d was lost while a new communicator was being made", rank);
    proposal_explain(consensus);
    paxos_note_cause(consensus, error_message());
}

static bool is_current(const struct consensus *consensus, const struct paxos_message *header) {
    const struct paxos *paxos = consensus->paxos;
    return paxos && paxos->stage != STAGE_OVER && paxos->series->name == header->series &&
           paxos->series->instance == header->instance;
}

static void add_observations(const struct consensus *consensus, struct paxos_message *header) {
    memcpy(header->cause, consensus->paxos->cause, sizeof header->cause);
    header->awaited_rank = consensus->paxos->awaited_rank;
    header->knows_of_outage = losses_know_of_outage(consensus->losses);
    header->is_left_out = consensus->is_left_out;
}

static void merge_observations(struct consensus *consensus, int peer,
                               const struct paxos_message *header) {
    if (header->knows_of_outage) losses_note_outage(consensus->losses);
    consensus->is_left_out |= header->is_left_out;
    paxos_note_cause(consensus, header->cause);
    consensus->paxos->voters[peer].awaited_rank = header->awaited_rank;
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
        bool is_asked = rank >= consensus->rank;
        if (voter->state == VOTER_LIVE && is_asked && !voter->has_replied)
            paxos->awaited_rank = rank;
        if (voter->state > VOTER_EXCLUDED) note_lost_rank(consensus, rank);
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

/* A rank that does not lead waits for the one below it, or for the one that this waits for. */
static void follow(struct consensus *consensus, int below, int64_t now_ms) {
    const struct voter *voter = &consensus->paxos->voters[below];
    bool is_missing = !voter->has_come || voter->silent_ms ||
                      (voter->is_being_asked && now_ms >= voter->asked_ms + SLOW_REPLY_MS);
    bool is_valid = voter->awaited_rank >= 0 && voter->awaited_rank < consensus->nranks &&
                    voter->awaited_rank != consensus->rank;
    consensus->paxos->awaited_rank = is_missing ? below : is_valid ? voter->awaited_rank : NO_RANK;
}

/* A rank that has seen for itself who is missing tells the ranks above it. */
static void check_time(struct consensus *consensus, int64_t now_ms) {
    struct paxos *paxos = consensus->paxos;
    int64_t limit_ms = consensus->context->settings->init_timeout_ms;
    int below = next_below(paxos, consensus->rank), missing = paxos->awaited_rank;
    int hearsay = below == NO_RANK ? 0 : missing == below ? 1 : 2;
    if (!paxos->voted_ms || paxos->request == REQUEST_LEARN ||
        now_ms < deadline_after(paxos->voted_ms + (int64_t)hearsay * LEADER_SLACK_MS, limit_ms))
        return;
    if (missing == NO_RANK)
        error_format("the ranks did not agree on the %s within %.1f s (COMM_INIT_TIMEOUT)",
                     call_name(consensus), limit_ms / 1e3);
    else
        error_format("rank %d did not come to the %s within %.1f s (COMM_INIT_TIMEOUT). To go on "
                     "without it, exclude it%s.",
                     missing, call_name(consensus), limit_ms / 1e3,
                     paxos->change->grow_id ? " by a shrink" : "");
    proposal_give_up(consensus, COMM_ERROR_TIMEOUT);
    if (paxos->stage == STAGE_CHOOSING && !paxos->change->grow_id)
        paxos->proposal->absent_rank = missing;
    if (hearsay < 2)
        ask_all(consensus, REQUEST_LEARN);
    else
        conclude(consensus);
}

static void check_health(struct consensus *consensus) {
    const struct paxos *paxos = consensus->paxos;
    const struct membership_change *change = paxos->change;
    if (*change->aborted[0] || *change->aborted[1]) {
        if (*paxos->cause)
            error_format("%s", paxos->cause);
        else
            error_format("rank %d aborted the %s", consensus->rank, call_name(consensus));
        give_up(consensus, COMM_ERROR_ABORTED);
    } else if (paxos->stage == STAGE_CHOOSING && change->grow_id &&
               context_has_failed(consensus->context)) {
        give_up(consensus, failure_check(consensus->context->failure));
    } else if (paxos->stage == STAGE_CHOOSING && change->finds_lost && consensus->is_left_out &&
               paxos->request != REQUEST_LEARN) {
        proposal_stay_out(consensus);
        ask_all(consensus, REQUEST_LEARN);
    }
}

void paxos_step(struct consensus *consensus, int64_t now_ms) {
    struct paxos *paxos = consensus->paxos;
    if (!paxos || paxos->stage == STAGE_OVER) return;
    check_health(consensus);
    while (paxos->stage != STAGE_OVER &&
           (paxos->request == REQUEST_LEARN || next_below(paxos, consensus->rank) == NO_RANK) &&
           lead(consensus, now_ms))
        continue;
    if (paxos->stage == STAGE_OVER) return;
    int below = next_below(paxos, consensus->rank);
    if (below != NO_RANK) follow(consensus, below, now_ms);
    check_time(consensus, now_ms);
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
    paxos->voters[peer].has_come = true;
    if (request->type != paxos->request || request->ballot != paxos->ballot ||
        request->type == REQUEST_PING || request->type == REQUEST_LEARN)
        return;
    paxos->promised = MAX(paxos->promised, reply->ballot);
    if (reply->ballot != paxos->ballot) return;
    paxos->voters[peer].has_replied = true;
    if (proposal && reply->accepted > paxos->accepted)
        take_proposal(consensus, proposal, reply->accepted);
}

/* A rank that was stopped may read the requests of such an attempt only after its call has begun.
 */
static bool has_missed(const struct consensus *consensus, const struct proposal *proposal) {
    return proposal->result == COMM_ERROR_TIMEOUT && proposal->absent_rank == consensus->rank &&
           consensus->paxos->stage == STAGE_CHOOSING;
}

/* `reason` is NULL unless the peer's call has failed. An attempt that it had given up before this
 * rank came is no failure of this rank's call, which joins the peer's next. */
static void handle_giving_up(struct consensus *consensus, int peer, uint64_t peers_instance,
                             const struct proposal *reason) {
    struct paxos *paxos = consensus->paxos;
    bool has_taken_part =
        paxos->voters[peer].has_come || paxos->stage == STAGE_CONFIRMING || paxos->change->grow_id;
    if (reason && has_taken_part && !has_missed(consensus, reason)) {
        learn(consensus, reason);
    } else if (paxos->stage == STAGE_CHOOSING && peers_instance > paxos->series->instance) {
        int64_t voted_ms = paxos->voted_ms;
        paxos->series->instance = attempt_start(peers_instance);
        paxos_begin_instance(consensus, paxos->change->stays);
        paxos->voted_ms = voted_ms;
    }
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
        handle_giving_up(consensus, peer, reply->instance, proposal);
    } else if (reply->type == REPLY_FINISHED) {
        voter->state = VOTER_SILENT; /* It is alive, and may yet go on with a list. */
    } else if (reply->type == REPLY_DECIDED && proposal) {
        learn(consensus, proposal);
    } else if (reply->type == REPLY_MOVED_ON) {
        proposal_stay_out(consensus);
        conclude(consensus);
    } else if (now_ms >= voter->other_series_ms + OTHER_SERIES_MS) {
        consensus->had_other_list = true;
        give_up(consensus, error_set(COMM_ERROR_USAGE,
                                     "rank %d and rank %d exclude different ranks from the shrink",
                                     MIN(peer, consensus->rank), MAX(peer, consensus->rank)));
    }
}

void paxos_handle_no_reply(struct consensus *consensus, int peer,
                           const struct paxos_message *request,
                           const struct connection *connection) {
    struct voter *voter = end_request(consensus, peer, request);
    if (!voter || consensus->paxos->request == REQUEST_LEARN) return;
    int64_t patience_ms = context_patience_ms(consensus->context);
    if (connection->end_result == COMM_ERROR_SYSTEM) {
        give_up(consensus, error_set(COMM_ERROR_SYSTEM, "rank %d failed: %s", consensus->rank,
                                     connection->reason));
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
                                           const struct paxos_message *request, uint64_t *instance,
                                           const struct proposal **proposal) {
    const struct paxos_series *series = consensus->all_series;
    while (series && series->name != request->series) series = series->next;
    if (series && series->given_up->scope == ENDS_SERIES) return REPLY_FINISHED;
    *instance = series ? series->instance : 0;
    if (series && request->instance >= series->given_up_from &&
        request->instance < attempt_start(series->instance)) {
        if (request->instance < series->failed_end) *proposal = series->given_up;
        return REPLY_GAVE_UP;
    }
    if (series && series->instance > request->instance) {
        *proposal = series->decided;
        return series->decided_end == request->instance + 1 ? REPLY_DECIDED : REPLY_MOVED_ON;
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
        reply->type = reply_from_history(consensus, peer, request, &reply->instance, &remembered);
        return remembered;
    }
    merge_observations(consensus, peer, request);
    paxos->voters[peer].has_come |= paxos->stage == STAGE_CHOOSING;
    /* A leader that is announcing its decision keeps that decision. */
    if (paxos->request == REQUEST_LEARN) return NULL;
    if (request->type == REQUEST_LEARN && proposal) {
        if (!has_missed(consensus, proposal)) learn(consensus, proposal);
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
