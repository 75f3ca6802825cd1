#include "base/log.h"
#include "base/system.h"
#include "control/dial.h"
#include "transport/net/failover/failed_paths.h"
#include "transport/net/proxy/connection.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    HEALING_TAG = 1 << 30, /* beside the channel, which is the tag of the first socket */
    BUSY_MS = 2,           /* between steps, while a link connects or sends again */
    RETRY_MS = 50,
    FIRST_RETURN_MS = 1000,
    LONGEST_RETURN_MS = 4000,
    /* The same after a return that has cost a pause, as a NIC may be up and lead nowhere. */
    LONGEST_COSTLY_RETURN_MS = 60 * 1000,
    /* A dead path shows sooner, so a longer wait is for a peer that is stopped or late. */
    SLOW_PEER_MS = 8000,
};

static struct bootstrap *peers_of(const struct pump *pump) { return pump->all->owner.peers; }
static uint32_t tag_of(const struct pump *pump) { return HEALING_TAG | pump->link.channel; }
static bool is_tcp(const struct pump *pump) { return pump->all->carrier.kind == TRANSPORT_TCP; }

static bool has_new_socket(const struct healing *healing) {
    return healing->phase >= HEALING_AWAITING_READY && healing->phase <= HEALING_AWAITING_MARK;
}

void healing_end(struct healing *healing) {
    if (has_new_socket(healing)) socket_reset(&healing->socket);
    healing->phase = HEALING_IDLE;
}

static void enter(struct healing *healing, int phase, int64_t now_ms) {
    healing->phase = phase;
    healing->phase_ms = now_ms;
    healing->word_bytes = 0;
}

/* ---- Words on the new socket ---- */

static comm_result_t say(struct healing *healing, uint64_t word) {
    return socket_send_whole(healing->socket, &word, sizeof word)
               ? COMM_SUCCESS
               : error_set(COMM_ERROR_TIMEOUT, "a new connection broke");
}

static comm_result_t hear(struct healing *healing) {
    int error = socket_receive_whole(healing->socket, &healing->word, sizeof healing->word,
                                     &healing->word_bytes);
    if (!error || error == EAGAIN) return error ? COMM_IN_PROGRESS : COMM_SUCCESS;
    return error_set(COMM_ERROR_TIMEOUT, "a new connection broke");
}

/* Other links on the old way would each pause to find it dead. This is not for verbs, whose ways
 * name only the port at this end. */
static void warn_other_links(struct pump *pump, unsigned attempt, int64_t now_ms) {
    char way[BOOTSTRAP_PATH_NAME_BYTES];
    bootstrap_name_socket(peers_of(pump), pump->healing.socket, way);
    if (attempt > 0 && strcmp(way, pump->way) != 0) {
        ways_leave(pump->way, now_ms);
        loop_wake(&pump->all->tender.member);
    }
    if (!pump->link.sending) memcpy(pump->way, way, sizeof way);
}

static void reopen(struct pump *pump, unsigned attempt, uint64_t mark, int64_t now_ms) {
    if (is_tcp(pump)) warn_other_links(pump, attempt, now_ms);
    enter(&pump->healing, HEALING_CONNECTING, now_ms);
    pump_reopen(pump, pump->healing.socket, attempt, mark);
}

/* ---- The receiving end ---- */

static comm_result_t take_sockets(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    int socket, first;
    COMM_TRY(bootstrap_take_socket(peers_of(pump), pump->link.peer, tag_of(pump), false, &socket));
    /* A first dial that is cut in its handshake leaves a dead socket here, and comes again. */
    while (pump->done == 0 &&
           bootstrap_take_socket(peers_of(pump), pump->link.peer, pump->link.channel, false,
                                 &first) == COMM_SUCCESS &&
           first >= 0)
        pump_start_over(pump, first);
    if (socket < 0) return COMM_SUCCESS;
    healing_end(healing);
    healing->socket = socket;
    socket_watch_host(socket);
    enter(healing, HEALING_AWAITING_ATTEMPT, now_ms);
    return say(healing, 0);
}

static comm_result_t follow(struct pump *pump, uint32_t news, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    if (news != healing->news) {
        healing->news = news;
        COMM_TRY(take_sockets(pump, now_ms));
    }
    if (healing->phase != HEALING_AWAITING_ATTEMPT) return COMM_SUCCESS;
    COMM_TRY(hear(healing));
    uint64_t mark = pump_halt(pump);
    COMM_TRY(say(healing, mark));
    reopen(pump, healing->word, mark, now_ms);
    return COMM_SUCCESS;
}

static void step_receiver(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    uint32_t news = bootstrap_socket_news(peers_of(pump), pump->link.peer);
    if (healing->phase == HEALING_IDLE && news == healing->news) return;
    pump_lock(pump);
    pump_advance(pump);
    if (pump->state != PUMP_AWAITING_SOCKET && pump->state != PUMP_BROKEN) {
        comm_result_t result = follow(pump, news, now_ms);
        pump_advance(pump);
        if ((result != COMM_SUCCESS && result != COMM_IN_PROGRESS) ||
            (healing->phase == HEALING_CONNECTING && pump->state != PUMP_SWAPPING_ADDRESSES))
            healing_end(healing);
    }
    if (pump->state == PUMP_BROKEN) healing_end(healing);
    pump_unlock(pump);
}

/* ---- The sending end: what it tells ---- */

static void tell_of_recovery(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    const char *transport = pump->all->carrier.table->name;
    int rank = pump->all->owner.rank, peer = pump->link.peer;
    char way[BOOTSTRAP_PATH_NAME_BYTES];
    pump_name_way(pump, way);
    bool has_moved = strcmp(way, pump->way) != 0;
    if (!healing->is_returning && ways_is_new_event(pump->way, false, now_ms))
        log_warn(rank, "the %s link to rank %d broke (%s: %s), and goes on by %s after %.1f s",
                 transport, peer, pump->way, healing->cause, way,
                 (now_ms - healing->troubled_ms) / 1e3);
    else if (healing->is_returning && has_moved && !healing->is_away && pump->done > 0 &&
             ways_is_new_event(way, true, now_ms))
        log_warn(rank, "the %s link to rank %d has returned to %s", transport, peer, way);
    memcpy(pump->way, way, sizeof way);
    healing->troubled_ms = healing->reconnections = 0;
    *healing->cause = '\0';
    healing->is_returning = false;
}

static comm_result_t explain_outage(const struct pump *pump, int64_t now_ms) {
    const struct healing *healing = &pump->healing;
    double seconds = (now_ms - healing->troubled_ms) / 1e3;
    if (healing->reconnections > 1)
        return error_set(COMM_ERROR_REMOTE,
                         "for %.0f s, the path (%s) has passed small packets and no large ones. "
                         "Check that every switch and router on it allows the MTU of the hosts",
                         seconds, pump->way);
    return error_set(
        COMM_ERROR_REMOTE,
        "no way was found in %.0f s (COMM_OUTAGE_LIMIT). At first, by %s: %s. At last: %s", seconds,
        pump->way, healing->cause, error_message());
}

/* ---- The sending end: what it does ---- */

static bool is_needed(struct pump *pump) {
    return !pump->healing.has_run || pump_has_unsent(pump) || pump_owes(pump);
}

static bool is_past_limit(const struct pump *pump, int64_t now_ms) {
    int64_t patience_ms = dial_patience_ms(pump->all->owner.settings->outage_limit_ms);
    int64_t began_ms = pump->healing.troubled_ms;
    return began_ms && now_ms + BOOTSTRAP_TRY_MS >= deadline_after(began_ms, patience_ms);
}

/* Gives the link up if that attempt was its last, with the pending message as the reason. */
static void prepare_next_attempt(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    healing_end(healing);
    healing->attempt++;
    healing->due_ms = now_ms + RETRY_MS;
    if (!(healing->was_last_try || healing->reconnections > 1) || !is_past_limit(pump, now_ms))
        return;
    if (is_needed(pump))
        pump_break(pump, explain_outage(pump, now_ms));
    else
        healing->is_resting = true;
}

/* The pump has halted, and the pending message says why. */
static void begin_healing(struct pump *pump, bool suspects_path, int64_t silent_ms,
                          int64_t now_ms) {
    struct healing *healing = &pump->healing;
    healing->cuts = pump->cuts;
    if (healing->troubled_ms) {
        if (!*healing->cause) { /* a return has failed */
            snprintf(healing->cause, sizeof healing->cause, "%s", error_message());
            healing->return_pause_ms = MIN(2 * healing->return_pause_ms, LONGEST_COSTLY_RETURN_MS);
        }
        prepare_next_attempt(pump, now_ms);
        return;
    }
    snprintf(healing->cause, sizeof healing->cause, "%s", error_message());
    healing_end(healing);
    healing->troubled_ms = now_ms - silent_ms;
    healing->attempt += suspects_path;
    healing->due_ms = now_ms;
    healing->return_pause_ms = FIRST_RETURN_MS;
}

static void note_running(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    healing->is_away = is_tcp(pump) ? !bootstrap_takes_path(peers_of(pump), pump->link.peer,
                                                            pump_path(pump, 0), pump->ring.socket)
                                    : healing->attempt > 0;
    if (!healing->is_away) healing->attempt = 0;
    healing->return_pause_ms = MAX(healing->return_pause_ms, FIRST_RETURN_MS);
    healing->due_ms = now_ms + (healing->is_away ? healing->return_pause_ms : 0);
    healing->reconnections += healing->has_run || healing->troubled_ms;
    healing->has_run = true;
    healing->trusted_ms = now_ms;
}

static void examine(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    int64_t silent_ms = 0;
    enum health health = pump->all->mender->examine(pump->transport_link, &silent_ms);
    if (health == HEALTH_SOUND && healing->troubled_ms) tell_of_recovery(pump, now_ms);
    if (health == HEALTH_SOUND && !pump_owes(pump)) healing->examined = pump->done;
    if (health < HEALTH_RESET) return;
    pump_halt(pump);
    begin_healing(pump, health == HEALTH_SILENT, silent_ms, now_ms);
}

/* The attempt that a link makes while it still runs: back to its usual way, or off it. */
static unsigned attempt_by_choice(const struct healing *healing) { return !healing->is_away; }

static comm_result_t dial(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    bool is_running = pump->state == PUMP_RUNNING, is_return = is_running && healing->is_away;
    if (is_return &&
        !carrier_usual_device_is_up(&pump->all->carrier, &pump->all->owner, &pump->link))
        return error_set(COMM_ERROR_TIMEOUT, "its NIC is down");
    if (healing->is_resting) healing->troubled_ms = now_ms;
    healing->is_resting = false;
    healing->was_last_try = is_past_limit(pump, now_ms);
    enter(healing, HEALING_DIALING, now_ms);
    healing->trusted_ms = now_ms;
    unsigned attempt = is_running ? attempt_by_choice(healing) : healing->attempt;
    int path = healing->was_last_try ? BOOTSTRAP_ANY_PATH : pump_path(pump, attempt);
    healing->dials_any_path = path == BOOTSTRAP_ANY_PATH;
    return bootstrap_dial_path(peers_of(pump), pump->link.peer, tag_of(pump), path);
}

static bool wants_another_way(const struct pump *pump) {
    const struct healing *healing = &pump->healing;
    return healing->is_away ||
           (healing->has_run && ways_was_left_after(pump->way, healing->trusted_ms));
}

static bool wants_to_dial(struct pump *pump) {
    const struct healing *healing = &pump->healing;
    if (pump->state == PUMP_RUNNING) return wants_another_way(pump) && !healing->troubled_ms;
    return pump->state == PUMP_HALTED && (!healing->is_resting || is_needed(pump));
}

static comm_result_t lead(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    if (healing->phase == HEALING_IDLE && now_ms >= healing->due_ms && wants_to_dial(pump))
        COMM_TRY(dial(pump, now_ms));
    if (healing->phase == HEALING_DIALING) {
        COMM_TRY(bootstrap_take_socket(peers_of(pump), pump->link.peer, tag_of(pump), true,
                                       &healing->socket));
        if (healing->socket < 0) return COMM_IN_PROGRESS;
        socket_watch_host(healing->socket);
        enter(healing, HEALING_AWAITING_READY, now_ms);
    }
    if (healing->phase == HEALING_AWAITING_READY) {
        COMM_TRY(hear(healing));
        if (pump->state == PUMP_RUNNING) {
            healing->attempt = attempt_by_choice(healing);
            healing->troubled_ms = now_ms;
            healing->is_returning = healing->is_away;
            if (!healing->is_returning)
                snprintf(healing->cause, sizeof healing->cause, "another link has had to leave it");
        }
        pump_halt(pump);
        enter(healing, HEALING_AWAITING_MARK, now_ms);
        COMM_TRY(say(healing, healing->attempt));
    }
    if (healing->phase != HEALING_AWAITING_MARK) return COMM_SUCCESS;
    COMM_TRY(hear(healing));
    reopen(pump, healing->attempt, healing->word, now_ms);
    return COMM_SUCCESS;
}

/* Whether it died is for the control plane to say. If it has left, it had all that it wanted. */
static void accept_refusal(struct pump *pump) {
    healing_end(&pump->healing);
    pump->healing.is_resting = true;
    if (pump->transport_link) {
        pump->all->mender->forsake(pump->transport_link);
        pump_take_turn(pump);
    }
    if (is_needed(pump))
        pump_break(pump, error_set(COMM_ERROR_REMOTE, "it closed before receiving everything"));
}

static void handle_failed_attempt(struct pump *pump, comm_result_t result, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    if (pump->state == PUMP_RUNNING) {
        healing_end(healing);
        if (healing->return_pause_ms < LONGEST_RETURN_MS) healing->return_pause_ms *= 2;
        healing->due_ms = now_ms + healing->return_pause_ms;
    } else if (result == COMM_ERROR_REMOTE && healing->phase == HEALING_DIALING &&
               healing->dials_any_path) {
        accept_refusal(pump);
    } else if (result == COMM_ERROR_SYSTEM) {
        pump_break(pump, result);
    } else {
        if (healing->dials_any_path && healing->phase == HEALING_DIALING)
            healing->reconnections = 0;
        prepare_next_attempt(pump, now_ms);
    }
}

static void act_as_sender(struct pump *pump, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    if (healing->troubled_ms && healing->phase != HEALING_IDLE &&
        healing->phase != HEALING_CONNECTING && now_ms >= healing->phase_ms + SLOW_PEER_MS)
        healing->troubled_ms = now_ms;
    comm_result_t result = lead(pump, now_ms);
    if (result != COMM_SUCCESS && result != COMM_IN_PROGRESS)
        handle_failed_attempt(pump, result, now_ms);
    pump_advance(pump);
    if (pump->state == PUMP_RUNNING &&
        (healing->phase == HEALING_CONNECTING || !healing->has_run)) {
        healing_end(healing);
        note_running(pump, now_ms);
    }
    if (pump->state == PUMP_RUNNING) examine(pump, now_ms);
    if (pump->state == PUMP_HALTED && healing->cuts != pump->cuts) {
        int64_t silent_ms = 0;
        if (!is_tcp(pump) && pump->transport_link)
            pump->all->mender->examine(pump->transport_link, &silent_ms);
        error_format("%s", pump->error_text);
        begin_healing(pump, !is_tcp(pump), silent_ms, now_ms);
    }
    if (pump->state == PUMP_BROKEN) healing_end(healing);
}

static void step_sender(struct pump *pump, struct poller *poller, int64_t now_ms) {
    struct healing *healing = &pump->healing;
    if (pump->state == PUMP_RUNNING && healing->has_run && healing->phase == HEALING_IDLE &&
        !wants_another_way(pump) && !healing->troubled_ms && healing->examined == pump->done &&
        !pump_has_unsent(pump))
        return;
    pump_lock(pump);
    act_as_sender(pump, now_ms);
    if (healing->phase == HEALING_IDLE && wants_to_dial(pump))
        poller_wake_at(poller, healing->due_ms);
    if (pump->state == PUMP_RUNNING && healing->troubled_ms)
        poller_wake_at(poller, now_ms + BUSY_MS);
    pump_unlock(pump);
}

void healing_step(struct pump *pump, struct poller *poller, int64_t now_ms) {
    const struct healing *healing = &pump->healing;
    if (pump->link.sending)
        step_sender(pump, poller, now_ms);
    else
        step_receiver(pump, now_ms);
    if (has_new_socket(healing)) poller_watch(poller, healing->socket, POLLIN);
    if (healing->phase == HEALING_CONNECTING) poller_wake_at(poller, now_ms + BUSY_MS);
}
