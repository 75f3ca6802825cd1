#include "control/peers/fd_passing.h"
#include "base/system.h"
#include <errno.h>
#include <string.h>

/* A connection between hosts may be reset before its reply has come. */
enum { TRIES_BETWEEN_HOSTS = 4 };

/* A descriptor may come with it. */
struct reply {
    char is_offered;
    char bytes[OFFERED_BYTES];
};

struct offer {
    struct offer *next;
    uint64_t key;
    int descriptor; /* or -1 */
    struct reply reply;
};

struct fd_passing {
    struct context *context;
    const struct address_book *book;
    const struct mesh *mesh;
    struct offer *offers;
};

struct fetched {
    struct reply reply;
    size_t received_bytes;
    int descriptor;
    bool is_cut_short;
};

struct fd_message {
    struct iovec vector;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr header;
};

static void init_message(struct fd_message *message, void *data, size_t bytes) {
    *message = (struct fd_message){.vector = {data, bytes},
                                   .header = {.msg_iov = &message->vector,
                                              .msg_iovlen = 1,
                                              .msg_control = message->control,
                                              .msg_controllen = sizeof message->control}};
}

static struct offer **find_offer(struct fd_passing *passing, uint64_t key) {
    struct offer **place = &passing->offers;
    while (*place && (*place)->key != key) place = &(*place)->next;
    return place;
}

static void send_offer(const struct offer *offer, int socket) {
    struct fd_message message;
    struct reply reply = offer ? offer->reply : (struct reply){0};
    init_message(&message, &reply, sizeof reply);
    if (offer && offer->descriptor >= 0) {
        struct cmsghdr *rights = (struct cmsghdr *)message.control;
        *rights = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &offer->descriptor, sizeof(int));
    } else {
        message.header.msg_controllen = 0;
    }
    sendmsg(socket, &message.header, MSG_NOSIGNAL);
}

void fd_passing_accept(struct fd_passing *passing, int socket, const struct greeting *greeting) {
    send_offer(*find_offer(passing, greeting->tag), socket);
    socket_close(&socket);
}

static void remove_offer(struct offer **place) {
    struct offer *offer = *place;
    *place = offer->next;
    free(offer);
}

comm_result_t fd_passing_create(struct fd_passing **created, struct context *context,
                                const struct address_book *book, const struct mesh *mesh) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct fd_passing){context, book, .mesh = mesh};
    return COMM_SUCCESS;
}

void fd_passing_free(struct fd_passing *passing) {
    while (passing && passing->offers) remove_offer(&passing->offers);
    free(passing);
}

comm_result_t fd_passing_offer(struct fd_passing *passing, uint64_t key, int descriptor,
                               const void *bytes) {
    struct offer *offer;
    COMM_TRY(SYSTEM_ALLOCATE(offer, 1));
    pthread_mutex_lock(&passing->context->lock);
    *offer = (struct offer){passing->offers, key, descriptor, {.is_offered = true}};
    if (bytes) memcpy(offer->reply.bytes, bytes, OFFERED_BYTES);
    passing->offers = offer;
    pthread_mutex_unlock(&passing->context->lock);
    return COMM_SUCCESS;
}

void fd_passing_withdraw(struct fd_passing *passing, uint64_t key) {
    pthread_mutex_lock(&passing->context->lock);
    struct offer **place = find_offer(passing, key);
    if (*place) remove_offer(place);
    pthread_mutex_unlock(&passing->context->lock);
}

static comm_result_t receive_offer(int socket, struct fetched *fetched) {
    struct fd_message message;
    init_message(&message, (char *)&fetched->reply + fetched->received_bytes,
                 sizeof fetched->reply - fetched->received_bytes);
    ssize_t got = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EAGAIN) return COMM_IN_PROGRESS;
    fetched->is_cut_short = got <= 0;
    if (got <= 0) return error_set(COMM_ERROR_REMOTE, "its connection closed");
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len >= CMSG_LEN(sizeof(int)))
        memcpy(&fetched->descriptor, CMSG_DATA(rights), sizeof(int));
    fetched->received_bytes += got;
    return fetched->received_bytes < sizeof fetched->reply ? COMM_IN_PROGRESS : COMM_SUCCESS;
}

/* Returns COMM_IN_PROGRESS if the communicator fails or time runs out. */
static comm_result_t fetch(const struct fd_passing *passing, struct connector *connector,
                           struct fetched *fetched) {
    int64_t deadline_ms = deadline_after(system_now_ms(), passing->context->settings->timeout_ms);
    struct poller poller = {0};
    int socket = -1;
    comm_result_t result;
    for (;;) {
        result = socket < 0 ? connector_step(connector, &poller, &socket) : COMM_SUCCESS;
        if (result == COMM_SUCCESS) result = receive_offer(socket, fetched);
        int64_t now_ms = system_now_ms();
        if (result != COMM_IN_PROGRESS || context_has_failed(passing->context) ||
            now_ms >= deadline_ms)
            break;
        connector_watch(connector, &poller);
        poller_watch(&poller, socket, POLLIN);
        poller_wake_at(&poller, now_ms + TICK_MS);
        poller_wait(&poller);
    }
    socket_close(&socket);
    poller_free(&poller);
    return result;
}

static void await_explanation(struct fd_passing *passing, int peer) {
    for (int64_t end_ms = system_now_ms() + EXPLANATION_MS; system_now_ms() < end_ms;) {
        pthread_mutex_lock(&passing->context->lock);
        bool has_left = mesh_presence(passing->mesh, peer) == PEER_LEFT;
        pthread_mutex_unlock(&passing->context->lock);
        if (has_left || context_has_failed(passing->context)) return;
        system_sleep_us(5000);
    }
}

static comm_result_t ask(struct fd_passing *passing, int peer, enum purpose purpose, uint64_t key,
                         struct fetched *fetched) {
    comm_result_t result;
    int tries = purpose == PURPOSE_BYTES ? TRIES_BETWEEN_HOSTS : 1;
    do {
        *fetched = (struct fetched){.descriptor = -1};
        struct connector *connector;
        COMM_TRY(connector_start(
            &connector, &passing->book->endpoints[peer], passing->context->secret,
            (struct greeting){purpose, passing->context->rank, key},
            &(struct connector_options){.patience_ms = context_patience_ms(passing->context)}));
        result = fetch(passing, connector, fetched);
        connector_free(connector);
    } while (fetched->is_cut_short && --tries > 0);
    if (result == COMM_SUCCESS) return result;
    if (result == COMM_ERROR_REMOTE) await_explanation(passing, peer);
    COMM_TRY(failure_check(passing->context->failure));
    if (result != COMM_IN_PROGRESS) return address_book_explain_failure(result, peer);
    return error_set(COMM_ERROR_TIMEOUT, "rank %d does not respond (COMM_TIMEOUT). Is it stopped?",
                     peer);
}

comm_result_t fd_passing_fetch(struct fd_passing *passing, int peer, uint64_t key,
                               int *descriptor) {
    struct fetched fetched;
    comm_result_t result = ask(passing, peer, PURPOSE_DESCRIPTOR, key, &fetched);
    *descriptor = fetched.descriptor;
    if (result != COMM_SUCCESS || *descriptor >= 0 || !fetched.reply.is_offered) return result;
    errno = EMFILE; /* The kernel drops a descriptor for which it has no free number. */
    return error_from_errno("cannot receive a descriptor");
}

comm_result_t fd_passing_fetch_bytes(struct fd_passing *passing, int peer, uint64_t key,
                                     void *bytes, bool *is_offered) {
    struct fetched fetched;
    COMM_TRY(ask(passing, peer, PURPOSE_BYTES, key, &fetched));
    memcpy(bytes, fetched.reply.bytes, OFFERED_BYTES);
    *is_offered = fetched.reply.is_offered;
    return COMM_SUCCESS;
}

comm_result_t fd_passing_explain_withdrawal(struct fd_passing *passing, int peer) {
    await_explanation(passing, peer);
    COMM_TRY(failure_check(passing->context->failure));
    return error_set(COMM_ERROR_REMOTE, "rank %d failed while sharing memory", peer);
}
