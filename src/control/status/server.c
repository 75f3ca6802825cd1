#include "control/status/server.h"
#include "base/system.h"
#include "base/text.h"
#include "control/rendezvous/server.h"
#include "control/status/report.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { MAX_CLIENTS = 64, CLIENT_MS = 5000, PAUSE_MS = 100 };

struct client {
    struct client *next;
    struct connection connection;
    int64_t end_ms;
};

static struct {
    /* This is held to add or remove a source, and so to start or stop the server. */
    pthread_mutex_t life_lock;
    /* This guards the list against the control thread, which must never wait for `life_lock`. */
    pthread_mutex_t sources_lock;
    struct status_source *sources;
    struct event_loop_member member;
    int socket;
    int64_t paused_until_ms;
    struct client *clients;
    int client_count;
} server = {.life_lock = PTHREAD_MUTEX_INITIALIZER, .sources_lock = PTHREAD_MUTEX_INITIALIZER};

/* A communicator is shown from when init has filled in its rank_table until the rank has left it.
 */
static bool is_shown(const struct context *context) {
    return !context->has_ended && rank_table_find(context->failure->rank_table, context->rank);
}

/* The ranks know nothing of each other yet, but their id makes them one communicator. */
static comm_result_t report_init(const struct status_source *source, struct buffer *answer) {
    const struct context *context = source->context;
    int32_t name[] = {context->nranks, source->id.endpoint.port};
    struct rank_report report = {.comm_hash = auth_hash(source->id.key, name, sizeof name),
                                 .identity = identity_of_process(),
                                 .rank = context->rank,
                                 .nranks = context->nranks,
                                 .lost = NO_RANK};
    report.identity.process = system_process_token();
    if (report.identity.job_rank == NO_RANK) report.identity.job_rank = context->rank;
    if (*context->settings->host_id) *report.identity.host = '\0';
    text_append_printable(report.identity.host, sizeof report.identity.host,
                          context->settings->host_id);
    int absent = rendezvous_server_list_absent(&source->id, report.text, sizeof report.text);
    int64_t waited_ms = system_now_ms() - source->joining_ms;
    report.waits[WAIT_INIT] =
        journal_pack_wait(absent == NO_RANK ? context->rank : absent, MAX(waited_ms, 1));
    return buffer_append(answer, &report, sizeof report);
}

/* Ranks in init come last, so that the client takes their identities from older communicators. */
static comm_result_t write_ranks(struct buffer *answer, struct buffer *links, bool are_in_init) {
    comm_result_t result = COMM_SUCCESS;
    for (const struct status_source *source = server.sources; source && result == COMM_SUCCESS;
         source = source->next) {
        struct context *context = source->context;
        pthread_mutex_lock(&context->lock);
        if (!are_in_init && is_shown(context)) result = stats_report(source->stats, answer, links);
        if (are_in_init && !is_shown(context) && !context->has_ended &&
            !context_has_failed(context))
            result = report_init(source, answer);
        pthread_mutex_unlock(&context->lock);
    }
    return result;
}

static comm_result_t write_report(struct buffer *answer, struct buffer *links) {
    struct process_report head = {.version = WIRE_VERSION};
    snprintf(head.cause, sizeof head.cause, "%s", first_cause_text());
    COMM_TRY(buffer_append(answer, &head, sizeof head));
    COMM_TRY(write_ranks(answer, links, false));
    COMM_TRY(write_ranks(answer, links, true));
    head.rank_count = (buffer_size(answer) - sizeof head) / sizeof(struct rank_report);
    head.link_count = buffer_size(links) / sizeof(struct link_report);
    memcpy(answer->bytes, &head, sizeof head);
    return COMM_SUCCESS;
}

/* The answer stays empty if the communicator has gone. The list never changes after init, so this
 * does not take the communicator's lock. */
static comm_result_t write_member_list(struct buffer *answer, uint64_t comm_hash) {
    const struct status_source *source = server.sources;
    while (source && !(is_shown(source->context) &&
                       source->context->failure->rank_table->comm_hash == comm_hash))
        source = source->next;
    if (!source) return COMM_SUCCESS;
    const struct context *context = source->context;
    struct member_list_head head = {auth_observer_secret(context->secret), context->nranks};
    COMM_TRY(buffer_append(answer, &head, sizeof head));
    for (int rank = 0; rank < context->nranks; rank++) {
        struct member_list_entry entry = {*rank_table_find(context->failure->rank_table, rank),
                                          source->book->endpoints[rank]};
        COMM_TRY(buffer_append(answer, &entry, sizeof entry));
    }
    return COMM_SUCCESS;
}

static comm_result_t answer(struct client *client, const struct message *request) {
    uint64_t comm_hash;
    if (request->type != MESSAGE_DATA || request->bytes != sizeof comm_hash ||
        buffer_size(&client->connection.stream.output))
        return COMM_ERROR_REMOTE;
    memcpy(&comm_hash, request->body, sizeof comm_hash);
    struct buffer first = {0}, second = {0};
    pthread_mutex_lock(&server.sources_lock);
    comm_result_t result =
        comm_hash ? write_member_list(&first, comm_hash) : write_report(&first, &second);
    pthread_mutex_unlock(&server.sources_lock);
    if (result == COMM_SUCCESS)
        connection_send_data(&client->connection, first.bytes, first.end, second.bytes, second.end);
    buffer_free(&first);
    buffer_free(&second);
    return result;
}

/* If there is no room this closes the socket, and the client tries again. */
void status_server_accept(int socket) {
    struct client *client = NULL;
    if (server.client_count >= socket_budget(16, MAX_CLIENTS) ||
        SYSTEM_ALLOCATE(client, 1) != COMM_SUCCESS) {
        socket_close(&socket);
        return;
    }
    *client = (struct client){server.clients, .end_ms = system_now_ms() + CLIENT_MS};
    connection_adopt(&client->connection, socket);
    server.clients = client;
    server.client_count++;
    event_loop_wake(&server.member);
}

static void remove_client(struct client **place) {
    struct client *client = *place;
    *place = client->next;
    server.client_count--;
    connection_close(&client->connection);
    free(client);
}

static void accept_local_client(int64_t now_ms) {
    int socket = socket_accept(server.socket);
    if (socket < 0)
        server.paused_until_ms = now_ms + PAUSE_MS;
    else if (socket_is_own_users(socket))
        status_server_accept(socket);
    else
        socket_close(&socket);
}

static void step(void *unused) {
    (void)unused;
    struct poller *poller = &server.member.poller;
    int64_t now_ms = system_now_ms();
    if (server.socket >= 0 && poller_is_ready(poller, server.socket)) accept_local_client(now_ms);
    for (struct client **place = &server.clients, *client; (client = *place);) {
        struct message request;
        bool goes_on = now_ms < client->end_ms;
        while (goes_on && connection_receive(&client->connection, poller, &request))
            goes_on = answer(client, &request) == COMM_SUCCESS;
        if (goes_on && client->connection.state == CONNECTION_OPEN)
            place = &client->next;
        else
            remove_client(place);
    }
    poller_watch(poller, now_ms < server.paused_until_ms ? -1 : server.socket, POLLIN);
    if (now_ms < server.paused_until_ms) poller_wake_at(poller, server.paused_until_ms);
    for (const struct client *client = server.clients; client; client = client->next) {
        connection_watch(&client->connection, poller);
        poller_wake_at(poller, client->end_ms);
    }
}

/* A forked child has neither the thread nor the sockets. */
static void forget_in_child(void) {
    server = (__typeof__(server)){.life_lock = PTHREAD_MUTEX_INITIALIZER,
                                  .sources_lock = PTHREAD_MUTEX_INITIALIZER};
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* If the unix socket cannot be opened, clients can still come by way of another process. */
static comm_result_t start(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, REPORT_SOCKET_PREFIX "%llx-%d",
             (unsigned long long)system_process_token(), getpid());
    server.socket = socket_open(AF_UNIX);
    if (server.socket >= 0 &&
        (bind(server.socket, (struct sockaddr *)&address, report_address_bytes(&address)) ||
         listen(server.socket, MAX_CLIENTS)))
        socket_close(&server.socket);
    server.member = (struct event_loop_member){.step = step};
    comm_result_t result = event_loop_join(&server.member, EVENT_LOOP_CONTROL);
    if (result != COMM_SUCCESS) socket_close(&server.socket);
    return result;
}

comm_result_t status_server_add(struct status_source *source) {
    pthread_mutex_lock(&server.life_lock);
    comm_result_t result = server.sources ? COMM_SUCCESS : start();
    if (result == COMM_SUCCESS) {
        pthread_mutex_lock(&server.sources_lock);
        source->next = server.sources;
        server.sources = source;
        pthread_mutex_unlock(&server.sources_lock);
    }
    pthread_mutex_unlock(&server.life_lock);
    return result;
}

void status_server_remove(struct status_source *source) {
    pthread_mutex_lock(&server.life_lock);
    pthread_mutex_lock(&server.sources_lock);
    struct status_source **place = &server.sources;
    while (*place != source) place = &(*place)->next;
    *place = source->next;
    pthread_mutex_unlock(&server.sources_lock);
    if (!server.sources) {
        event_loop_leave(&server.member);
        while (server.clients) remove_client(&server.clients);
        socket_close(&server.socket);
        poller_free(&server.member.poller);
    }
    pthread_mutex_unlock(&server.life_lock);
}
