#include "control/rendezvous/server.h"
#include "base/descriptors.h"
#include "base/system.h"
#include "control/describe.h"
#include "control/rendezvous/matching.h"
#include "control/rendezvous/pending_init.h"
#include "control/socket/listener.h"
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct server {
    struct server *next;
    struct endpoint endpoint;
    int port_range[2];
    bool is_fixed;          /* The server listens at COMM_ID's port. */
    struct auth_key secret; /* Only a fixed server has one. Otherwise each session does. */
    int users;              /* This counts the acquisitions that have not been released. */
    char batch_job[BATCH_JOB_NAME_BYTES]; /* This job owns the port, once one is named. */

    int wakeup; /* This is an eventfd. */
    struct listener *listener;
    bool only_listed;
    struct poller poller;
    struct session_client *unassigned; /* These clients have no session yet. */
    int transient_limit;
    struct session *sessions; /* The oldest is first. */
};

/* This guards every server. Their threads hold it except while they sleep. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct server *servers;

static void forget_all_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    servers = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_all_in_child);
}

static bool keys_equal(struct auth_key a, struct auth_key b) {
    return memcmp(&a, &b, sizeof a) == 0;
}

static void append_session(struct server *server, struct session *session) {
    struct session **end = &server->sessions;
    while (*end) end = &(*end)->next;
    *end = session;
}

/* ---- The thread ---- */

/* A hello does not say which id it is for, so each is tried. A closed session may still have ranks
 * that connect again. */
static bool recognise(void *context, const struct challenge *challenge, const struct hello *hello,
                      struct auth_key *key) {
    const struct server *server = context;
    for (const struct session *session = server->sessions; session; session = session->next) {
        *key = session->key;
        if (hello->mac == auth_mac(*key, AUTH_CONNECTOR, challenge, hello)) return true;
    }
    return false;
}

/* A rank whose socket is closed here connects again. */
static void admit(void *context, int socket, const struct greeting *greeting, struct auth_key key) {
    struct server *server = context;
    struct session_client *client;
    if (greeting->purpose != PURPOSE_JOIN || SYSTEM_ALLOCATE(client, 1) != COMM_SUCCESS) {
        socket_close(&socket);
        return;
    }
    *client = (struct session_client){.next = server->unassigned, .key = key};
    server->unassigned = client;
    connection_adopt(&client->connection, socket);
}

static struct session *session_by_request(const struct server *server,
                                          const struct session_client *client,
                                          const struct join_request *join) {
    struct session *session = server->sessions;
    while (session && !(keys_equal(session->key, client->key) &&
                        session_has_request(session, join) && !session->is_cancelled))
        session = session->next;
    return session;
}

static struct session *session_by_key(const struct server *server, struct auth_key key) {
    struct session *session = server->sessions;
    while (session && (session->is_closed || !keys_equal(session->key, key)))
        session = session->next;
    return session;
}

static struct session *session_by_stamp(struct server *server, struct join_request *join) {
    if (!server->users) return NULL;
    /* A rank is matched by order only once all the sessions that are opened together exist. */
    if (pending_init_expects_rank_zero(server->endpoint.port)) join->has_turn = false;
    struct session *session = matching_find(server->sessions, join);
    if (session || join->rank != 0 || join->version != WIRE_VERSION) return session;
    if (session_create(&session, server->secret) != COMM_SUCCESS) return NULL;
    append_session(server, session);
    matching_open(server->sessions, session, join);
    return session;
}

/* A rank that names no job is let in, because launchers that use ssh drop the job's variables. */
static bool refuse_other_job(struct server *server, struct session_client *client,
                             const struct join_request *join) {
    if (!server->is_fixed || !*join->batch_job) return false;
    if (!*server->batch_job) memcpy(server->batch_job, join->batch_job, sizeof server->batch_job);
    if (strcmp(server->batch_job, join->batch_job) == 0) return false;
    struct notice refusal = {COMM_ERROR_USAGE, join->rank, ""};
    snprintf(refusal.text, sizeof refusal.text,
             "COMM_ID's port %d is in use by %s, but this rank belongs to %s. Ranks of different "
             "batch jobs join only if they share a COMM_SECRET. Give each job a port of its own, "
             "or set one COMM_SECRET in both if they are meant to join.",
             server->endpoint.port, server->batch_job, join->batch_job);
    connection_send(&client->connection, MESSAGE_FAILURE, &refusal);
    client->is_done = true;
    return true;
}

/* Returns the session that the client has asked to join, or NULL. */
static struct session *read_join(struct server *server, struct session_client *client,
                                 struct message *message) {
    while (connection_receive(&client->connection, &server->poller, message)) {
        if (message->type != MESSAGE_JOIN || client->is_done) continue;
        if (refuse_other_job(server, client, &message->join)) continue;
        struct session *session = session_by_request(server, client, &message->join);
        if (!session)
            session = server->is_fixed ? session_by_stamp(server, &message->join)
                                       : session_by_key(server, client->key);
        if (session) return session;
        connection_send(&client->connection, MESSAGE_RETRY, NULL);
        client->is_done = true;
    }
    client->is_done |= client->connection.state == CONNECTION_ENDED;
    return NULL;
}

static void assign_clients(struct server *server) {
    for (struct session_client **at = &server->unassigned, *client; (client = *at);) {
        struct message message;
        struct session *session = read_join(server, client, &message);
        if (session) {
            *at = client->next;
            session_admit(session, client, &message.join);
        } else if (client->is_done && connection_is_flushed(&client->connection)) {
            session_remove_client(at);
        } else {
            at = &client->next;
        }
    }
}

static void fail_started_sessions(struct server *server) {
    error_format("the rendezvous failed: %s", error_message());
    for (struct session *session = server->sessions; session; session = session->next)
        if (session->joined) session_fail(session, COMM_ERROR_REMOTE);
}

/* Returns false when the server has nothing left to do. */
static bool step(struct server *server) {
    if (server->is_fixed && !server->users) { /* The next rank 0 may be in another process. */
        listener_close(server->listener);
        server->listener = NULL;
    }
    if (listener_step(server->listener, &server->poller) != COMM_SUCCESS)
        fail_started_sessions(server);
    assign_clients(server);
    for (struct session **at = &server->sessions, *session; (session = *at);) {
        if (session_step(session, &server->poller)) {
            at = &session->next;
        } else {
            *at = session->next;
            session_free(session);
            pthread_cond_broadcast(&changed);
        }
    }
    return server->sessions || server->users;
}

static void wait_for_events(struct server *server) {
    struct poller *poller = &server->poller;
    poller_watch(poller, server->wakeup, POLLIN);
    int transient = 0;
    for (const struct session_client *client = server->unassigned; client;
         client = client->next, transient++)
        connection_watch(&client->connection, poller);
    if (transient < server->transient_limit) listener_watch(server->listener, poller);
    for (const struct session *session = server->sessions; session; session = session->next)
        session_watch(session, poller);
    pthread_mutex_unlock(&lock);
    poller_wait(poller);
    if (poller_is_ready(poller, server->wakeup)) eventfd_read(server->wakeup, &(eventfd_t){0});
    pthread_mutex_lock(&lock);
}

static void free_server(struct server *server) {
    while (server->unassigned) session_remove_client(&server->unassigned);
    listener_close(server->listener);
    poller_free(&server->poller);
    if (server->wakeup >= 0) close(server->wakeup);
    free(server);
}

static void *run(void *argument) {
    struct server *server = argument, **at = &servers;
    pthread_mutex_lock(&lock);
    while (step(server)) wait_for_events(server);
    while (*at != server) at = &(*at)->next;
    *at = server->next;
    free_server(server);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* ---- Its users ---- */

static comm_result_t start(struct server *server) {
    server->transient_limit = socket_budget(16, SESSION_MAX_TRANSIENT);
    server->wakeup = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (server->wakeup < 0) return error_from_errno("cannot open an eventfd");
    struct listener_options options = {.secret = server->secret,
                                       .recognise = server->is_fixed ? NULL : recognise,
                                       .port_range = server->port_range,
                                       .only_listed = server->only_listed,
                                       .admit = admit,
                                       .context = server};
    COMM_TRY(listener_open(&server->listener, &server->endpoint, &options));
    pthread_t thread;
    COMM_TRY(system_start_thread(&thread, "comm-rendezvous", run, server));
    pthread_detach(thread);
    return COMM_SUCCESS;
}

static bool has_same_addresses(const struct server *a, const struct server *b) {
    return a->only_listed == b->only_listed &&
           (!a->only_listed || memcmp(a->endpoint.addresses, b->endpoint.addresses,
                                      sizeof a->endpoint.addresses) == 0);
}

/* Finds a server that listens as `wanted` would, or starts one. The caller gives it a session or a
 * user before it releases the lock. */
static comm_result_t find_or_start(struct server **found, const struct server *wanted) {
    for (struct server *server = servers; (*found = server); server = server->next)
        if (server->listener && server->is_fixed == wanted->is_fixed &&
            server->endpoint.machine == wanted->endpoint.machine &&
            keys_equal(server->secret, wanted->secret) && has_same_addresses(server, wanted) &&
            memcmp(server->port_range, wanted->port_range, sizeof server->port_range) == 0)
            return COMM_SUCCESS;
    struct server *server;
    COMM_TRY(SYSTEM_ALLOCATE(server, 1));
    *server = *wanted;
    comm_result_t result = start(server);
    if (result != COMM_SUCCESS) {
        free_server(server);
        return result;
    }
    server->next = servers;
    *found = servers = server;
    return COMM_SUCCESS;
}

static comm_result_t explain(comm_result_t result) {
    if (result == COMM_SUCCESS) return result;
    return error_set(result, "cannot open the rendezvous: %s", error_message());
}

static comm_result_t open_session(struct unique_id *unique_id, const struct settings *settings) {
    struct endpoint *endpoint = &unique_id->endpoint;
    COMM_TRY(system_random(&unique_id->key, sizeof unique_id->key));
    struct interfaces interfaces;
    COMM_TRY(interfaces_list(&interfaces, settings->socket_ifname));
    COMM_TRY(endpoint_create(endpoint, &interfaces));
    endpoint->salt = 0; /* An id has no room for a salt. */
    struct session *session;
    COMM_TRY(session_create(&session, unique_id->key));
    struct server *server,
        wanted = {.endpoint = *endpoint, .only_listed = *settings->socket_ifname};
    memcpy(wanted.port_range, settings->port_range, sizeof wanted.port_range);
    pthread_mutex_lock(&lock);
    comm_result_t result = find_or_start(&server, &wanted);
    if (result == COMM_SUCCESS) {
        append_session(server, session);
        endpoint->name = server->endpoint.name;
        endpoint->port = server->endpoint.port;
    } else {
        session_free(session);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

comm_result_t rendezvous_server_open_session(comm_unique_id_t *id,
                                             const struct settings *settings) {
    struct unique_id unique_id = {0};
    descriptors_reserve(INIT_DESCRIPTORS);
    COMM_TRY(explain(open_session(&unique_id, settings)));
    unique_id_encode(&unique_id, id);
    return COMM_SUCCESS;
}

/* Whether `host` means loopback on every host. A host's own name does not, even where that host
 * resolves it to a loopback address, as Debian does with 127.0.1.1. */
static bool is_loopback_everywhere(const char *host, const union address *addresses, int count) {
    for (int i = 0; i < count; i++)
        if (!address_is_loopback(&addresses[i])) return false;
    bool is_numeric = strchr(host, ':') || !host[strspn(host, "0123456789.")];
    return is_numeric || strcasestr(host, "localhost") || strcasecmp(host, "ip6-loopback") == 0;
}

/* Chooses where to listen. COMM_ID's own addresses are always included, since that is where the
 * ranks come. */
static void choose_addresses(struct server *wanted, const struct unique_id *unique_id,
                             const char *allowed_interfaces) {
    union address named[ENDPOINT_MAX_ADDRESSES];
    int count = endpoint_addresses(&unique_id->endpoint, named);
    for (int i = 0; i < count; i++)
        endpoint_add_address(&wanted->endpoint, address_as_destination(named[i]));
    bool is_loopback = is_loopback_everywhere(unique_id->host, named, count);
    wanted->only_listed = is_loopback || *allowed_interfaces;
    /* A rank 0 whose setting matches nothing has failed, and listens only to tell the others. */
    struct interfaces interfaces;
    if (is_loopback || !*allowed_interfaces || interfaces_list(&interfaces, allowed_interfaces))
        return;
    for (int i = 0; i < interfaces.count; i++)
        endpoint_add_address(&wanted->endpoint, interfaces.list[i].address);
}

comm_result_t rendezvous_server_acquire(const struct unique_id *unique_id,
                                        const char *allowed_interfaces,
                                        const char batch_job[BATCH_JOB_NAME_BYTES]) {
    int port = unique_id->endpoint.port;
    struct server *server, wanted = {.endpoint = {.name = unique_id->endpoint.name, .port = port},
                                     .port_range = {port, port},
                                     .is_fixed = true,
                                     .secret = unique_id->key};
    wanted.endpoint.machine = endpoint_machine();
    memcpy(wanted.batch_job, batch_job, sizeof wanted.batch_job);
    choose_addresses(&wanted, unique_id, allowed_interfaces);
    pthread_mutex_lock(&lock);
    comm_result_t result = find_or_start(&server, &wanted);
    if (result == COMM_SUCCESS) server->users++;
    pthread_cond_broadcast(&changed); /* A server that was stopping may now go on. */
    pthread_mutex_unlock(&lock);
    return explain(result);
}

static bool is_server_of(const struct server *server, const struct unique_id *unique_id) {
    return server->endpoint.name == unique_id->endpoint.name &&
           (!server->is_fixed || (keys_equal(server->secret, unique_id->key) &&
                                  server->endpoint.machine == endpoint_machine()));
}

static bool is_session_of(const struct session *session, const struct unique_id *unique_id) {
    if (!session->is_fixed) return keys_equal(session->secret, unique_id->key);
    return session->is_rank_zero_local && id_stamp_equal(session->stamp, unique_id->stamp);
}

static bool is_stopping(const struct unique_id *unique_id) {
    for (const struct server *server = servers; server; server = server->next) {
        if (!is_server_of(server, unique_id)) continue;
        if (server->is_fixed && !server->users) return true;
        for (const struct session *session = server->sessions; session; session = session->next)
            if (session->stop_ms != NEVER && is_session_of(session, unique_id)) return true;
    }
    return false;
}

/* Finds the newest server of the id, which is the one that listens. */
static struct server *server_of(const struct unique_id *unique_id) {
    struct server *server = servers;
    while (server && !is_server_of(server, unique_id)) server = server->next;
    return server;
}

void rendezvous_server_release(const struct unique_id *unique_id) {
    pthread_mutex_lock(&lock);
    struct server *server = server_of(unique_id);
    bool is_last_user = server && server->is_fixed && --server->users == 0;
    for (struct session *session = server ? server->sessions : NULL; session;
         session = session->next)
        if (is_last_user ||
            (is_session_of(session, unique_id) && (session->is_fixed || session->is_closed)))
            session_stop(session);
    if (server) eventfd_write(server->wakeup, 1);
    while (is_stopping(unique_id)) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

int rendezvous_server_list_absent(const struct unique_id *unique_id, char *text, size_t bytes) {
    pthread_mutex_lock(&lock);
    const struct server *server = server_of(unique_id);
    const struct session *session = server ? server->sessions : NULL;
    while (session && (session->is_closed || !is_session_of(session, unique_id)))
        session = session->next;
    int absent = session ? session->nranks - 1 : NO_RANK;
    for (int rank = absent; rank >= 0; rank--)
        if (!session_has_rank(session, rank)) absent = rank;
    if (absent != NO_RANK && session_has_rank(session, absent)) absent = NO_RANK;
    if (absent != NO_RANK)
        describe_absent_ranks(session->rank_states, session->nranks, text, bytes);
    pthread_mutex_unlock(&lock);
    return absent;
}

void rendezvous_server_abandon(const comm_unique_id_t *id, const char *reason) {
    struct unique_id unique_id;
    if (!unique_id_decode(&unique_id, id)) return;
    pthread_mutex_lock(&lock);
    struct server *server = server_of(&unique_id);
    for (struct session *session = server ? server->sessions : NULL; session;
         session = session->next)
        if (is_session_of(session, &unique_id)) session_abandon(session, reason);
    if (server) eventfd_write(server->wakeup, 1);
    pthread_mutex_unlock(&lock);
}
