#include "control/consensus/paxos.h"
#include "base/system.h"
#include <string.h>
#include <sys/param.h>

enum {
    FIRST_REPLY_MS = 200,   /* after this long without an answer, the next rank is asked too */
    LEARN_MS = 1000,        /* those not told by then learn it from the rank that they watch */
    OTHER_SERIES_MS = 2000, /* a rank may be a moment behind with its last shrink */
    LEADER_SLACK_MS = 3000, /* the leader times out first, since it knows who is missing */
    /* A rank is given up only once its own ties must have shown it the outage. */
    SILENCE_SLACK_MS = 5000,
};

static void ask_all(struct bootstrap *peers, enum paxos_request request) {
    struct paxos *paxos = peers->paxos;
    paxos->request = request;
    paxos->asking_ms = system_now_ms();
    for (int rank = 0; rank < peers->nranks; rank++) {
        paxos->voters[rank].has_replied = false;
        paxos->voters[rank].due_ms = 0;
    }
}

void paxos_begin_instance(struct bootstrap *peers, const uint8_t *members) {
    struct paxos *paxos = peers->paxos;
    for (int rank = 0; rank < peers->nranks; rank++) {
        enum voter_state state =
            peers->sightings[rank].loss == LOSS_ENDED ? VOTER_ENDED : VOTER_LIVE;
        paxos->voters[rank] = (struct voter){.state = members[rank] ? state : VOTER_EXCLUDED};
    }
    paxos->began_ms = system_now_ms();
    paxos->voted_ms = paxos->stage == STAGE_CHOOSING ? paxos->began_ms : 0;
    paxos->failed_rank = paxos->awaited_rank = NO_RANK;
    paxos->promised = paxos->accepted = paxos->ballot = 0;
    ask_all(peers, REQUEST_PING);
}

/* Takes council->motion for the turn's outcome. */
static void conclude(struct bootstrap *peers) {
    struct paxos *paxos = peers->paxos;
    struct paxos_series *series = paxos->series;
    const struct proposal *proposal = paxos->proposal;
    if (proposal->result == COMM_SUCCESS && !proposal->stays[peers->rank]) proposal_stay_out(peers);
    memcpy(series->decided, proposal, proposal_bytes(peers));
    series->has_given_up = proposal->is_final;
    series->instance++;
    pthread_cond_broadcast(&peers->changed);
    if (proposal->result != COMM_SUCCESS && !paxos->voted_ms)
        failure_raise(&paxos->assembly->doom, error_set(proposal->result, "%s", proposal->text));
    if (proposal->result != COMM_SUCCESS || paxos->stage == STAGE_CONFIRMING) {
        paxos->stage = STAGE_OVER;
        return;
    }
    paxos->assembly->id = proposal->id;
    memcpy(paxos->assembly->stays, proposal->stays, peers->nranks);
    paxos->stage = STAGE_CONFIRMING;
    paxos_begin_instance(peers, proposal->stays);
}

static void give_up(struct bootstrap *peers, comm_result_t result) {
    proposal_give_up(peers, result);
    conclude(peers);
}

static void take_proposal(struct bootstrap *peers, const struct proposal *proposal,
                          uint64_t ballot) {
    memcpy(peers->paxos->proposal, proposal, proposal_bytes(peers));
    peers->paxos->accepted = ballot;
}

/* An init that waits for a lost rank at the rendezvous learns of it only here. */
static void note_failed_rank(struct bootstrap *peers, int rank) {
    struct paxos *paxos = peers->paxos;
    if (paxos->stage != STAGE_CONFIRMING || paxos->failed_rank != NO_RANK || rank == NO_RANK)
        return;
    paxos->failed_rank = rank;
    if (!paxos->voted_ms)
        failure_raise(&paxos->assembly->doom,
                      error_set(COMM_ERROR_REMOTE, "rank %d was lost, or failed in init", rank));
}

static bool is_current(const struct bootstrap *peers, const struct paxos_message *header) {
    const struct paxos *paxos = peers->paxos;
    return paxos && paxos->stage != STAGE_OVER && paxos->series->name == header->series &&
           paxos->series->instance == header->instance;
}

static void add_observations(const struct bootstrap *peers, struct paxos_message *header) {
    header->failed_rank = peers->paxos->failed_rank;
    header->awaited_rank = peers->paxos->awaited_rank;
    header->saw_silence = peers->saw_silence;
    header->is_left_out = peers->is_left_out;
}

static void merge_observations(struct bootstrap *peers, int peer,
                               const struct paxos_message *header) {
    peers->saw_silence |= header->saw_silence;
    peers->is_left_out |= header->is_left_out;
    note_failed_rank(peers, header->failed_rank);
    if (peer < peers->rank) peers->paxos->awaited_rank = header->awaited_rank;
}

/* ---- Leading ---- */

/* The nearest rank below `rank` that is not gone, or NO_RANK. */
static int next_below(const struct paxos *paxos, int rank) {
    do rank--;
    while (rank >= 0 && paxos->voters[rank].state != VOTER_LIVE);
    return rank;
}

static bool all_have_replied(struct bootstrap *peers) {
    struct paxos *paxos = peers->paxos;
    paxos->voters[peers->rank].has_replied = paxos->voted_ms != 0;
    paxos->awaited_rank = NO_RANK;
    for (int rank = peers->nranks - 1; rank >= 0; rank--) {
        const struct voter *voter = &paxos->voters[rank];
        if (voter->state == VOTER_LIVE && !voter->has_replied) paxos->awaited_rank = rank;
        if (voter->state > VOTER_EXCLUDED) note_failed_rank(peers, rank);
    }
    return paxos->awaited_rank == NO_RANK;
}

/* True if it has moved on. */
static bool lead(struct bootstrap *peers, int64_t now_ms) {
    struct paxos *paxos = peers->paxos;
    if (paxos->request == REQUEST_LEARN) {
        if (all_have_replied(peers) || now_ms >= paxos->asking_ms + LEARN_MS) conclude(peers);
        return paxos->request != REQUEST_LEARN;
    }
    if (paxos->request == REQUEST_PING || paxos->promised > paxos->ballot) {
        paxos->ballot = ((paxos->promised >> RANK_BITS) + 1) << RANK_BITS | peers->rank;
        paxos->promised = paxos->ballot;
        ask_all(peers, REQUEST_PREPARE);
    }
    if (!all_have_replied(peers)) return false;
    if (proposal_require_majority(peers) || paxos->request == REQUEST_ACCEPT) {
        ask_all(peers, REQUEST_LEARN);
        return true;
    }
    if (!paxos->accepted) proposal_draft(peers);
    paxos->accepted = paxos->ballot;
    ask_all(peers, REQUEST_ACCEPT);
    return true;
}

static void check_time(struct bootstrap *peers, int64_t now_ms) {
    struct paxos *paxos = peers->paxos;
    int64_t limit_ms = peers->owner.settings->init_timeout_ms;
    bool leads = paxos->request != REQUEST_PING;
    if (!paxos->voted_ms || paxos->request == REQUEST_LEARN ||
        now_ms < deadline_after(paxos->voted_ms + (leads ? 0 : LEADER_SLACK_MS), limit_ms))
        return;
    int rank =
        paxos->awaited_rank != NO_RANK ? paxos->awaited_rank : next_below(paxos, peers->rank);
    proposal_give_up(peers, error_set(COMM_ERROR_TIMEOUT,
                                      "rank %d did not come to the shrink within %.1f s "
                                      "(COMM_INIT_TIMEOUT). To go on without it, exclude it.",
                                      rank, limit_ms / 1e3));
    if (leads)
        ask_all(peers, REQUEST_LEARN);
    else
        conclude(peers);
}

void paxos_step(struct bootstrap *peers, int64_t now_ms) {
    struct paxos *paxos = peers->paxos;
    if (!paxos || paxos->stage == STAGE_OVER) return;
    if (*paxos->assembly->aborted[0] || *paxos->assembly->aborted[1])
        give_up(peers, error_set(COMM_ERROR_ABORTED, "the communicator was aborted"));
    if (paxos->stage == STAGE_CHOOSING && paxos->assembly->needs_health &&
        control_has_failed(peers))
        give_up(peers, failure_check(peers->owner.failure));
    while (paxos->stage != STAGE_OVER && next_below(paxos, peers->rank) == NO_RANK &&
           lead(peers, now_ms))
        continue;
    if (paxos->stage != STAGE_OVER) check_time(peers, now_ms);
}

/* ---- Asking ---- */

static bool is_due(const struct voter *voter, int64_t now_ms) {
    return voter->state == VOTER_LIVE && !voter->is_being_asked && !voter->has_replied &&
           now_ms >= voter->due_ms;
}

/* The lowest rank worth asking: the first below this one that answers, or has had no time to. */
static int lowest_watched(const struct bootstrap *peers, int64_t now_ms) {
    const struct paxos *paxos = peers->paxos;
    for (int rank = peers->rank; (rank = next_below(paxos, rank)) != NO_RANK;) {
        const struct voter *voter = &paxos->voters[rank];
        bool is_slow = voter->is_being_asked && now_ms >= voter->asked_ms + FIRST_REPLY_MS;
        if (!is_slow && !voter->silent_ms) return rank;
    }
    return 0;
}

const struct proposal *paxos_next_request(struct bootstrap *peers, int *peer,
                                          struct paxos_message *request) {
    struct paxos *paxos = peers->paxos;
    *peer = NO_RANK;
    if (!paxos || paxos->stage == STAGE_OVER) return NULL;
    int64_t now_ms = system_now_ms();
    bool leads = paxos->request != REQUEST_PING;
    int first = leads ? peers->rank + 1 : lowest_watched(peers, now_ms);
    int count = (leads ? peers->nranks : peers->rank) - first;
    /* In rotation, or silent ranks could keep all errands to themselves. */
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
    add_observations(peers, request);
    return paxos->request >= REQUEST_ACCEPT ? paxos->proposal : NULL;
}

/* NULL if the question was of another turn. The longer a turn takes, the less often it asks. */
static struct voter *end_request(struct bootstrap *peers, int peer,
                                 const struct paxos_message *request) {
    if (!is_current(peers, request)) return NULL;
    struct paxos *paxos = peers->paxos;
    struct voter *voter = &paxos->voters[peer];
    int64_t now_ms = system_now_ms(), pause_ms = MIN((now_ms - paxos->began_ms) / 4, 100);
    voter->is_being_asked = false;
    voter->due_ms = now_ms + pause_ms + (request->type == REQUEST_PING ? TICK_MS : 0);
    if (request->type == paxos->request) voter->due_ms += 1 + peers->nranks / 4;
    voter->has_replied |= request->type == REQUEST_LEARN;
    return voter;
}

static void handle_vote(struct bootstrap *peers, int peer, const struct paxos_message *request,
                        const struct paxos_message *reply, const struct proposal *proposal) {
    struct paxos *paxos = peers->paxos;
    merge_observations(peers, peer, reply);
    if (request->type != paxos->request || request->ballot != paxos->ballot ||
        request->type == REQUEST_PING || request->type == REQUEST_LEARN)
        return;
    paxos->promised = MAX(paxos->promised, reply->ballot);
    if (reply->ballot != paxos->ballot) return;
    paxos->voters[peer].has_replied = true;
    if (proposal && reply->accepted > paxos->accepted)
        take_proposal(peers, proposal, reply->accepted);
}

void paxos_handle_reply(struct bootstrap *peers, int peer, const struct paxos_message *request,
                        const struct paxos_message *reply, const struct proposal *proposal) {
    struct voter *voter = end_request(peers, peer, request);
    if (!voter || peers->paxos->request == REQUEST_LEARN) return;
    int64_t now_ms = system_now_ms();
    voter->silent_ms = 0;
    /* A shrink with no list can wait for the other rank to give up its own. */
    bool is_in_other_series =
        reply->type == REPLY_OTHER_SERIES && !peers->paxos->assembly->finds_lost;
    if (!is_in_other_series || !voter->other_series_ms) voter->other_series_ms = now_ms;
    if (reply->type == REPLY_VOTED) {
        handle_vote(peers, peer, request, reply, proposal);
    } else if (reply->type == REPLY_GAVE_UP) {
        voter->state = VOTER_SILENT; /* it lives, and may yet go on with a list */
    } else if (reply->type == REPLY_DECIDED && proposal) {
        take_proposal(peers, proposal, 0);
        conclude(peers);
    } else if (reply->type == REPLY_MOVED_ON) {
        proposal_stay_out(peers);
        conclude(peers);
    } else if (now_ms >= voter->other_series_ms + OTHER_SERIES_MS) {
        peers->had_other_list = true;
        give_up(peers, error_set(COMM_ERROR_USAGE,
                                 "rank %d and rank %d exclude different ranks from the shrink",
                                 MIN(peer, peers->rank), MAX(peer, peers->rank)));
    } else if (request->type == REQUEST_PING) {
        peers->paxos->awaited_rank = peer;
    }
}

void paxos_handle_no_reply(struct bootstrap *peers, int peer, const struct paxos_message *request,
                           const struct connection *connection) {
    struct voter *voter = end_request(peers, peer, request);
    if (!voter || peers->paxos->request == REQUEST_LEARN) return;
    int64_t patience_ms = control_patience_ms(peers);
    if (connection->end_result == COMM_ERROR_SYSTEM) {
        give_up(peers, error_set(COMM_ERROR_SYSTEM, "%s", connection->reason));
    } else if (connection->end_result == COMM_ERROR_TIMEOUT) {
        if (!voter->silent_ms) voter->silent_ms = voter->asked_ms;
        if (peers->sightings[peer].loss != LOSS_NONE ||
            system_now_ms() >= deadline_after(voter->silent_ms + SILENCE_SLACK_MS, patience_ms))
            voter->state = VOTER_SILENT;
    } else if (!connection->was_open) {
        voter->state = VOTER_REFUSED;
    }
}

/* ---- Answering ---- */

static enum paxos_reply reply_from_history(const struct bootstrap *peers, int peer,
                                           const struct paxos_message *request,
                                           const struct proposal **proposal) {
    const struct paxos_series *series = peers->all_series;
    while (series && series->name != request->series) series = series->next;
    if (series && series->has_given_up) return REPLY_GAVE_UP;
    if (series && series->instance > request->instance) {
        *proposal = series->decided;
        return series->instance == request->instance + 1 ? REPLY_DECIDED : REPLY_MOVED_ON;
    }
    const struct paxos *paxos = peers->paxos;
    if (peers->had_other_list) return REPLY_OTHER_SERIES;
    return paxos && paxos->series != series && paxos->stage == STAGE_CHOOSING &&
                   paxos->voters[peer].state != VOTER_EXCLUDED
               ? REPLY_OTHER_SERIES
               : REPLY_NOT_YET;
}

const struct proposal *paxos_handle_request(struct bootstrap *peers, int peer,
                                            const struct paxos_message *request,
                                            const struct proposal *proposal,
                                            struct paxos_message *reply) {
    struct paxos *paxos = peers->paxos;
    *reply = (struct paxos_message){.type = REPLY_NOT_YET};
    if (!is_current(peers, request)) {
        const struct proposal *remembered = NULL;
        reply->type = reply_from_history(peers, peer, request, &remembered);
        return remembered;
    }
    merge_observations(peers, peer, request);
    /* A leader that is telling its decision keeps it. */
    if (paxos->request == REQUEST_LEARN) return NULL;
    if (request->type == REQUEST_LEARN && proposal) {
        take_proposal(peers, proposal, 0);
        conclude(peers);
        return NULL;
    }
    if (!paxos->voted_ms) return NULL;
    if (request->type != REQUEST_PING && request->ballot >= paxos->promised) {
        paxos->promised = request->ballot;
        if (request->type == REQUEST_ACCEPT && proposal)
            take_proposal(peers, proposal, request->ballot);
    }
    *reply = (struct paxos_message){
        .ballot = paxos->promised, .accepted = paxos->accepted, .type = REPLY_VOTED};
    add_observations(peers, reply);
    return request->type == REQUEST_PREPARE && paxos->accepted ? paxos->proposal : NULL;
}
