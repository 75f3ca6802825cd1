/* The control thread and its links: who is there, and spreading the word when one is not. */
#include "bootstrap/control.h"
#include "core/system.h"
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>

static struct link *add_link(struct bootstrap *peers, int peer, enum purpose purpose, bool dialed) {
    struct link *link;
    if (SYSTEM_ALLOCATE(link, 1) != COMM_SUCCESS) return NULL;
    *link = (struct link){.next = peers->links, .peer = peer, .purpose = purpose, .dialed = dialed};
    return peers->links = link;
}

static void remove_link(struct link **place) {
    struct link *link = *place;
    *place = link->next;
    channel_close(&link->channel);
    buffer_free(&link->blocks);
    free(link);
}

void control_free_links(struct bootstrap *peers) {
    while (peers->links) remove_link(&peers->links);
}

comm_result_t control_create_links(struct bootstrap *peers) {
    int rank = peers->rank, nranks = peers->nranks;
    for (int level = 0; level < peers->levels; level++) {
        int distance = 1 << level;
        peers->ahead[level] = add_link(peers, (rank + distance) % nranks, PURPOSE_NEIGHBOUR, true);
        peers->behind[level] =
            add_link(peers, (rank + nranks - distance) % nranks, PURPOSE_NEIGHBOUR, false);
        if (!peers->ahead[level] || !peers->behind[level]) return COMM_ERROR_SYSTEM;
    }
    return COMM_SUCCESS;
}

static struct channel *channel_for(struct bootstrap *peers, const struct greeting *greeting) {
    struct link *link = NULL;
    if (greeting->purpose == PURPOSE_VERDICT) return peers->has_thread ? NULL : &peers->call_back;
    if (greeting->purpose == PURPOSE_NEIGHBOUR && greeting->tag < (uint64_t)peers->levels)
        link = peers->behind[greeting->tag];
    if (greeting->purpose == PURPOSE_RING || greeting->purpose == PURPOSE_PROBE) {
        link = add_link(peers, greeting->rank, greeting->purpose, false);
        if (!link) failure_raise(peers->owner.failure, COMM_ERROR_SYSTEM);
    }
    return link && link->peer == greeting->rank ? &link->channel : NULL;
}

void control_admit(void *context, int socket, const struct greeting *greeting) {
    struct bootstrap *peers = context;
    bool is_rank = greeting->rank >= 0 && greeting->rank < peers->nranks;
    if (is_rank &&
        (greeting->purpose == PURPOSE_SOCKET || greeting->purpose == PURPOSE_DESCRIPTOR)) {
        handover_admit(peers, socket, greeting);
        return;
    }
    struct channel *channel = is_rank ? channel_for(peers, greeting) : NULL;
    if (channel && channel->state == CHANNEL_UNUSED)
        channel_adopt(channel, socket);
    else
        socket_close(&socket);
}

/* Finds a link that is not over, or dials one. Only a probe will do with a probe. */
static struct link *link_to(struct bootstrap *peers, int peer, enum purpose purpose) {
    for (struct link *link = peers->links; link; link = link->next)
        if (link->peer == peer && !link->is_finished &&
            (link->purpose != PURPOSE_PROBE || (purpose == PURPOSE_PROBE && link->dialed)))
            return link;
    struct link *link = peers->knows_contacts ? add_link(peers, peer, purpose, true) : NULL;
    if (!link) return NULL;
    channel_dial(&link->channel, &peers->contacts[peer], peers->secret,
                 (struct greeting){.purpose = purpose, .rank = peers->rank});
    control_query(peers, link);
    return link;
}

struct link *control_reach(struct bootstrap *peers, int peer, int64_t until_ms) {
    if (peer == peers->rank || peers->sightings[peer].presence != PRESENT) return NULL;
    struct link *link = link_to(peers, peer, PURPOSE_PROBE);
    if (link) link->expires_ms = MAX(link->expires_ms, until_ms);
    return link;
}

int control_next_present(const struct bootstrap *peers, int direction) {
    int rank = peers->rank;
    do rank = (rank + direction + peers->nranks) % peers->nranks;
    while (rank != peers->rank && peers->sightings[rank].presence != PRESENT);
    return rank;
}

static void mend_ring(struct bootstrap *peers) {
    int next = control_next_present(peers, 1);
    if (next != peers->rank && !peers->loss.result) link_to(peers, next, PURPOSE_RING);
}

static void send_status(struct bootstrap *peers, struct link *link, enum message_type type) {
    struct status status;
    watchdog_fill_status(peers, &status);
    link->told_sequence = peers->watchdog.latest.sequence;
    channel_send(&link->channel, type, &status);
}

/* One query at a time, so that nothing piles up in front of a stopped rank. */
void control_query(struct bootstrap *peers, struct link *link) {
    if (!link || link->owes_answer) return;
    link->owes_answer = true;
    send_status(peers, link, MESSAGE_QUERY);
}

void control_flood(struct bootstrap *peers, enum message_type type, const void *body) {
    for (struct link *link = peers->links; link; link = link->next)
        if (link->purpose != PURPOSE_PROBE) channel_send(&link->channel, type, body);
}

static struct notice pending_notice(comm_result_t result, int rank) {
    struct notice notice = {result, rank, ""};
    snprintf(notice.text, sizeof notice.text, "%s", error_message());
    return notice;
}

void control_fail(struct bootstrap *peers, comm_result_t result) {
    if (control_has_failed(peers)) return;
    peers->finding = pending_notice(result, peers->rank);
    failure_raise(peers->owner.failure, result);
}

static void note_loss(struct bootstrap *peers, struct notice loss) {
    if (peers->loss.result) return;
    peers->loss = loss;
    peers->loss_ms = system_now_ms();
}

void control_hear(struct bootstrap *peers, struct link *link, const struct message *message) {
    link->has_spoken = true;
    switch (message->type) {
    case MESSAGE_GATHER: gather_hear(peers, link, message); break;
    case MESSAGE_CLAIM: stall_hear_claim(peers, &message->claim); break;
    case MESSAGE_LOSS: note_loss(peers, message->notice); break;
    case MESSAGE_FAILURE:
        control_fail(peers, error_set(message->notice.result, "%s", message->notice.text));
        break;
    case MESSAGE_QUERY:
    case MESSAGE_ANSWER:
    case MESSAGE_GOODBYE: watchdog_hear_status(peers, link, message); break;
    default: break;
    }
    if (message->type == MESSAGE_ANSWER) link->owes_answer = false;
    if (message->type == MESSAGE_QUERY && !link->told_last_words)
        send_status(peers, link, MESSAGE_ANSWER);
}

static void explain_ending(struct bootstrap *peers, const struct link *link) {
    const struct channel *channel = &link->channel;
    struct sighting *sighting = &peers->sightings[link->peer];
    bool is_neighbour = link->purpose == PURPOSE_NEIGHBOUR, is_ring = link->purpose == PURPOSE_RING;
    if (sighting->presence == LEFT) return;
    if (channel->ending == COMM_ERROR_SYSTEM) {
        if (is_neighbour || channel->was_open)
            failure_raise(peers->owner.failure,
                          error_set(COMM_ERROR_SYSTEM, "%s", channel->reason));
        return;
    }
    if (!is_neighbour && !channel->was_open) {
        /* Had it died, its neighbours would say so. */
        if (is_ring || channel->ending == COMM_ERROR_REMOTE) sighting->presence = GONE;
        return;
    }
    /* A rank that leaves while it dials does not know that it owes a goodbye. */
    if (!is_neighbour && !(is_ring && (link->dialed || link->has_spoken))) return;
    if (channel->ending == COMM_ERROR_REMOTE)
        error_format("rank %d died, or exited without destroying the communicator (%s)", link->peer,
                     channel->reason);
    else if (channel->was_open)
        error_format("rank %d is lost: %s", link->peer, channel->reason);
    else
        error_format("rank %d cannot reach rank %d (%s). " INTERFACE_ADVICE, peers->rank,
                     link->peer, channel->reason);
    note_loss(peers, pending_notice(COMM_ERROR_REMOTE, link->peer));
}

/* True if a dial to mend the ring found nobody. */
static bool step_links(struct bootstrap *peers, int64_t now_ms) {
    bool ring_is_open = false;
    for (struct link *link = peers->links; link; link = link->next) {
        struct message message;
        while (channel_receive(&link->channel, &peers->poller, &message))
            control_hear(peers, link, &message);
    }
    for (struct link **place = &peers->links, *link; (link = *place);) {
        if (link->channel.state == CHANNEL_ENDED && !link->is_finished) {
            link->is_finished = true;
            explain_ending(peers, link);
            ring_is_open |=
                link->purpose == PURPOSE_RING && peers->sightings[link->peer].presence == GONE;
        }
        bool has_expired =
            link->purpose == PURPOSE_PROBE && link->dialed && now_ms >= link->expires_ms;
        if (link->purpose != PURPOSE_NEIGHBOUR && (link->is_finished || has_expired))
            remove_link(place);
        else
            place = &link->next;
    }
    return ring_is_open;
}

/* Puts a failure that was raised outside this thread into words for the other ranks. */
static void take_up_failure(struct bootstrap *peers, int64_t now_ms) {
    const struct failure *failure = peers->owner.failure;
    comm_result_t result = failure_result(failure);
    peers->failed_ms = now_ms;
    if (peers->finding.result && strcmp(peers->finding.text, failure->message) == 0) return;
    if (result == COMM_ERROR_ABORTED) {
        /* Some programs end by aborting, so it counts as an exit does. */
        error_format("rank %d aborted the communicator", peers->rank);
        note_loss(peers, pending_notice(COMM_ERROR_REMOTE, peers->rank));
        peers->finding.result = COMM_SUCCESS;
        return;
    }
    error_format("rank %d failed: %s", peers->rank, failure->message);
    bool is_shared = result == COMM_ERROR_USAGE || result == COMM_ERROR_TIMEOUT;
    peers->finding = pending_notice(is_shared ? result : COMM_ERROR_REMOTE, peers->rank);
}

static void spread_news(struct bootstrap *peers, int64_t now_ms) {
    if (!peers->failed_ms && control_has_failed(peers)) take_up_failure(peers, now_ms);
    for (struct link *link = peers->links; link; link = link->next) {
        if (peers->loss.result && !link->told_loss) {
            link->told_loss = true;
            channel_send(&link->channel, MESSAGE_LOSS, &peers->loss);
        }
        if (link->told_last_words || (!peers->failed_ms && peers->leave_by_ms == NEVER)) continue;
        link->told_last_words = true;
        if (!peers->failed_ms)
            send_status(peers, link, MESSAGE_GOODBYE);
        else if (peers->finding.result)
            channel_send(&link->channel, MESSAGE_FAILURE, &peers->finding);
    }
    if (!peers->failed_ms) return;
    pthread_cond_broadcast(&peers->changed);
    if (now_ms >= peers->failed_ms + peers->owner.settings->release_delay_ms)
        __atomic_store_n(&peers->owner.journal->abort, 1, __ATOMIC_RELEASE);
}

/* Neighbours that have yet to connect are waited for, or a failure in init would reach them only as
 * a refused connection. */
static bool has_said_all(const struct bootstrap *peers) {
    for (const struct link *link = peers->links; link; link = link->next)
        if ((link->purpose == PURPOSE_NEIGHBOUR || link->channel.was_open) &&
            !channel_is_flushed(&link->channel))
            return false;
    return true;
}

static void sleep_until(struct bootstrap *peers, int64_t time_ms) {
    struct poller *poller = &peers->poller;
    poller_watch(poller, peers->wakeup, POLLIN);
    listener_watch(peers->listener, poller);
    for (const struct link *link = peers->links; link; link = link->next)
        channel_watch(&link->channel, poller);
    handover_watch(peers, poller);
    poller_wake_at(poller, time_ms);
    pthread_mutex_unlock(&peers->lock);
    poller_wait(poller);
    if (poller_is_ready(poller, peers->wakeup)) eventfd_read(peers->wakeup, &(eventfd_t){0});
    pthread_mutex_lock(&peers->lock);
}

static void *run(void *argument) {
    struct bootstrap *peers = argument;
    pthread_mutex_lock(&peers->lock);
    for (int64_t tick_ms = system_now_ms() + TICK_MS;;) {
        int64_t now_ms = system_now_ms();
        bool is_leaving = peers->leave_by_ms != NEVER, is_tick = now_ms >= tick_ms;
        comm_result_t result = listener_step(peers->listener, &peers->poller);
        if (result != COMM_SUCCESS && !is_leaving) failure_raise(peers->owner.failure, result);
        bool ring_is_open = step_links(peers, now_ms);
        handover_step(peers);
        if (!is_leaving && !control_has_failed(peers)) {
            gather_step(peers);
            if (is_tick || ring_is_open) mend_ring(peers);
            if (is_tick) watchdog_tick(peers, now_ms);
            stall_step(peers, now_ms);
        }
        spread_news(peers, now_ms);
        if (is_leaving && (now_ms >= peers->leave_by_ms || has_said_all(peers))) break;
        if (is_tick) tick_ms = now_ms + TICK_MS;
        sleep_until(peers, is_leaving ? now_ms + 2 : tick_ms);
    }
    pthread_mutex_unlock(&peers->lock);
    return NULL;
}

comm_result_t control_start(struct bootstrap *peers, const struct contact neighbours[RANK_BITS]) {
    for (int level = 0; level < peers->levels; level++)
        channel_dial(&peers->ahead[level]->channel, &neighbours[level], peers->secret,
                     (struct greeting){PURPOSE_NEIGHBOUR, peers->rank, level});
    pthread_mutex_lock(&peers->lock);
    comm_result_t result = system_start_thread(&peers->thread, "comm-control", run, peers);
    peers->has_thread = result == COMM_SUCCESS;
    pthread_mutex_unlock(&peers->lock);
    return result;
}

void control_wake(const struct bootstrap *peers) { eventfd_write(peers->wakeup, 1); }
