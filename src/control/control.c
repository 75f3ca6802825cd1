/* The control thread and its ties: who is there, and spreading the word when one is not. */
#include "control/control.h"
#include "base/log.h"
#include "base/system.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

static struct tie *add_tie(struct bootstrap *peers, int peer, enum purpose purpose,
                           bool is_outgoing) {
    struct tie *tie;
    if (SYSTEM_ALLOCATE(tie, 1) != COMM_SUCCESS) return NULL;
    *tie = (struct tie){
        .next = peers->ties, .peer = peer, .purpose = purpose, .is_outgoing = is_outgoing};
    tie->connection.is_resumable = purpose != PURPOSE_PROBE;
    return peers->ties = tie;
}

static void remove_tie(struct tie **place) {
    struct tie *tie = *place;
    *place = tie->next;
    connection_close(&tie->connection);
    buffer_free(&tie->parts);
    free(tie);
}

void control_free_ties(struct bootstrap *peers) {
    while (peers->ties) remove_tie(&peers->ties);
}

comm_result_t control_create_ties(struct bootstrap *peers) {
    int rank = peers->rank, nranks = peers->nranks;
    for (int level = 0; level < peers->levels; level++) {
        int distance = 1 << level;
        peers->ahead[level] = add_tie(peers, (rank + distance) % nranks, PURPOSE_NEIGHBOUR, true);
        peers->behind[level] =
            add_tie(peers, (rank + nranks - distance) % nranks, PURPOSE_NEIGHBOUR, false);
        if (!peers->ahead[level] || !peers->behind[level]) return COMM_ERROR_SYSTEM;
        peers->ahead[level]->level = level;
    }
    return COMM_SUCCESS;
}

static struct connection *connection_for(struct bootstrap *peers, const struct greeting *greeting) {
    struct tie *tie = NULL;
    if (greeting->purpose == PURPOSE_CALLBACK) return peers->has_started ? NULL : &peers->call_back;
    if (greeting->purpose == PURPOSE_NEIGHBOUR && greeting->tag < (uint64_t)peers->levels)
        tie = peers->behind[greeting->tag];
    if (greeting->purpose == PURPOSE_RING)
        for (tie = peers->ties; tie; tie = tie->next)
            if (tie->purpose == PURPOSE_RING && !tie->is_outgoing && tie->peer == greeting->rank)
                break;
    if (!tie && (greeting->purpose == PURPOSE_RING || greeting->purpose == PURPOSE_PROBE)) {
        tie = add_tie(peers, greeting->rank, greeting->purpose, false);
        if (!tie) failure_raise(peers->owner.failure, COMM_ERROR_SYSTEM);
    }
    return tie && tie->peer == greeting->rank ? &tie->connection : NULL;
}

void control_admit(void *context, int socket, const struct greeting *greeting,
                   struct auth_key key) {
    (void)key; /* a rank has only one */
    struct bootstrap *peers = context;
    bool is_rank = greeting->rank >= 0 && greeting->rank < peers->nranks;
    if (greeting->purpose == PURPOSE_STATUS && peers->has_desk) {
        desk_admit(socket);
        return;
    }
    if (is_rank && greeting->purpose == PURPOSE_SOCKET) {
        handover_admit(peers, socket, greeting);
        return;
    }
    if (is_rank && greeting->purpose == PURPOSE_DESCRIPTOR) {
        offers_admit(peers, socket, greeting);
        return;
    }
    if (is_rank && greeting->purpose == PURPOSE_CONSENSUS) {
        errands_admit(peers, socket, greeting);
        return;
    }
    struct connection *connection = is_rank ? connection_for(peers, greeting) : NULL;
    if (connection && (connection->is_resumable ? connection->state != CONNECTION_ENDED
                                                : connection->state == CONNECTION_UNUSED))
        connection_adopt(connection, socket);
    else if (connection && connection->is_resumable)
        socket_reset(&socket); /* a plain end would say that this rank has died */
    else
        socket_close(&socket);
}

static void dial_tie(struct bootstrap *peers, struct tie *tie) {
    connection_connect(&tie->connection, &peers->endpoints[tie->peer], peers->secret,
                       (struct greeting){tie->purpose, peers->rank, tie->level},
                       &(struct connector_options){.patience_ms = control_patience_ms(peers),
                                                   .paths = handover_paths(peers, tie->peer)});
}

/* Finds a tie that is not over, or dials one. Only a probe will do with a probe. */
static struct tie *tie_to(struct bootstrap *peers, int peer, enum purpose purpose) {
    for (struct tie *tie = peers->ties; tie; tie = tie->next)
        if (tie->peer == peer && !tie->is_finished &&
            (tie->purpose != PURPOSE_PROBE || (purpose == PURPOSE_PROBE && tie->is_outgoing)))
            return tie;
    struct tie *tie = peers->knows_endpoints ? add_tie(peers, peer, purpose, true) : NULL;
    if (!tie) return NULL;
    dial_tie(peers, tie);
    control_query(peers, tie);
    return tie;
}

struct tie *control_reach(struct bootstrap *peers, int peer, int64_t until_ms) {
    if (peer == peers->rank || peers->sightings[peer].presence != PRESENT) return NULL;
    struct tie *tie = tie_to(peers, peer, PURPOSE_PROBE);
    if (tie) tie->expires_ms = MAX(tie->expires_ms, until_ms);
    return tie;
}

int control_next_present(const struct bootstrap *peers, int direction) {
    int rank = peers->rank;
    do rank = (rank + direction + peers->nranks) % peers->nranks;
    while (rank != peers->rank && peers->sightings[rank].presence != PRESENT);
    return rank;
}

static void mend_ring(struct bootstrap *peers) {
    int next = control_next_present(peers, 1);
    if (next != peers->rank && !peers->loss.result) tie_to(peers, next, PURPOSE_RING);
}

static void send_status(struct bootstrap *peers, struct tie *tie, enum message_type type) {
    struct progress_report status;
    watchdog_fill_status(peers, &status);
    tie->told_sequence = peers->watchdog.latest.sequence;
    connection_send(&tie->connection, type, &status);
}

/* One query at a time, so that nothing piles up in front of a stopped rank. */
void control_query(struct bootstrap *peers, struct tie *tie) {
    if (!tie || tie->owes_answer) return;
    tie->owes_answer = true;
    send_status(peers, tie, MESSAGE_QUERY);
}

void control_flood(struct bootstrap *peers, enum message_type type, const void *body) {
    for (struct tie *tie = peers->ties; tie; tie = tie->next)
        if (tie->purpose != PURPOSE_PROBE) connection_send(&tie->connection, type, body);
}

static struct notice pending_notice(comm_result_t result, int rank) {
    struct notice notice = {result, rank, ""};
    snprintf(notice.text, sizeof notice.text, "%s", error_message());
    return notice;
}

void control_fail(struct bootstrap *peers, comm_result_t result) {
    if (control_has_failed(peers)) return;
    peers->finding = pending_notice(result, peers->rank);
    causes_note(peers, peers->finding.text, NO_RANK);
    if (result == COMM_ERROR_REMOTE) causes_explain(peers);
    failure_raise(peers->owner.failure, result);
}

static void note_loss(struct bootstrap *peers, comm_result_t kind, int rank) {
    struct notice loss = pending_notice(kind, rank);
    losses_note(peers, &loss);
}

void control_hear(struct bootstrap *peers, struct tie *tie, const struct message *message) {
    tie->has_spoken = true;
    switch (message->type) {
    case MESSAGE_DATA: gather_hear(peers, tie, message); break;
    case MESSAGE_CLAIM: stall_hear_claim(peers, &message->claim); break;
    case MESSAGE_LOSS: losses_note(peers, &message->notice); break;
    case MESSAGE_CAUSE: causes_hear(peers, &message->cause); break;
    case MESSAGE_LEFT_OUT: peers->is_left_out = true; break;
    case MESSAGE_FAILURE:
        control_fail(peers, error_set(message->notice.result, "%s", message->notice.text));
        break;
    case MESSAGE_QUERY:
    case MESSAGE_ANSWER:
    case MESSAGE_GOODBYE: watchdog_hear_status(peers, tie, message); break;
    default: break;
    }
    if (message->type == MESSAGE_GOODBYE) connection_acknowledge(&tie->connection);
    if (message->type == MESSAGE_ANSWER) tie->owes_answer = false;
    if (message->type == MESSAGE_QUERY && !tie->told_last_words)
        send_status(peers, tie, MESSAGE_ANSWER);
}

static void explain_ending(struct bootstrap *peers, const struct tie *tie) {
    const struct connection *connection = &tie->connection;
    struct sighting *sighting = &peers->sightings[tie->peer];
    bool is_neighbour = tie->purpose == PURPOSE_NEIGHBOUR, is_ring = tie->purpose == PURPOSE_RING;
    if (sighting->presence == LEFT) return;
    if (connection->end_result == COMM_ERROR_SYSTEM) {
        if (is_neighbour || connection->was_open)
            failure_raise(peers->owner.failure,
                          error_set(COMM_ERROR_SYSTEM, "%s", connection->reason));
        return;
    }
    if (!is_neighbour && !connection->was_open) {
        /* Had it died, its neighbours would say so. */
        if (is_ring || connection->end_result == COMM_ERROR_REMOTE) sighting->presence = GONE;
        return;
    }
    /* A rank that leaves while it dials does not know that it owes a goodbye. */
    if (!is_neighbour && !(is_ring && (tie->is_outgoing || tie->has_spoken))) return;
    if (connection->end_result == COMM_ERROR_REMOTE)
        error_format("rank %d died, or exited without destroying the communicator (%s)", tie->peer,
                     connection->reason);
    else if (connection->was_open)
        error_format("rank %d is lost: its host has not answered for over %.0f s "
                     "(COMM_OUTAGE_LIMIT; %s)",
                     tie->peer, peers->owner.settings->outage_limit_ms / 1e3, connection->reason);
    else
        error_format("rank %d cannot reach rank %d (%s). " INTERFACE_ADVICE, peers->rank, tie->peer,
                     connection->reason);
    note_loss(peers,
              connection->end_result == COMM_ERROR_REMOTE ? COMM_ERROR_REMOTE : COMM_ERROR_TIMEOUT,
              tie->peer);
}

/* True if a dial to mend the ring found nobody. */
static bool step_ties(struct bootstrap *peers, int64_t now_ms) {
    bool ring_is_open = false;
    for (struct tie *tie = peers->ties; tie; tie = tie->next) {
        struct message message;
        while (connection_receive(&tie->connection, &peers->member.poller, &message))
            control_hear(peers, tie, &message);
    }
    for (struct tie **place = &peers->ties, *tie; (tie = *place);) {
        redial_tie(peers, tie, now_ms);
        if (tie->connection.state == CONNECTION_ENDED && !tie->is_finished) {
            tie->is_finished = true;
            explain_ending(peers, tie);
            ring_is_open |=
                tie->purpose == PURPOSE_RING && peers->sightings[tie->peer].presence == GONE;
        }
        bool has_expired =
            tie->purpose == PURPOSE_PROBE && tie->is_outgoing && now_ms >= tie->expires_ms;
        if (tie->purpose != PURPOSE_NEIGHBOUR && (tie->is_finished || has_expired))
            remove_tie(place);
        else
            place = &tie->next;
    }
    return ring_is_open;
}

/* Puts a failure that was raised outside this thread into words for the other ranks. */
static void take_up_failure(struct bootstrap *peers, int64_t now_ms) {
    const struct failure *failure = peers->owner.failure;
    comm_result_t result = failure_result(failure);
    peers->failed_ms = now_ms;
    if (peers->finding.result && strstr(failure->message, peers->finding.text) == failure->message)
        return;
    if (result == COMM_ERROR_ABORTED) {
        /* Some programs end by aborting, so it counts as an exit does. */
        error_format("rank %d %s the communicator", peers->rank,
                     peers->is_revoked ? "revoked" : "aborted");
        note_loss(peers, peers->is_revoked ? COMM_ERROR_ABORTED : COMM_ERROR_REMOTE, peers->rank);
        peers->finding.result = COMM_SUCCESS;
        return;
    }
    error_format("rank %d failed: %s", peers->rank, failure->message);
    bool is_shared = result == COMM_ERROR_USAGE || result == COMM_ERROR_TIMEOUT;
    peers->finding = pending_notice(is_shared ? result : COMM_ERROR_REMOTE, peers->rank);
    causes_note(peers, peers->finding.text, NO_RANK);
}

/* After a failure, running operations wait for the abort word, and so hold their streams. */
static void release_or_hold_streams(struct bootstrap *peers, int64_t now_ms) {
    struct journal *journal = peers->owner.journal;
    int64_t delay_ms = peers->skips_release_delay ? 0 : peers->owner.settings->release_delay_ms;
    if (now_ms >= peers->failed_ms + delay_ms) {
        journal_abort(journal);
    } else if (delay_ms == SETTING_FOREVER_MS && !peers->has_reported_hold &&
               failure_result(peers->owner.failure) != COMM_ERROR_ABORTED &&
               !journal_load(&journal->abort) && journal_is_blocked(journal)) {
        peers->has_reported_hold = true;
        log_warn(peers->rank, "holding the stream of the failed operation, so that nothing uses "
                              "its output, until the communicator is aborted, revoked, shrunk or "
                              "destroyed. COMM_RELEASE_DELAY can limit the wait.");
    }
}

static void spread_news(struct bootstrap *peers, int64_t now_ms) {
    if (!peers->failed_ms && control_has_failed(peers)) take_up_failure(peers, now_ms);
    causes_tell(peers);
    for (struct tie *tie = peers->ties; tie; tie = tie->next) {
        if (peers->loss.result && !tie->told_loss) {
            tie->told_loss = true;
            connection_send(&tie->connection, MESSAGE_LOSS, &peers->loss);
        }
        if (tie->told_last_words || (!peers->failed_ms && peers->leave_by_ms == NEVER)) continue;
        tie->told_last_words = true;
        if (!peers->failed_ms)
            send_status(peers, tie, MESSAGE_GOODBYE);
        else if (peers->finding.result)
            connection_send(&tie->connection, MESSAGE_FAILURE, &peers->finding);
    }
    if (!peers->failed_ms) return;
    pthread_cond_broadcast(&peers->changed);
    release_or_hold_streams(peers, now_ms);
}

/* Neighbours that have yet to connect are waited for, or a failure in init would reach them only as
 * a refused connection. */
static bool has_said_all(const struct bootstrap *peers) {
    for (const struct tie *tie = peers->ties; tie; tie = tie->next)
        if ((tie->purpose == PURPOSE_NEIGHBOUR || tie->connection.was_open) &&
            peers->sightings[tie->peer].presence != LEFT &&
            !connection_is_flushed(&tie->connection))
            return false;
    return true;
}

static int tick_interval_ms(const struct bootstrap *peers, int64_t now_ms) {
    enum { IDLE_AFTER_MS = 1000 };
    return now_ms < peers->watchdog.busy_ms + IDLE_AFTER_MS || peers->gather.is_running ||
                   peers->loss.result || peers->failed_ms
               ? TICK_MS
               : IDLE_TICK_MS;
}

static void watch(struct bootstrap *peers, int64_t until_ms) {
    struct poller *poller = &peers->member.poller;
    listener_watch(peers->listener, poller);
    for (const struct tie *tie = peers->ties; tie; tie = tie->next) {
        connection_watch(&tie->connection, poller);
        if (tie->connection.state == CONNECTION_BROKEN)
            poller_wake_at(poller, redial_due_ms(peers, tie));
    }
    handover_watch(peers, poller);
    errands_watch(peers, poller);
    poller_wake_at(poller, until_ms);
}

static void act(struct bootstrap *peers) {
    int64_t now_ms = system_now_ms();
    bool is_leaving = peers->leave_by_ms != NEVER;
    bool is_tick = now_ms >= loop_next_beat(peers->ticked_ms, tick_interval_ms(peers, now_ms));
    comm_result_t result = listener_step(peers->listener, &peers->member.poller);
    if (result != COMM_SUCCESS && !is_leaving) failure_raise(peers->owner.failure, result);
    bool ring_is_open = step_ties(peers, now_ms);
    handover_step(peers);
    errands_step(peers, now_ms);
    if (!is_leaving && !control_has_failed(peers)) {
        gather_step(peers);
        if (is_tick || ring_is_open) mend_ring(peers);
        if (is_tick) watchdog_tick(peers, now_ms);
        stall_step(peers, now_ms);
    }
    spread_news(peers, now_ms);
    if (is_tick) peers->ticked_ms = now_ms;
    peers->has_ended = is_leaving && (now_ms >= peers->leave_by_ms || has_said_all(peers));
    if (peers->has_ended)
        pthread_cond_broadcast(&peers->changed);
    else
        watch(peers, is_leaving
                         ? now_ms + 2
                         : loop_next_beat(peers->ticked_ms, tick_interval_ms(peers, now_ms)));
}

static void step(void *context) {
    struct bootstrap *peers = context;
    pthread_mutex_lock(&peers->lock);
    log_speak_for(peers->owner.failure->roster);
    if (!peers->has_ended) act(peers);
    log_speak_for(NULL);
    pthread_mutex_unlock(&peers->lock);
}

struct bootstrap *control_next_in_process(const struct loop_member *member,
                                          const struct bootstrap *previous) {
    member = previous ? previous->member.next : loop_members(member);
    while (member && member->step != step) member = member->next;
    return member ? member->context : NULL;
}

comm_result_t control_start(struct bootstrap *peers, const struct endpoint neighbours[RANK_BITS]) {
    for (int level = 0; level < peers->levels; level++) {
        peers->endpoints[peers->ahead[level]->peer] = neighbours[level];
        dial_tie(peers, peers->ahead[level]);
    }
    COMM_TRY(desk_acquire());
    peers->has_desk = peers->has_started = true;
    peers->member.step = step;
    peers->member.context = peers;
    return loop_join(&peers->member, LOOP_CONTROL);
}

void control_wake(struct bootstrap *peers) { loop_wake(&peers->member); }
