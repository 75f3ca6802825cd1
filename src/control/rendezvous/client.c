/* A rank's side of the rendezvous. It runs in the calling thread. */
#include "base/system.h"
#include "control/control.h"
#include "control/rendezvous/server.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    RESULT_SLACK_MS = 3000, /* the rendezvous times out first, since it knows who is missing */
    MAX_PAUSE_MS = 250,
    PORT_DENIED_MS =
        2000, /* how long a rank 0 that cannot listen tries to be heard by whoever does */
    WITHDRAWAL_MS = 200,
};

enum join_state { JOIN_UNANSWERED, JOIN_HELD, JOIN_AWAITS_CALLBACK };

struct client {
    struct bootstrap *peers;
    struct unique_id *unique_id;
    struct join_request *join;
    struct endpoint *neighbours;
    struct connection connection;
    enum join_state state;
    int64_t started_ms, deadline_ms, retry_ms, pause_ms;
    char last_error[ERROR_MESSAGE_BYTES / 2]; /* what ended the last try */
    int64_t port_denied_ms; /* since when a rank 0 has neither had COMM_ID's port nor been heard
                               there */
    char port_error[ERROR_MESSAGE_BYTES / 2];
};

static bool is_fixed(const struct client *client) { return client->unique_id->host[0]; }

static void retry_later(struct client *client, const char *last_error) {
    snprintf(client->last_error, sizeof client->last_error, "%s", last_error);
    connection_close(&client->connection);
    client->pause_ms = MIN(client->pause_ms * 3 / 2 + 1, MAX_PAUSE_MS);
    client->retry_ms = system_now_ms() + client->pause_ms;
}

/* If another process has the port, its rendezvous serves this rank's meeting too. */
static void start_server(struct client *client) {
    client->peers->is_host =
        rendezvous_server_acquire(client->unique_id, client->peers->owner.settings->socket_ifname,
                                  client->join->batch_job) == COMM_SUCCESS;
    if (client->peers->is_host)
        client->port_denied_ms = 0;
    else if (!client->port_denied_ms)
        client->port_denied_ms = system_now_ms();
    snprintf(client->port_error, sizeof client->port_error, "%s", error_message());
}

static comm_result_t explain_port(const struct client *client) {
    return error_set(COMM_ERROR_SYSTEM,
                     "%s. Is COMM_ID's port in use by another job, or by a second rank 0?",
                     client->port_error);
}

static void send_join(struct client *client, struct join_request *join) {
    connection_connect(
        &client->connection, &client->unique_id->endpoint, client->unique_id->key,
        (struct greeting){.purpose = PURPOSE_JOIN, .rank = join->rank},
        &(struct connector_options){.patience_ms = control_patience_ms(client->peers)});
    if (client->deadline_ms != NEVER)
        join->patience_ms = MAX(1, client->deadline_ms - system_now_ms());
    connection_send(&client->connection, MESSAGE_JOIN, join);
}

static void try_to_join(struct client *client) {
    struct unique_id *unique_id = client->unique_id;
    /* A host may get its name, or a new address, only once it has started. */
    if (unique_id->host[0] && endpoint_resolve(&unique_id->endpoint, unique_id->host)) {
        retry_later(client, error_message());
        return;
    }
    if (is_fixed(client) && client->join->rank == 0 && !client->peers->is_host)
        start_server(client);
    send_join(client, client->join);
}

static void try_to_join_when_due(struct client *client) {
    struct join_request *join = client->join;
    int64_t now_ms = system_now_ms();
    if (is_fixed(client)) {
        const struct booking *booking = client->peers->owner.booking;
        bool has_turn = booking_has_turn(booking);
        if (has_turn && !join->has_turn) client->retry_ms = now_ms;
        join->stamp = booking->stamp;
        join->caller = booking->caller;
        join->origin = booking->origin;
        join->has_turn = has_turn;
    }
    if (now_ms < client->retry_ms) return;
    if (is_fixed(client) && join->rank == 0 && !join->has_turn)
        retry_later(client, "an init with an earlier id of this thread has yet to start");
    else
        try_to_join(client);
}

static void set_state(struct client *client, enum join_state state) {
    client->state = state;
    client->port_denied_ms = 0;
    if (is_fixed(client))
        booking_set_joined(client->peers->owner.booking, state != JOIN_UNANSWERED);
}

static void handle_retry(struct client *client) {
    set_state(client, JOIN_UNANSWERED);
    connection_close(&client->peers->call_back);
    retry_later(client, "it is creating other communicators, but none with this rank's id");
}

static comm_result_t read_replies(struct client *client, struct connection *connection) {
    struct message message;
    while (connection_receive(connection, &client->peers->member.poller, &message)) {
        if (message.type == MESSAGE_HOLD) set_state(client, JOIN_HELD);
        if (message.type == MESSAGE_CALLBACK) set_state(client, JOIN_AWAITS_CALLBACK);
        if (message.type == MESSAGE_RETRY) handle_retry(client);
        if (message.type == MESSAGE_FAILURE)
            return error_set(message.notice.result, "%s", message.notice.text);
        if (message.type == MESSAGE_START) {
            set_state(client, JOIN_HELD);
            memcpy(client->neighbours, message.neighbours, sizeof message.neighbours);
            return COMM_SUCCESS;
        }
    }
    return COMM_IN_PROGRESS;
}

static comm_result_t explain_ending(struct client *client) {
    const struct connection *connection = &client->connection;
    if (connection->end_result == COMM_ERROR_SYSTEM)
        return error_set(COMM_ERROR_SYSTEM, "%s", connection->reason);
    if (client->state == JOIN_AWAITS_CALLBACK) return COMM_IN_PROGRESS;
    if (client->state == JOIN_HELD)
        return error_set(COMM_ERROR_REMOTE, "%s died or exited during init: %s",
                         is_fixed(client) ? "rank 0" : "the process that made the unique id",
                         connection->reason);
    if (connection->end_result == COMM_ERROR_USAGE && client->port_denied_ms)
        return explain_port(client);
    if (connection->end_result == COMM_ERROR_USAGE && is_fixed(client))
        return error_set(
            COMM_ERROR_USAGE,
            "the rendezvous refused this rank (%s). Give all ranks the same COMM_SECRET.",
            connection->reason);
    if (is_fixed(client) || connection->was_open) {
        retry_later(client, connection->reason);
        return COMM_IN_PROGRESS;
    }
    if (connection->end_result == COMM_ERROR_TIMEOUT)
        return error_set(COMM_ERROR_REMOTE, "cannot reach the rendezvous (%s). " INTERFACE_ADVICE,
                         connection->reason);
    return error_set(COMM_ERROR_REMOTE,
                     "the unique id has been used already, or the process that made it has exited "
                     "(%s). Make a new id for each communicator, and for each try.",
                     connection->end_result == COMM_ERROR_USAGE ? "its init has ended or failed"
                                                                : connection->reason);
}

static comm_result_t check_deadline(struct client *client, int64_t now_ms) {
    if (client->port_denied_ms &&
        now_ms >= MIN(client->port_denied_ms + PORT_DENIED_MS, client->deadline_ms))
        return explain_port(client);
    bool is_connected = client->connection.was_open;
    if (now_ms - (is_connected ? RESULT_SLACK_MS : 0) < client->deadline_ms)
        return COMM_IN_PROGRESS;
    if (is_connected)
        error_format("it took this rank's call but gave no verdict");
    else if (client->connection.connector && !client->last_error[0])
        connector_describe(client->connection.connector);
    else
        error_format("%s", client->last_error);
    return error_set(COMM_ERROR_TIMEOUT, "no answer from %s within %.1f s (COMM_INIT_TIMEOUT): %s",
                     is_fixed(client) ? "rank 0 at COMM_ID" : "the process that made the unique id",
                     (now_ms - client->started_ms) / 1e3, error_message());
}

static comm_result_t check_own_health(const struct client *client) {
    struct bootstrap *peers = client->peers;
    comm_result_t result = failure_result(peers->owner.failure);
    if (result != COMM_SUCCESS && result != (comm_result_t)client->join->result)
        return failure_check(peers->owner.failure);
    result = peers->owner.parent ? failure_check(peers->owner.parent) : COMM_SUCCESS;
    if (result != COMM_SUCCESS)
        return error_set(result, "the parent communicator has failed: %s", error_message());
    return listener_step(peers->listener, &peers->member.poller);
}

/* The meeting of a sent id is open already, and would wait for this rank for ever. */
static void send_withdrawal(struct client *client, const char *reason) {
    struct join_request join = *client->join;
    join.result = COMM_ERROR_ABORTED;
    snprintf(join.text, sizeof join.text, "%s", reason);
    struct connection *connection = &client->connection;
    struct poller *poller = &client->peers->member.poller;
    connection_close(connection);
    send_join(client, &join);
    for (int64_t end_ms = system_now_ms() + WITHDRAWAL_MS; system_now_ms() < end_ms;) {
        struct message message;
        while (connection_receive(connection, poller, &message)) continue;
        if (connection_is_flushed(connection)) return;
        connection_watch(connection, poller);
        poller_wake_at(poller, end_ms);
        poller_wait(poller);
    }
}

/* Says why this rank stops waiting, or the others would be told that it died. */
static comm_result_t withdraw(struct client *client, comm_result_t result) {
    struct notice notice = {result, client->join->rank, ""};
    snprintf(notice.text, sizeof notice.text, "%s", error_message());
    if (client->connection.was_open || is_fixed(client))
        connection_send(&client->connection, MESSAGE_FAILURE, &notice);
    else
        send_withdrawal(client, notice.text);
    return error_set(result, "%s", notice.text);
}

static comm_result_t step(struct client *client) {
    struct bootstrap *peers = client->peers;
    comm_result_t result = check_own_health(client);
    if (result != COMM_SUCCESS) return withdraw(client, result);
    if (client->connection.state == CONNECTION_UNUSED) try_to_join_when_due(client);
    result = read_replies(client, &client->connection);
    if (result == COMM_IN_PROGRESS) result = read_replies(client, &peers->call_back);
    if (result == COMM_IN_PROGRESS && client->connection.state == CONNECTION_ENDED)
        result = explain_ending(client);
    return result == COMM_IN_PROGRESS ? check_deadline(client, system_now_ms()) : result;
}

comm_result_t rendezvous_client_join(struct bootstrap *peers, struct unique_id *unique_id,
                                     struct join_request *join,
                                     struct endpoint neighbours[RANK_BITS]) {
    struct client client = {peers, unique_id, join, neighbours, .started_ms = system_now_ms()};
    client.deadline_ms = deadline_after(client.started_ms, join->patience_ms);
    struct poller *poller = &peers->member.poller;
    comm_result_t result;
    while ((result = step(&client)) == COMM_IN_PROGRESS) {
        listener_watch(peers->listener, poller);
        connection_watch(&client.connection, poller);
        connection_watch(&peers->call_back, poller);
        if (client.connection.state == CONNECTION_UNUSED) poller_wake_at(poller, client.retry_ms);
        poller_wake_at(poller, system_now_ms() + TICK_MS);
        poller_wait(poller);
    }
    connection_close(&client.connection);
    connection_close(&peers->call_back);
    return result;
}
