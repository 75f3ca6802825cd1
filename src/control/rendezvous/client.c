#include "control/rendezvous/client.h"
#include "base/system.h"
#include "control/rendezvous/server.h"
#include "control/socket/outage.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    RESULT_SLACK_MS = 3000, /* The server times out first, because it knows who is missing. */
    MAX_PAUSE_MS = 250,
    /* A rank 0 that cannot listen at COMM_ID's port tries this long to join the server there. */
    PORT_DENIED_MS = 2000,
    WITHDRAWAL_MS = 200,
    HEALTH_CHECK_MS = 50,
};

enum join_state { JOIN_UNANSWERED, JOIN_HELD, JOIN_AWAITS_CALLBACK };

/* The state of one call of rendezvous_client_join. */
struct attempt {
    struct rendezvous_client *client;
    struct connection connection;
    enum join_state state;
    int64_t started_ms, deadline_ms, retry_ms, pause_ms;
    char last_error[ERROR_MESSAGE_BYTES / 2]; /* The last try ended for this reason. */
    /* Since this time, a rank 0 has neither had COMM_ID's port nor got an answer there. */
    int64_t port_denied_ms;
    char port_error[ERROR_MESSAGE_BYTES / 2];
};

static bool is_fixed(const struct attempt *attempt) { return attempt->client->unique_id.host[0]; }

static void retry_later(struct attempt *attempt, const char *last_error) {
    snprintf(attempt->last_error, sizeof attempt->last_error, "%s", last_error);
    connection_close(&attempt->connection);
    attempt->pause_ms = MIN(attempt->pause_ms * 3 / 2 + 1, MAX_PAUSE_MS);
    attempt->retry_ms = system_now_ms() + attempt->pause_ms;
}

/* If another process has the port, its server serves this rank's session too. */
static void start_server(struct attempt *attempt) {
    attempt->client->has_server =
        rendezvous_server_acquire(&attempt->client->unique_id,
                                  attempt->client->settings->socket_ifname,
                                  attempt->client->join.batch_job) == COMM_SUCCESS;
    if (attempt->client->has_server)
        attempt->port_denied_ms = 0;
    else if (!attempt->port_denied_ms)
        attempt->port_denied_ms = system_now_ms();
    snprintf(attempt->port_error, sizeof attempt->port_error, "%s", error_message());
}

static comm_result_t explain_port(const struct attempt *attempt) {
    return error_set(COMM_ERROR_SYSTEM,
                     "%s. Is COMM_ID's port in use by another job, or by a second rank 0?",
                     attempt->port_error);
}

static void send_join(struct attempt *attempt, struct join_request *join) {
    connection_connect(
        &attempt->connection, &attempt->client->unique_id.endpoint, attempt->client->unique_id.key,
        (struct greeting){.purpose = PURPOSE_JOIN, .rank = join->rank},
        &(struct connector_options){
            .patience_ms = outage_patience_ms(attempt->client->settings->outage_limit_ms)});
    if (attempt->deadline_ms != NEVER)
        join->patience_ms = MAX(1, attempt->deadline_ms - system_now_ms());
    connection_send(&attempt->connection, MESSAGE_JOIN, join);
}

/* The session knows the rank by its endpoint, so it takes the same request again. */
static void join_again(struct attempt *attempt) {
    connection_close(&attempt->connection);
    send_join(attempt, &attempt->client->join);
}

static void try_to_join(struct attempt *attempt) {
    struct unique_id *unique_id = &attempt->client->unique_id;
    /* A host may get its name, or a new address, only once it has started. */
    if (unique_id->host[0] && endpoint_resolve(&unique_id->endpoint, unique_id->host)) {
        retry_later(attempt, error_message());
        return;
    }
    if (is_fixed(attempt) && attempt->client->join.rank == 0 && !attempt->client->has_server)
        start_server(attempt);
    send_join(attempt, &attempt->client->join);
}

static void try_to_join_when_due(struct attempt *attempt) {
    struct join_request *join = &attempt->client->join;
    int64_t now_ms = system_now_ms();
    if (is_fixed(attempt)) {
        const struct pending_init *pending_init = attempt->client->pending_init;
        bool has_turn = pending_init_has_turn(pending_init);
        if (has_turn && !join->has_turn) attempt->retry_ms = now_ms;
        join->stamp = pending_init->stamp;
        join->caller = pending_init->caller;
        join->origin = pending_init->origin;
        join->has_turn = has_turn;
    }
    if (now_ms < attempt->retry_ms) return;
    if (is_fixed(attempt) && join->rank == 0 && !join->has_turn)
        retry_later(attempt, "an init with an earlier id of this thread has yet to start");
    else
        try_to_join(attempt);
}

static void set_state(struct attempt *attempt, enum join_state state) {
    attempt->state = state;
    attempt->port_denied_ms = 0;
    if (is_fixed(attempt))
        pending_init_set_joined(attempt->client->pending_init, state != JOIN_UNANSWERED);
}

static void handle_retry(struct attempt *attempt) {
    set_state(attempt, JOIN_UNANSWERED);
    connection_close(attempt->client->callback);
    retry_later(attempt, "it is creating other communicators, but none with this rank's id");
}

static comm_result_t read_replies(struct attempt *attempt, struct connection *connection) {
    struct message message;
    while (connection_receive(connection, attempt->client->poller, &message)) {
        if (message.type == MESSAGE_HOLD) set_state(attempt, JOIN_HELD);
        if (message.type == MESSAGE_CALLBACK) set_state(attempt, JOIN_AWAITS_CALLBACK);
        if (message.type == MESSAGE_RETRY) handle_retry(attempt);
        if (message.type == MESSAGE_FAILURE)
            return error_set(message.notice.result, "%s", message.notice.text);
        if (message.type == MESSAGE_START) {
            set_state(attempt, JOIN_HELD);
            memcpy(attempt->client->neighbours, message.neighbours, sizeof message.neighbours);
            return COMM_SUCCESS;
        }
    }
    return COMM_IN_PROGRESS;
}

static comm_result_t explain_end(struct attempt *attempt) {
    const struct connection *connection = &attempt->connection;
    if (connection->end_result == COMM_ERROR_SYSTEM)
        return error_set(COMM_ERROR_SYSTEM, "%s", connection->reason);
    if (attempt->state == JOIN_AWAITS_CALLBACK) return COMM_IN_PROGRESS;
    if (attempt->state == JOIN_HELD && connection->was_reset) {
        join_again(attempt);
        return COMM_IN_PROGRESS;
    }
    if (attempt->state == JOIN_HELD && connection->end_result == COMM_ERROR_TIMEOUT)
        return error_set(COMM_ERROR_REMOTE, "the rendezvous was lost during init: %s",
                         connection->reason);
    if (attempt->state == JOIN_HELD && connection->end_result == COMM_ERROR_REMOTE)
        return error_set(COMM_ERROR_REMOTE, "%s died or exited during init: %s",
                         is_fixed(attempt) ? "rank 0" : "the process that made the unique id",
                         connection->reason);
    if (connection->end_result == COMM_ERROR_USAGE && attempt->port_denied_ms)
        return explain_port(attempt);
    if (connection->end_result == COMM_ERROR_USAGE && is_fixed(attempt))
        return error_set(
            COMM_ERROR_USAGE,
            "the rendezvous refused this rank (%s). Give all ranks the same COMM_SECRET.",
            connection->reason);
    if (is_fixed(attempt) || connection->was_open) {
        retry_later(attempt, connection->reason);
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

static comm_result_t check_deadline(struct attempt *attempt, int64_t now_ms) {
    if (attempt->port_denied_ms &&
        now_ms >= MIN(attempt->port_denied_ms + PORT_DENIED_MS, attempt->deadline_ms))
        return explain_port(attempt);
    bool is_connected = attempt->connection.was_open || attempt->state == JOIN_HELD;
    if (now_ms - (is_connected ? RESULT_SLACK_MS : 0) < attempt->deadline_ms)
        return COMM_IN_PROGRESS;
    if (is_connected)
        error_format("it accepted this rank's request but gave no result");
    else if (attempt->connection.connector && !attempt->last_error[0])
        connector_describe(attempt->connection.connector);
    else
        error_format("%s", attempt->last_error);
    return error_set(COMM_ERROR_TIMEOUT, "no answer from %s within %.1f s (COMM_INIT_TIMEOUT): %s",
                     is_fixed(attempt) ? "rank 0 at COMM_ID"
                                       : "the process that made the unique id",
                     (now_ms - attempt->started_ms) / 1e3, error_message());
}

static comm_result_t check_own_health(const struct attempt *attempt) {
    const struct rendezvous_client *client = attempt->client;
    comm_result_t result = failure_result(client->failure);
    if (result != COMM_SUCCESS && result != (comm_result_t)attempt->client->join.result)
        return failure_check(client->failure);
    result = client->parent ? failure_check(client->parent) : COMM_SUCCESS;
    if (result != COMM_SUCCESS)
        return error_set(result, "the parent communicator has failed: %s", error_message());
    return listener_step(client->listener, client->poller);
}

/* Without COMM_ID the session is open already, and would wait for this rank for ever. */
static void send_withdrawal(struct attempt *attempt, const char *reason) {
    struct join_request join = attempt->client->join;
    join.result = COMM_ERROR_ABORTED;
    snprintf(join.text, sizeof join.text, "%s", reason);
    struct connection *connection = &attempt->connection;
    struct poller *poller = attempt->client->poller;
    connection_reset(connection);
    send_join(attempt, &join);
    for (int64_t end_ms = system_now_ms() + WITHDRAWAL_MS; system_now_ms() < end_ms;) {
        struct message message;
        while (connection_receive(connection, poller, &message)) continue;
        if (connection_is_flushed(connection)) return;
        connection_watch(connection, poller);
        poller_wake_at(poller, end_ms);
        poller_wait(poller);
    }
}

/* Says why this rank stops waiting. Otherwise the others would be told that it has died. */
static comm_result_t withdraw(struct attempt *attempt, comm_result_t result) {
    struct notice notice = wire_notice(result, attempt->client->join.rank);
    if (attempt->connection.was_open || (is_fixed(attempt) && attempt->state != JOIN_HELD))
        connection_send(&attempt->connection, MESSAGE_FAILURE, &notice);
    else
        send_withdrawal(attempt, notice.text);
    return error_set(result, "%s", notice.text);
}

static comm_result_t step(struct attempt *attempt) {
    const struct rendezvous_client *client = attempt->client;
    comm_result_t result = check_own_health(attempt);
    if (result != COMM_SUCCESS) return withdraw(attempt, result);
    if (attempt->connection.state == CONNECTION_UNUSED) try_to_join_when_due(attempt);
    result = read_replies(attempt, &attempt->connection);
    if (result == COMM_IN_PROGRESS) result = read_replies(attempt, client->callback);
    if (result == COMM_IN_PROGRESS && attempt->connection.state == CONNECTION_ENDED)
        result = explain_end(attempt);
    return result == COMM_IN_PROGRESS ? check_deadline(attempt, system_now_ms()) : result;
}

comm_result_t rendezvous_client_join(struct rendezvous_client *client) {
    if (!unique_id_has_secret(&client->unique_id)) batch_job_name(client->join.batch_job);
    struct attempt attempt = {client, .started_ms = system_now_ms()};
    attempt.deadline_ms = deadline_after(attempt.started_ms, client->join.patience_ms);
    struct poller *poller = client->poller;
    comm_result_t result;
    while ((result = step(&attempt)) == COMM_IN_PROGRESS) {
        listener_watch(client->listener, poller);
        connection_watch(&attempt.connection, poller);
        connection_watch(client->callback, poller);
        if (attempt.connection.state == CONNECTION_UNUSED) poller_wake_at(poller, attempt.retry_ms);
        poller_wake_at(poller, system_now_ms() + HEALTH_CHECK_MS);
        poller_wait(poller);
    }
    connection_close(&attempt.connection);
    connection_close(client->callback);
    return result;
}

void rendezvous_client_finish(const struct rendezvous_client *client) {
    if (client->has_server || !client->unique_id.host[0])
        rendezvous_server_release(&client->unique_id);
}
