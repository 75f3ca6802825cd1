/* Descriptors that a rank offers to the others of its host, which fetch them over a unix socket. */
#include "base/system.h"
#include "control/control.h"
#include <errno.h>
#include <string.h>

struct descriptor_offer {
    struct descriptor_offer *next;
    uint64_t key;
    int descriptor;
};

/* One byte, with room for a descriptor beside it. */
struct parcel {
    char byte;
    struct iovec vector;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr header;
};

static void parcel_init(struct parcel *parcel) {
    *parcel = (struct parcel){.vector = {&parcel->byte, 1},
                              .header = {.msg_iov = &parcel->vector,
                                         .msg_iovlen = 1,
                                         .msg_control = parcel->control,
                                         .msg_controllen = sizeof parcel->control}};
}

static struct descriptor_offer **find_offer(struct bootstrap *peers, uint64_t key) {
    struct descriptor_offer **place = &peers->offers;
    while (*place && (*place)->key != key) place = &(*place)->next;
    return place;
}

static void send_offer(const struct descriptor_offer *offer, int socket) {
    struct parcel parcel;
    parcel_init(&parcel);
    parcel.byte = offer ? 1 : 0;
    if (offer) {
        struct cmsghdr *rights = (struct cmsghdr *)parcel.control;
        *rights = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &offer->descriptor, sizeof(int));
    } else {
        parcel.header.msg_controllen = 0;
    }
    sendmsg(socket, &parcel.header, MSG_NOSIGNAL);
}

void offers_admit(struct bootstrap *peers, int socket, const struct greeting *greeting) {
    send_offer(*find_offer(peers, greeting->tag), socket);
    socket_close(&socket);
}

static void remove_offer(struct descriptor_offer **place) {
    struct descriptor_offer *offer = *place;
    *place = offer->next;
    free(offer);
}

void offers_free(struct bootstrap *peers) {
    while (peers->offers) remove_offer(&peers->offers);
}

comm_result_t bootstrap_offer_descriptor(struct bootstrap *peers, uint64_t key, int descriptor) {
    struct descriptor_offer *offer;
    COMM_TRY(SYSTEM_ALLOCATE(offer, 1));
    pthread_mutex_lock(&peers->lock);
    *offer = (struct descriptor_offer){peers->offers, key, descriptor};
    peers->offers = offer;
    pthread_mutex_unlock(&peers->lock);
    return COMM_SUCCESS;
}

void bootstrap_withdraw_descriptor(struct bootstrap *peers, uint64_t key) {
    pthread_mutex_lock(&peers->lock);
    struct descriptor_offer **place = find_offer(peers, key);
    if (*place) remove_offer(place);
    pthread_mutex_unlock(&peers->lock);
}

static comm_result_t receive_offer(int socket, int *descriptor) {
    struct parcel parcel;
    parcel_init(&parcel);
    ssize_t got = recvmsg(socket, &parcel.header, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EAGAIN) return COMM_IN_PROGRESS;
    if (got <= 0) return error_set(COMM_ERROR_REMOTE, "its connection closed");
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&parcel.header);
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len >= CMSG_LEN(sizeof(int)))
        memcpy(descriptor, CMSG_DATA(rights), sizeof(int));
    if (*descriptor >= 0 || !parcel.byte) return COMM_SUCCESS;
    errno = EMFILE; /* the kernel drops what it has no number for */
    return error_from_errno("cannot receive a descriptor");
}

/* Gives COMM_IN_PROGRESS if the communicator fails or time runs out. */
static comm_result_t fetch(const struct bootstrap *peers, struct connector *connector,
                           int *descriptor) {
    int64_t deadline_ms = deadline_after(system_now_ms(), peers->owner.settings->timeout_ms);
    struct poller poller = {0};
    int socket = -1;
    comm_result_t result;
    for (;;) {
        result = socket < 0 ? connector_step(connector, &poller, &socket) : COMM_SUCCESS;
        if (result == COMM_SUCCESS) result = receive_offer(socket, descriptor);
        int64_t now_ms = system_now_ms();
        if (result != COMM_IN_PROGRESS || control_has_failed(peers) || now_ms >= deadline_ms) break;
        connector_watch(connector, &poller);
        poller_watch(&poller, socket, POLLIN);
        poller_wake_at(&poller, now_ms + TICK_MS);
        poller_wait(&poller);
    }
    socket_close(&socket);
    poller_free(&poller);
    return result;
}

static void await_explanation(struct bootstrap *peers, int peer) {
    for (int64_t end_ms = system_now_ms() + EXPLANATION_MS; system_now_ms() < end_ms;) {
        pthread_mutex_lock(&peers->lock);
        bool has_left = peers->sightings[peer].presence == LEFT;
        pthread_mutex_unlock(&peers->lock);
        if (has_left || control_has_failed(peers)) return;
        system_sleep_us(5000);
    }
}

comm_result_t bootstrap_fetch_descriptor(struct bootstrap *peers, int peer, uint64_t key,
                                         int *descriptor) {
    *descriptor = -1;
    struct connector *connector;
    COMM_TRY(
        connector_start(&connector, &peers->endpoints[peer], peers->secret,
                        (struct greeting){PURPOSE_DESCRIPTOR, peers->rank, key},
                        &(struct connector_options){.patience_ms = control_patience_ms(peers)}));
    comm_result_t result = fetch(peers, connector, descriptor);
    connector_free(connector);
    if (result == COMM_SUCCESS) return result;
    if (result == COMM_ERROR_REMOTE) await_explanation(peers, peer);
    COMM_TRY(failure_check(peers->owner.failure));
    if (result != COMM_IN_PROGRESS) return handover_explain(result, peer);
    return error_set(COMM_ERROR_TIMEOUT, "rank %d does not respond (COMM_TIMEOUT). Is it stopped?",
                     peer);
}
