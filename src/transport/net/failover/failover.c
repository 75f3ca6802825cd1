#include "transport/net/failover/failover.h"

#include "base/log.h"
#include "base/system.h"
#include "control/socket/outage.h"
#include "transport/net/failover/failed_paths.h"
#include "transport/net/failover/failover_ops.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    /* A link's first socket has its channel for a tag, and later ones have this bit too. */
    FAILOVER_TAG = 1 << 30,
    BUSY_MS = 2, /* Steps are this far apart while a link connects or sends again. */
    RETRY_MS = 50,
    /* These bound the pause between tries to return to the usual path. It may grow to the last
     * after a return that has halted the link in vain, as a NIC may be up and lead nowhere. */
    FIRST_RETURN_MS = 1000,
    LONGEST_RETURN_MS = 4000,
    LONGEST_COSTLY_RETURN_MS = 60 * 1000,
    /* A dead path shows sooner than this, so a longer wait is for a peer that is stopped or late.
     */
    SLOW_PEER_MS = 8000,
};

static struct bootstrap *peers_of(const struct proxy_connection *connection) {
    return connection->context->owner.peers;
}
static uint32_t tag_of(const struct proxy_connection *connection) {
    return FAILOVER_TAG | connection->link.channel;
}
static const struct failover_ops *ops_of(const struct proxy_connection *connection) {
    return connection->context->failover_ops;
}

static void name_path(const struct proxy_connection *connection, int socket,
                      char name[BOOTSTRAP_PATH_NAME_BYTES]) {
    ops_of(connection)->name_path(&connection->context->backend, &connection->ring, socket, name);
}

static bool has_new_socket(const struct failover *failover) {
    return failover->phase >= FAILOVER_AWAITING_READY &&
           failover->phase <= FAILOVER_AWAITING_OFFSET;
}

void failover_cancel(struct failover *failover) {
    if (has_new_socket(failover)) socket_reset(&failover->socket);
    failover->phase = FAILOVER_IDLE;
}

static void enter_phase(struct failover *failover, enum failover_phase phase, int64_t now_ms) {
    failover->phase = phase;
    failover->phase_ms = now_ms;
    failover->message_bytes = 0;
}

/* ---- The handshake on the new socket ---- */

static comm_result_t send_message(struct failover *failover, uint64_t message) {
    return socket_send_whole(failover->socket, &message, sizeof message)
               ? COMM_SUCCESS
               : error_set(COMM_ERROR_TIMEOUT, "a new connection broke");
}

static comm_result_t receive_message(struct failover *failover) {
    int error = socket_receive_whole(failover->socket, &failover->message, sizeof failover->message,
                                     &failover->message_bytes);
    if (!error || error == EAGAIN) return error ? COMM_IN_PROGRESS : COMM_SUCCESS;
    failover->was_reset = error == ECONNRESET || error == ECONNABORTED;
    return error_set(COMM_ERROR_TIMEOUT, "a new connection broke");
}

/* Without this, every other link on the old path would pause to find it dead. */
static void move_other_links(struct failover *failover, unsigned attempt, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    char path[BOOTSTRAP_PATH_NAME_BYTES];
    name_path(connection, failover->socket, path);
    if (attempt > 0 && strcmp(path, connection->path_name) != 0) {
        failed_paths_add(connection->path_name, now_ms);
        event_loop_wake(connection->context->failover_member);
    }
    if (!connection->link.sending) memcpy(connection->path_name, path, sizeof path);
}

static void reopen(struct failover *failover, unsigned attempt, uint64_t resume_offset,
                   int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    if (ops_of(connection)->paths_are_end_to_end) move_other_links(failover, attempt, now_ms);
    enter_phase(failover, FAILOVER_CONNECTING, now_ms);
    proxy_connection_reopen(connection, failover->socket, attempt, resume_offset);
}

/* ---- The receiving end ---- */

static comm_result_t take_sockets(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    int socket, first;
    COMM_TRY(bootstrap_take_socket(peers_of(connection), connection->link.peer, tag_of(connection),
                                   false, &socket));
    /* A first connect that is cut in its handshake leaves a dead socket here, and comes again. */
    while (connection->done == 0 &&
           bootstrap_take_socket(peers_of(connection), connection->link.peer,
                                 connection->link.channel, false, &first) == COMM_SUCCESS &&
           first >= 0)
        proxy_connection_replace_socket(connection, first);
    if (socket < 0) return COMM_SUCCESS;
    failover_cancel(failover);
    failover->socket = socket;
    socket_watch_host(socket);
    enter_phase(failover, FAILOVER_AWAITING_ATTEMPT, now_ms);
    return send_message(failover, 0);
}

static comm_result_t answer_handshake(struct failover *failover, uint32_t socket_count,
                                      int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    if (socket_count != failover->sockets_seen) {
        failover->sockets_seen = socket_count;
        COMM_TRY(take_sockets(failover, now_ms));
    }
    if (failover->phase != FAILOVER_AWAITING_ATTEMPT) return COMM_SUCCESS;
    COMM_TRY(receive_message(failover));
    uint64_t resume_offset = proxy_connection_halt(connection);
    COMM_TRY(send_message(failover, resume_offset));
    reopen(failover, failover->message, resume_offset, now_ms);
    return COMM_SUCCESS;
}

static void step_receiver(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    uint32_t socket_count =
        bootstrap_socket_event_count(peers_of(connection), connection->link.peer);
    if (failover->phase == FAILOVER_IDLE && socket_count == failover->sockets_seen) return;
    proxy_connection_lock(connection);
    proxy_connection_progress_setup(connection);
    if (connection->state != PROXY_AWAITING_SOCKET && connection->state != PROXY_FAILED) {
        comm_result_t result = answer_handshake(failover, socket_count, now_ms);
        proxy_connection_progress_setup(connection);
        if ((result != COMM_SUCCESS && result != COMM_IN_PROGRESS) ||
            (failover->phase == FAILOVER_CONNECTING &&
             connection->state != PROXY_EXCHANGING_ADDRESSES))
            failover_cancel(failover);
    }
    if (connection->state == PROXY_FAILED) failover_cancel(failover);
    proxy_connection_unlock(connection);
    if (connection->wants_data) proxy_scheduler_request(failover->scheduler, connection);
}

/* ---- The sending end: its messages to the user ---- */

static void report_recovery(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    const char *transport = connection->context->backend.table->name;
    int rank = connection->context->owner.rank, peer = connection->link.peer;
    char path[BOOTSTRAP_PATH_NAME_BYTES];
    name_path(connection, connection->ring.socket, path);
    bool has_moved = strcmp(path, connection->path_name) != 0;
    if (!failover->is_returning && failed_paths_is_new_event(connection->path_name, false, now_ms))
        log_warn(rank, "the %s link to rank %d broke (%s: %s), and goes on by %s after %.1f s",
                 transport, peer, connection->path_name, failover->cause, path,
                 (now_ms - failover->outage_ms) / 1e3);
    else if (failover->is_returning && has_moved && !failover->is_on_spare &&
             connection->done > 0 && failed_paths_is_new_event(path, true, now_ms))
        log_warn(rank, "the %s link to rank %d has returned to %s", transport, peer, path);
    memcpy(connection->path_name, path, sizeof path);
    failover->outage_ms = failover->reconnections = 0;
    *failover->cause = '\0';
    failover->is_returning = false;
}

static comm_result_t explain_outage(const struct failover *failover, int64_t now_ms) {
    const struct proxy_connection *connection = failover->connection;
    double seconds = (now_ms - failover->outage_ms) / 1e3;
    if (failover->reconnections > 1)
        return error_set(COMM_ERROR_REMOTE,
                         "for %.0f s, the path (%s) has passed small packets and no large ones. "
                         "Check that every switch and router on it allows the MTU of the hosts",
                         seconds, connection->path_name);
    return error_set(
        COMM_ERROR_REMOTE,
        "no way was found in %.0f s (COMM_OUTAGE_LIMIT). At first, by %s: %s. At last: %s", seconds,
        connection->path_name, failover->cause, error_message());
}

/* ---- The sending end: its decisions ---- */

static bool must_reconnect(struct failover *failover) {
    struct proxy_connection *connection = failover->connection;
    return !failover->has_run || proxy_connection_has_unsent(connection) ||
           proxy_connection_has_unacknowledged(connection);
}

static bool is_past_limit(const struct failover *failover, int64_t now_ms) {
    const struct proxy_connection *connection = failover->connection;
    int64_t limit_ms = outage_patience_ms(connection->context->owner.settings->outage_limit_ms);
    int64_t began_ms = failover->outage_ms;
    return began_ms && now_ms + BOOTSTRAP_TRY_MS >= deadline_after(began_ms, limit_ms);
}

/* Gives the link up if that attempt was its last, with the pending message as the reason. */
static void prepare_next_attempt(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    failover_cancel(failover);
    failover->attempt++;
    failover->due_ms = now_ms + RETRY_MS;
    if (!(failover->was_last_try || failover->reconnections > 1) ||
        !is_past_limit(failover, now_ms))
        return;
    if (must_reconnect(failover))
        proxy_connection_fail(connection, explain_outage(failover, now_ms));
    else
        failover->is_dormant = true;
}

/* The connection has halted, and the pending message says why. */
static void begin_failover(struct failover *failover, bool suspects_path, int64_t silent_ms,
                           int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    failover->faults_seen = connection->fault_count;
    if (failover->outage_ms) {
        if (!*failover->cause) { /* The link failed to return to its usual path. */
            snprintf(failover->cause, sizeof failover->cause, "%s", error_message());
            failover->return_pause_ms =
                MIN(2 * failover->return_pause_ms, LONGEST_COSTLY_RETURN_MS);
        }
        prepare_next_attempt(failover, now_ms);
        return;
    }
    snprintf(failover->cause, sizeof failover->cause, "%s", error_message());
    failover_cancel(failover);
    failover->outage_ms = now_ms - silent_ms;
    failover->attempt += suspects_path;
    failover->due_ms = now_ms;
    failover->return_pause_ms = FIRST_RETURN_MS;
}

static void note_running(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    failover->is_on_spare =
        !ops_of(connection)
             ->is_on_usual_path(&connection->context->backend, &connection->link, failover->attempt,
                                connection->ring.socket);
    if (!failover->is_on_spare) failover->attempt = 0;
    failover->return_pause_ms = MAX(failover->return_pause_ms, FIRST_RETURN_MS);
    failover->due_ms = now_ms + (failover->is_on_spare ? failover->return_pause_ms : 0);
    failover->reconnections += failover->has_run || failover->outage_ms;
    failover->has_run = true;
    failover->path_trusted_ms = now_ms;
}

static void check_health(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    int64_t silent_ms = 0;
    enum link_health health =
        ops_of(connection)->check_health(connection->transport_link, &silent_ms);
    if (health == LINK_HEALTHY && failover->outage_ms) report_recovery(failover, now_ms);
    if (health == LINK_HEALTHY && !proxy_connection_has_unacknowledged(connection))
        failover->checked_done = connection->done;
    if (health < LINK_RESET) return;
    proxy_connection_halt(connection);
    begin_failover(failover, health == LINK_SILENT, silent_ms, now_ms);
}

/* A link that still runs either returns to its usual path (0) or leaves it (1). */
static unsigned attempt_by_choice(const struct failover *failover) {
    return !failover->is_on_spare;
}

static comm_result_t start_connect(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    bool is_running = connection->state == PROXY_RUNNING,
         is_return = is_running && failover->is_on_spare;
    const struct backend *backend = &connection->context->backend;
    if (is_return && ops_of(connection)->usual_device_is_up &&
        !ops_of(connection)->usual_device_is_up(backend, &connection->link))
        return error_set(COMM_ERROR_TIMEOUT, "its NIC is down");
    if (failover->is_dormant) failover->outage_ms = now_ms;
    failover->is_dormant = false;
    failover->was_last_try = is_past_limit(failover, now_ms);
    enter_phase(failover, FAILOVER_OPENING_SOCKET, now_ms);
    failover->path_trusted_ms = now_ms;
    unsigned attempt = is_running ? attempt_by_choice(failover) : failover->attempt;
    int path = failover->was_last_try
                   ? BOOTSTRAP_ANY_PATH
                   : backend_pick_socket_path(backend, &connection->link, attempt);
    failover->takes_any_path = path == BOOTSTRAP_ANY_PATH;
    return bootstrap_try_path(peers_of(connection), connection->link.peer, tag_of(connection),
                              path);
}

static bool wants_another_path(const struct failover *failover) {
    const struct proxy_connection *connection = failover->connection;
    return failover->is_on_spare ||
           (failover->has_run &&
            failed_paths_failed_after(connection->path_name, failover->path_trusted_ms));
}

static bool wants_to_connect(struct failover *failover) {
    struct proxy_connection *connection = failover->connection;
    if (connection->state == PROXY_RUNNING)
        return wants_another_path(failover) && !failover->outage_ms;
    return connection->state == PROXY_HALTED && (!failover->is_dormant || must_reconnect(failover));
}

static comm_result_t lead_handshake(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    if (failover->phase == FAILOVER_IDLE && now_ms >= failover->due_ms &&
        wants_to_connect(failover))
        COMM_TRY(start_connect(failover, now_ms));
    if (failover->phase == FAILOVER_OPENING_SOCKET) {
        COMM_TRY(bootstrap_take_socket(peers_of(connection), connection->link.peer,
                                       tag_of(connection), true, &failover->socket));
        if (failover->socket < 0) return COMM_IN_PROGRESS;
        socket_watch_host(failover->socket);
        enter_phase(failover, FAILOVER_AWAITING_READY, now_ms);
    }
    if (failover->phase == FAILOVER_AWAITING_READY) {
        COMM_TRY(receive_message(failover));
        if (connection->state == PROXY_RUNNING) {
            failover->attempt = attempt_by_choice(failover);
            failover->outage_ms = now_ms;
            failover->is_returning = failover->is_on_spare;
            if (!failover->is_returning)
                snprintf(failover->cause, sizeof failover->cause,
                         "another link has had to leave it");
        }
        proxy_connection_halt(connection);
        enter_phase(failover, FAILOVER_AWAITING_OFFSET, now_ms);
        COMM_TRY(send_message(failover, failover->attempt));
    }
    if (failover->phase != FAILOVER_AWAITING_OFFSET) return COMM_SUCCESS;
    COMM_TRY(receive_message(failover));
    reopen(failover, failover->attempt, failover->message, now_ms);
    return COMM_SUCCESS;
}

/* The peer's port refuses connections. Whether the peer died is for the control plane to say. If it
 * has left in order, it had all that it wanted. */
static void handle_refusal(struct failover *failover) {
    struct proxy_connection *connection = failover->connection;
    failover_cancel(failover);
    failover->is_dormant = true;
    if (connection->transport_link) {
        ops_of(connection)->abandon(connection->transport_link);
        proxy_connection_progress(connection);
    }
    failover->has_run = true; /* Only data that is left over is a reason to connect now. */
    if (must_reconnect(failover))
        proxy_connection_fail(
            connection, error_set(COMM_ERROR_REMOTE, "it closed before receiving everything"));
}

static void handle_failed_attempt(struct failover *failover, comm_result_t result, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    if (connection->state == PROXY_RUNNING) {
        failover_cancel(failover);
        if (failover->return_pause_ms < LONGEST_RETURN_MS) failover->return_pause_ms *= 2;
        failover->due_ms = now_ms + failover->return_pause_ms;
    } else if (result == COMM_ERROR_REMOTE && failover->phase == FAILOVER_OPENING_SOCKET &&
               failover->takes_any_path) {
        handle_refusal(failover);
    } else if (result == COMM_ERROR_SYSTEM) {
        proxy_connection_fail(connection, result);
    } else {
        if (failover->takes_any_path && failover->phase == FAILOVER_OPENING_SOCKET)
            failover->reconnections = 0;
        /* The path worked until this reset, and the link was only waiting for a late receiver. */
        if (failover->phase == FAILOVER_AWAITING_READY && failover->was_reset)
            failover->outage_ms = now_ms;
        prepare_next_attempt(failover, now_ms);
    }
}

static void progress_sender(struct failover *failover, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    if (failover->outage_ms && failover->phase != FAILOVER_IDLE &&
        failover->phase != FAILOVER_CONNECTING && now_ms >= failover->phase_ms + SLOW_PEER_MS)
        failover->outage_ms = now_ms;
    comm_result_t result = lead_handshake(failover, now_ms);
    if (result != COMM_SUCCESS && result != COMM_IN_PROGRESS)
        handle_failed_attempt(failover, result, now_ms);
    proxy_connection_progress_setup(connection);
    if (connection->state == PROXY_RUNNING &&
        (failover->phase == FAILOVER_CONNECTING || !failover->has_run)) {
        failover_cancel(failover);
        note_running(failover, now_ms);
    }
    if (connection->state == PROXY_RUNNING) check_health(failover, now_ms);
    if (connection->state == PROXY_HALTED && failover->faults_seen != connection->fault_count) {
        int64_t silent_ms = 0;
        bool blames_path = ops_of(connection)->errors_blame_path;
        if (blames_path && connection->transport_link)
            ops_of(connection)->check_health(connection->transport_link, &silent_ms);
        error_format("%s", connection->error_text);
        begin_failover(failover, blames_path, silent_ms, now_ms);
    }
    if (connection->state == PROXY_FAILED) failover_cancel(failover);
}

static void step_sender(struct failover *failover, struct poller *poller, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    if (connection->state == PROXY_RUNNING && failover->has_run &&
        failover->phase == FAILOVER_IDLE && !wants_another_path(failover) && !failover->outage_ms &&
        failover->checked_done == connection->done && !proxy_connection_has_unsent(connection))
        return;
    proxy_connection_lock(connection);
    progress_sender(failover, now_ms);
    if (failover->phase == FAILOVER_IDLE && wants_to_connect(failover))
        poller_wake_at(poller, failover->due_ms);
    if (connection->state == PROXY_RUNNING && failover->outage_ms)
        poller_wake_at(poller, now_ms + BUSY_MS);
    proxy_connection_unlock(connection);
}

void failover_step(struct failover *failover, struct poller *poller, int64_t now_ms) {
    struct proxy_connection *connection = failover->connection;
    if (connection->link.sending)
        step_sender(failover, poller, now_ms);
    else
        step_receiver(failover, now_ms);
    if (has_new_socket(failover)) poller_watch(poller, failover->socket, POLLIN);
    if (failover->phase == FAILOVER_CONNECTING) poller_wake_at(poller, now_ms + BUSY_MS);
}
