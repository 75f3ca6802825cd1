#include "control/rendezvous/session.h"
#include "base/log.h"
#include "base/system.h"
#include "control/describe.h"
#include <stdio.h>
#include <sys/param.h>

enum { CALL_BACK_PATIENCE_MS = 25 * 1000 };

enum {
    TICK_MS = 50,
    /* This process's own ranks are told of a failure after this long at the latest. Late ranks are
       told of it for this long where a new try may follow: under COMM_ID, or after a rank gave up.
     */
    LATECOMER_MS = 1000,
    FAILURE_MEMORY_MS = 10000, /* Late ranks are told of any other failure for this long. */
    ABANDONED_MS = 2000,
    STOP_MS = 300,
    MAX_HELD = 1024,
};

enum rank_state { RANK_ABSENT, RANK_JOINED, RANK_AWAITS_CALLBACK };

comm_result_t session_create(struct session **created, struct auth_key secret) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct session){.secret = secret,
                                 .key = endpoint_key(&(struct endpoint){0}, secret),
                                 .held_limit = socket_budget(8, MAX_HELD),
                                 .transient_limit = socket_budget(16, SESSION_MAX_TRANSIENT),
                                 .deadline_ms = NEVER,
                                 .close_ms = NEVER,
                                 .stop_ms = NEVER};
    return COMM_SUCCESS;
}

void session_remove_client(struct session_client **place) {
    struct session_client *client = *place;
    *place = client->next;
    connection_close(&client->connection);
    free(client);
}

void session_free(struct session *session) {
    while (session->clients) session_remove_client(&session->clients);
    free(session->rank_states);
    free(session->endpoints);
    free(session->stamps);
    free(session->callers);
    free(session);
}

bool session_has_result(const struct session *session) {
    return session->failure.result || session->is_cancelled ||
           (session->nranks && session->joined == session->nranks);
}

void session_fail(struct session *session, comm_result_t result) {
    if (result == COMM_SUCCESS || session_has_result(session)) return;
    session->failure.result = result;
    snprintf(session->failure.text, sizeof session->failure.text, "%s", error_message());
    session->failed_ms = system_now_ms();
    session->close_ms = session->failed_ms + (session->is_fixed ? LATECOMER_MS : FAILURE_MEMORY_MS);
}

static void give_up(struct session *session, int rank, const char *reason) {
    if (session_has_result(session)) return;
    session_fail(session, error_set(COMM_ERROR_REMOTE, "rank %d gave up init: %s", rank, reason));
    session->close_ms = session->failed_ms + LATECOMER_MS;
}

void session_stop(struct session *session) {
    if (session->is_rank_zero_local)
        session_fail(session, error_set(COMM_ERROR_REMOTE, "rank 0 gave up during init"));
    session->is_cancelled |= !session_has_result(session);
    session->is_closed = true;
    session->stop_ms = MIN(session->stop_ms, system_now_ms() + STOP_MS);
}

void session_abandon(struct session *session, const char *reason) {
    if (reason && !session_has_result(session)) {
        session->failure.result = COMM_ERROR_REMOTE;
        snprintf(session->failure.text, sizeof session->failure.text,
                 "the unique id has been withdrawn: %s", reason);
        session->failed_ms = system_now_ms();
    }
    if (reason || !session->joined) session->close_ms = system_now_ms() + ABANDONED_MS;
}

static void add_client(struct session *session, struct session_client *client, int rank) {
    client->rank = rank;
    client->next = session->clients;
    session->clients = client;
    session->client_count++;
}

bool session_has_rank(const struct session *session, int rank) {
    return rank >= 0 && rank < session->nranks && session->rank_states[rank] != RANK_ABSENT;
}

bool session_has_request(const struct session *session, const struct join_request *join) {
    return join->version == WIRE_VERSION && session_has_rank(session, join->rank) &&
           session->endpoints[join->rank].name == join->endpoint.name;
}

/* The new connection is held in place of any other to that rank. */
static void admit_again(struct session *session, struct session_client *client,
                        const struct join_request *join) {
    for (struct session_client **place = &session->clients; *place; place = &(*place)->next) {
        if ((*place)->rank != join->rank) continue;
        connection_reset(&(*place)->connection);
        session_remove_client(place);
        session->client_count--;
        break;
    }
    if (join->result == COMM_ERROR_ABORTED) give_up(session, join->rank, join->text);
    session->rank_states[join->rank] = RANK_JOINED;
    add_client(session, client, join->rank);
    connection_send(&client->connection, MESSAGE_HOLD, NULL);
}

static comm_result_t add_rank(struct session *session, const struct join_request *join) {
    if (join->version != WIRE_VERSION)
        return error_set(COMM_ERROR_USAGE,
                         "rank %d speaks wire version %u, but the process that made the unique id "
                         "speaks %d. Use one release of libcomm on all ranks.",
                         join->rank, join->version, WIRE_VERSION);
    if (join->result != COMM_SUCCESS)
        return error_set(COMM_ERROR_REMOTE, "rank %d failed: %s", join->rank, join->text);
    if (!session->rank_states) {
        COMM_TRY(SYSTEM_ALLOCATE(session->rank_states, join->nranks));
        COMM_TRY(SYSTEM_ALLOCATE(session->endpoints, join->nranks));
        COMM_TRY(SYSTEM_ALLOCATE(session->stamps, join->nranks));
        COMM_TRY(SYSTEM_ALLOCATE(session->callers, join->nranks));
        session->nranks = join->nranks;
        session->first_rank = join->rank;
    }
    if (join->nranks != session->nranks)
        return error_set(COMM_ERROR_USAGE,
                         "the ranks disagree on their number: rank %d passed %d, rank %d passed %d",
                         session->first_rank, session->nranks, join->rank, join->nranks);
    if (session_has_rank(session, join->rank))
        return error_set(COMM_ERROR_USAGE, "two callers both claim to be rank %d of %d", join->rank,
                         join->nranks);
    session->rank_states[join->rank] = RANK_JOINED;
    session->endpoints[join->rank] = join->endpoint;
    session->stamps[join->rank] = join->stamp;
    session->callers[join->rank] = join->caller;
    return COMM_SUCCESS;
}

void session_admit(struct session *session, struct session_client *client,
                   const struct join_request *join) {
    client->is_local = join->process == system_process_token();
    if (session_has_request(session, join)) {
        admit_again(session, client, join);
        return;
    }
    int64_t now_ms = system_now_ms();
    if (!session->joined) session->opened_ms = now_ms;
    if (!session_has_result(session)) session->close_ms = NEVER;
    if (join->result == COMM_ERROR_ABORTED) give_up(session, join->rank, join->text);
    session->deadline_ms = MIN(session->deadline_ms, deadline_after(now_ms, join->patience_ms));
    session->expected = MAX(session->expected, MAX(join->nranks, 1));
    session_fail(session, add_rank(session, join));
    session->joined++;
    add_client(session, client, join->rank);
    if (session_has_result(session)) return;
    client->is_done = !client->is_local && session->joined > session->held_limit;
    if (client->is_done) session->rank_states[join->rank] = RANK_AWAITS_CALLBACK;
    connection_send(&client->connection, client->is_done ? MESSAGE_CALLBACK : MESSAGE_HOLD, NULL);
}

static void connect_to_rank(const struct session *session, struct session_client *client) {
    const struct endpoint *endpoint = &session->endpoints[client->rank];
    connection_close(&client->connection);
    connection_connect(
        &client->connection, endpoint, session->secret,
        (struct greeting){.purpose = PURPOSE_CALLBACK},
        &(struct connector_options){.patience_ms = CALL_BACK_PATIENCE_MS,
                                    .suspects_firewall = endpoint->machine != endpoint_machine()});
}

static void read_client(struct session *session, struct session_client *client,
                        const struct poller *poller) {
    struct connection *connection = &client->connection;
    struct message message;
    while (connection_receive(connection, poller, &message))
        if (message.type == MESSAGE_FAILURE) give_up(session, client->rank, message.notice.text);
    if (connection->state != CONNECTION_ENDED) return;
    if (connection->was_reset && (!client->is_done || client->awaits_close) &&
        session_has_rank(session, client->rank)) {
        connect_to_rank(session, client);
        client->is_done = false;
        return;
    }
    if (connection->end_result == COMM_ERROR_SYSTEM)
        session_fail(session,
                     error_set(COMM_ERROR_REMOTE, "the rendezvous failed: %s", connection->reason));
    if (!connection->was_open && session->rank_states[client->rank] == RANK_AWAITS_CALLBACK)
        log_warn(NO_RANK, "the rendezvous cannot reach rank %d (%s)", client->rank,
                 connection->reason);
    if (!client->is_done)
        session_fail(
            session,
            error_set(COMM_ERROR_REMOTE, "rank %d %s during init: %s", client->rank,
                      connection->end_result == COMM_ERROR_TIMEOUT ? "was lost" : "died or exited",
                      connection->reason));
    client->is_done = true;
}

static void send_result(const struct session *session, struct session_client *client) {
    client->is_done = true;
    if (session->failure.result || session->is_cancelled) {
        connection_send(&client->connection,
                        session->is_cancelled ? MESSAGE_RETRY : MESSAGE_FAILURE, &session->failure);
        return;
    }
    struct endpoint neighbours[RANK_BITS] = {0};
    for (int level = 0; 1 << level < session->nranks; level++)
        neighbours[level] = session->endpoints[(client->rank + (1 << level)) % session->nranks];
    connection_send(&client->connection, MESSAGE_START, neighbours);
    client->awaits_close = true;
}

static bool is_finished(const struct session_client *client) {
    return client->is_done && (client->awaits_close ? client->connection.state == CONNECTION_ENDED
                                                    : connection_is_flushed(&client->connection));
}

static void call_back(struct session *session) {
    for (; session->next_callback < session->nranks; session->next_callback++) {
        int rank = session->next_callback;
        if (session->rank_states[rank] != RANK_AWAITS_CALLBACK) continue;
        if (session->client_count >= session->held_limit + session->transient_limit) return;
        struct session_client *client;
        if (SYSTEM_ALLOCATE(client, 1) != COMM_SUCCESS) return;
        add_client(session, client, rank);
        connect_to_rank(session, client);
        send_result(session, client);
    }
}

static void close_when_due(struct session *session, int64_t now_ms) {
    if (now_ms >= session->deadline_ms && !session_has_result(session)) {
        char missing[ERROR_MESSAGE_BYTES / 2];
        describe_absent_ranks(session->rank_states, session->nranks, missing, sizeof missing);
        session_fail(session,
                     error_set(COMM_ERROR_TIMEOUT,
                               "%s of %d did not come to init within %.1f s (COMM_INIT_TIMEOUT)",
                               missing, session->nranks, (now_ms - session->opened_ms) / 1e3));
    }
    bool all_came = session->joined && session->joined >= session->expected;
    session->is_closed |= all_came || now_ms >= MIN(session->deadline_ms, session->close_ms);
}

/* Serves either the local or the remote clients, and returns how many of those remain. */
static int serve_clients(struct session *session, bool local) {
    int remaining = 0;
    for (struct session_client **place = &session->clients, *client; (client = *place);) {
        bool is_turn = client->is_local == local;
        if (is_turn && !client->is_done && session_has_result(session))
            send_result(session, client);
        if (is_turn && is_finished(client)) {
            session_remove_client(place);
            session->client_count--;
        } else {
            remaining += is_turn;
            place = &client->next;
        }
    }
    return remaining;
}

bool session_step(struct session *session, const struct poller *poller) {
    for (struct session_client *client = session->clients; client; client = client->next)
        read_client(session, client, poller);
    int64_t now_ms = system_now_ms();
    close_when_due(session, now_ms);
    bool others_know = serve_clients(session, false) == 0 && session->is_closed;
    if (session_has_result(session)) call_back(session);
    for (struct session_client *client = session->clients; client; client = client->next)
        others_know &= client->is_local;
    /* A rank that learns of a failure may end this process, so the local ranks are told last. */
    if (!session->failure.result || others_know || now_ms >= session->failed_ms + LATECOMER_MS)
        serve_clients(session, true);
    return now_ms < session->stop_ms && (!session->is_closed || session->clients);
}

void session_watch(const struct session *session, struct poller *poller) {
    for (const struct session_client *client = session->clients; client; client = client->next)
        connection_watch(&client->connection, poller);
    poller_wake_at(poller, session->joined ? system_now_ms() + TICK_MS : session->close_ms);
}
