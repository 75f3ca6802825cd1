/* Answers observers for all communicators of the process, on the control thread. They come by any
 * communicator's listener, or as the process's own user by a unix socket. */
#include "base/system.h"
#include "control/control.h"
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MOST_VISITS = 64, VISIT_MS = 5000, PAUSE_MS = 100 };

struct visit {
    struct visit *next;
    struct connection connection;
    int64_t end_ms;
};

static struct {
    pthread_mutex_t lock; /* for `users`, and so to open and close it */
    int users;
    struct loop_member member;
    int socket;
    int64_t paused_until_ms;
    struct visit *visits;
    int visit_count;
} desk = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool is_introduced(const struct bootstrap *peers) {
    return !peers->has_ended && roster_actor(peers->owner.failure->roster, peers->rank);
}

static comm_result_t write_report(struct buffer *answer, struct buffer *links) {
    struct process_report head = {.version = WIRE_VERSION};
    snprintf(head.cause, sizeof head.cause, "%s", causes_text());
    COMM_TRY(buffer_append(answer, &head, sizeof head));
    comm_result_t result = COMM_SUCCESS;
    for (struct bootstrap *peers = control_next_in_process(&desk.member, NULL);
         peers && result == COMM_SUCCESS; peers = control_next_in_process(&desk.member, peers)) {
        pthread_mutex_lock(&peers->lock);
        if (is_introduced(peers)) result = ledger_report(peers, answer, links);
        pthread_mutex_unlock(&peers->lock);
    }
    head.rank_count = (buffer_size(answer) - sizeof head) / sizeof(struct rank_report);
    head.link_count = buffer_size(links) / sizeof(struct link_report);
    memcpy(answer->bytes, &head, sizeof head);
    return result;
}

/* It stays empty if the communicator has gone. What it reads never changes after init. */
static comm_result_t write_member_list(struct buffer *answer, uint64_t identity) {
    const struct bootstrap *peers = control_next_in_process(&desk.member, NULL);
    while (peers && !(is_introduced(peers) && peers->owner.failure->roster->identity == identity))
        peers = control_next_in_process(&desk.member, peers);
    if (!peers) return COMM_SUCCESS;
    struct member_list_head head = {auth_observer_secret(peers->secret), peers->nranks};
    COMM_TRY(buffer_append(answer, &head, sizeof head));
    for (int rank = 0; rank < peers->nranks; rank++) {
        struct member_list_entry entry = {*roster_actor(peers->owner.failure->roster, rank),
                                          peers->endpoints[rank]};
        COMM_TRY(buffer_append(answer, &entry, sizeof entry));
    }
    return COMM_SUCCESS;
}

static comm_result_t answer(struct visit *visit, const struct message *question) {
    uint64_t identity;
    if (question->type != MESSAGE_DATA || question->bytes != sizeof identity ||
        buffer_size(&visit->connection.output))
        return COMM_ERROR_REMOTE;
    memcpy(&identity, question->body, sizeof identity);
    struct buffer first = {0}, second = {0};
    comm_result_t result =
        identity ? write_member_list(&first, identity) : write_report(&first, &second);
    if (result == COMM_SUCCESS)
        connection_send_parts(&visit->connection, first.bytes, first.end, second.bytes, second.end);
    buffer_free(&first);
    buffer_free(&second);
    return result;
}

/* With no room it hangs up, and the observer comes again. */
void desk_admit(int socket) {
    struct visit *visit = NULL;
    if (desk.visit_count >= socket_budget(16, MOST_VISITS) ||
        SYSTEM_ALLOCATE(visit, 1) != COMM_SUCCESS) {
        socket_close(&socket);
        return;
    }
    *visit = (struct visit){desk.visits, .end_ms = system_now_ms() + VISIT_MS};
    connection_adopt(&visit->connection, socket);
    desk.visits = visit;
    desk.visit_count++;
    loop_wake(&desk.member);
}

static void end_visit(struct visit **place) {
    struct visit *visit = *place;
    *place = visit->next;
    desk.visit_count--;
    connection_close(&visit->connection);
    free(visit);
}

static void accept_visitor(int64_t now_ms) {
    int socket = socket_accept(desk.socket);
    if (socket < 0)
        desk.paused_until_ms = now_ms + PAUSE_MS;
    else if (socket_is_own_users(socket))
        desk_admit(socket);
    else
        socket_close(&socket);
}

static void step(void *unused) {
    (void)unused;
    struct poller *poller = &desk.member.poller;
    int64_t now_ms = system_now_ms();
    if (desk.socket >= 0 && poller_is_ready(poller, desk.socket)) accept_visitor(now_ms);
    for (struct visit **place = &desk.visits, *visit; (visit = *place);) {
        struct message question;
        bool goes_on = now_ms < visit->end_ms;
        while (goes_on && connection_receive(&visit->connection, poller, &question))
            goes_on = answer(visit, &question) == COMM_SUCCESS;
        if (goes_on && visit->connection.state == CONNECTION_OPEN)
            place = &visit->next;
        else
            end_visit(place);
    }
    poller_watch(poller, now_ms < desk.paused_until_ms ? -1 : desk.socket, POLLIN);
    if (now_ms < desk.paused_until_ms) poller_wake_at(poller, desk.paused_until_ms);
    for (const struct visit *visit = desk.visits; visit; visit = visit->next) {
        connection_watch(&visit->connection, poller);
        poller_wake_at(poller, visit->end_ms);
    }
}

/* A forked child has neither the thread nor the sockets. */
static void forget_in_child(void) { desk = (__typeof__(desk)){.lock = PTHREAD_MUTEX_INITIALIZER}; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* Without the socket, observers can still come by way of another process. */
static comm_result_t open_desk(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, REPORT_SOCKET_PREFIX "%llx-%d",
             (unsigned long long)system_process_token(), getpid());
    desk.socket = socket_open(AF_UNIX);
    if (desk.socket >= 0 &&
        (bind(desk.socket, (struct sockaddr *)&address, report_address_bytes(&address)) ||
         listen(desk.socket, MOST_VISITS)))
        socket_close(&desk.socket);
    desk.member = (struct loop_member){.step = step};
    comm_result_t result = loop_join(&desk.member, LOOP_CONTROL);
    if (result != COMM_SUCCESS) socket_close(&desk.socket);
    return result;
}

comm_result_t desk_acquire(void) {
    pthread_mutex_lock(&desk.lock);
    comm_result_t result = desk.users > 0 ? COMM_SUCCESS : open_desk();
    desk.users += result == COMM_SUCCESS;
    pthread_mutex_unlock(&desk.lock);
    return result;
}

void desk_release(void) {
    pthread_mutex_lock(&desk.lock);
    if (--desk.users == 0) {
        loop_leave(&desk.member);
        while (desk.visits) end_visit(&desk.visits);
        socket_close(&desk.socket);
        poller_free(&desk.member.poller);
    }
    pthread_mutex_unlock(&desk.lock);
}
