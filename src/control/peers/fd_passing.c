#include "control/peers/fd_passing.h"
#include "base/system.h"
#include <errno.h>
#include <string.h>

struct offer {
    struct offer *next;
    uint64_t key;
    int descriptor;
};

struct fd_passing {
    struct context *context;
    const struct address_book *book;
    const struct mesh *mesh;
    struct offer *offers;
};

/* The message is one byte, which says whether a descriptor comes with it. */
struct fd_message {
    char byte;
    struct iovec vector;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr header;
};

static void init_message(struct fd_message *message) {
    *message = (struct fd_message){.vector = {&message->byte, 1},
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
    init_message(&message);
    message.byte = offer ? 1 : 0;
    if (offer) {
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

comm_result_t fd_passing_offer(struct fd_passing *passing, uint64_t key, int descriptor) {
    struct offer *offer;
    COMM_TRY(SYSTEM_ALLOCATE(offer, 1));
    pthread_mutex_lock(&passing->context->lock);
    *offer = (struct offer){passing->offers, key, descriptor};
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

static comm_result_t receive_offer(int socket, int *descriptor) {
    struct fd_message message;
    init_message(&message);
    ssize_t got = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EAGAIN) return COMM_IN_PROGRESS;
    if (got <= 0) return error_set(COMM_ERROR_REMOTE, "its connection closed");
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len >= CMSG_LEN(sizeof(int)))
        memcpy(descriptor, CMSG_DATA(rights), sizeof(int));
    if (*descriptor >= 0 || !message.byte) return COMM_SUCCESS;
    errno = EMFILE; /* The kernel drops a descriptor for which it has no free number. */
    return error_from_errno("cannot receive a descriptor");
}

/* Returns COMM_IN_PROGRESS if the communicator fails or time runs out. */
static comm_result_t fetch(const struct fd_passing *passing, struct connector *connector,
                           int *descriptor) {
    int64_t deadline_ms = deadline_after(system_now_ms(), passing->context->settings->timeout_ms);
    struct poller poller = {0};
    int socket = -1;
    comm_result_t result;
    for (;;) {
        result = socket < 0 ? connector_step(connector, &poller, &socket) : COMM_SUCCESS;
        if (result == COMM_SUCCESS) result = receive_offer(socket, descriptor);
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

comm_result_t fd_passing_fetch(struct fd_passing *passing, int peer, uint64_t key,
                               int *descriptor) {
    *descriptor = -1;
    struct connector *connector;
    COMM_TRY(connector_start(
        &connector, &passing->book->endpoints[peer], passing->context->secret,
        (struct greeting){PURPOSE_DESCRIPTOR, passing->context->rank, key},
        &(struct connector_options){.patience_ms = context_patience_ms(passing->context)}));
    comm_result_t result = fetch(passing, connector, descriptor);
    connector_free(connector);
    if (result == COMM_SUCCESS) return result;
    if (result == COMM_ERROR_REMOTE) await_explanation(passing, peer);
    COMM_TRY(failure_check(passing->context->failure));
    if (result != COMM_IN_PROGRESS) return address_book_explain_failure(result, peer);
    return error_set(COMM_ERROR_TIMEOUT, "rank %d does not respond (COMM_TIMEOUT). Is it stopped?",
                     peer);
}
