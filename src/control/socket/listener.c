#include "control/socket/listener.h"
#include "base/error.h"
#include "base/system.h"
#include <errno.h>
#include <string.h>
#include <sys/param.h>

enum {
    HANDSHAKE_MS = 10000,
    CROWD_MS = 50, /* While ranks are getting in, no connection is dropped before this. */
    ACCEPTS_PER_STEP = 16,
    BACKLOG = 65535,
};

struct pending {
    int socket;
    int64_t accepted_ms;
    struct challenge challenge;
    struct hello hello;
    size_t received;
};

struct listener {
    int socket_count, sockets[ENDPOINT_MAX_ADDRESSES + 1]; /* One may be a unix socket. */
    struct auth_key key, observer_key;
    uint64_t name;
    listener_recognise *recognise;
    listener_admit *admit;
    void *context;
    int64_t admitted_ms, paused_until_ms;
    int count, capacity;
    struct pending pending[LISTENER_MAX_PENDING]; /* The oldest is first. */
};

static int listen_at(const union address *address) {
    int socket = socket_open(address->any.sa_family);
    if (socket < 0) return -1;
    socket_set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    socket_set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(socket, &address->any, sizeof *address) || listen(socket, BACKLOG))
        socket_close(&socket);
    return socket;
}

static bool add_socket(struct listener *listener, union address address, uint16_t *port) {
    address.v4.sin_port = htons(*port);
    int socket = listen_at(&address);
    if (socket < 0) return false;
    listener->sockets[listener->socket_count++] = socket;
    *port = ntohs(socket_own_address(socket).v4.sin_port);
    return true;
}

static void close_sockets(struct listener *listener) {
    while (listener->socket_count > 0) socket_close(&listener->sockets[--listener->socket_count]);
}

/* Returns false with errno set. An address that this host does not have at present is skipped. */
static bool listen_on_port(struct listener *listener, struct endpoint *endpoint, bool only_listed) {
    uint16_t *port = &endpoint->port;
    if (!only_listed)
        return add_socket(listener, (union address){.any.sa_family = AF_INET6}, port) ||
               (errno != EADDRINUSE &&
                add_socket(listener, (union address){.any.sa_family = AF_INET}, port));
    union address addresses[ENDPOINT_MAX_ADDRESSES];
    for (int i = 0, count = endpoint_addresses(endpoint, addresses); i < count; i++)
        if (!add_socket(listener, addresses[i], port) && errno != EADDRNOTAVAIL) return false;
    return listener->socket_count > 0;
}

static comm_result_t listen_in_range(struct listener *listener, struct endpoint *endpoint,
                                     const struct listener_options *options) {
    int first = options->port_range[0], last = options->port_range[1];
    int tries = first ? last - first + 1 : 8;
    for (int i = 0; i < tries; i++) {
        /* Starting at random keeps the ranks of a host from all trying the same ports. */
        endpoint->port = first ? first + (int)((endpoint->name % tries + i) % tries) : 0;
        bool listens = listen_on_port(listener, endpoint, options->only_listed);
        if (listens && endpoint->port != options->reserved_port) return COMM_SUCCESS;
        if (!listens && errno != EADDRINUSE) return error_from_errno("cannot listen for ranks");
        close_sockets(listener);
    }
    if (!first) return error_set(COMM_ERROR_SYSTEM, "cannot listen for ranks: no port is free");
    return error_set(COMM_ERROR_SYSTEM, "no port from %d to %d is free", first, last);
}

comm_result_t listener_open(struct listener **opened, struct endpoint *endpoint,
                            const struct listener_options *options) {
    struct listener *listener;
    COMM_TRY(SYSTEM_ALLOCATE(listener, 1));
    listener->key = endpoint_key(endpoint, options->secret);
    listener->observer_key = endpoint_key(endpoint, auth_observer_secret(options->secret));
    listener->name = endpoint->name;
    listener->recognise = options->recognise;
    listener->admit = options->admit;
    listener->context = options->context;
    listener->capacity = socket_budget(16, LISTENER_MAX_PENDING);
    comm_result_t result = listen_in_range(listener, endpoint, options);
    if (result == COMM_SUCCESS && options->also_local) {
        union address address = endpoint_local_address(endpoint);
        int socket = listener->sockets[listener->socket_count++] = listen_at(&address);
        if (socket < 0) result = error_from_errno("cannot listen on a unix socket");
    }
    if (result == COMM_SUCCESS)
        *opened = listener;
    else
        listener_close(listener);
    return result;
}

void listener_close(struct listener *listener) {
    if (!listener) return;
    close_sockets(listener);
    for (int i = 0; i < listener->count; i++) socket_close(&listener->pending[i].socket);
    free(listener);
}

static void drop(struct listener *listener, int index) {
    struct pending *pending = &listener->pending[index];
    socket_close(&pending->socket);
    memmove(pending, pending + 1, (--listener->count - index) * sizeof *pending);
}

/* Returns false once the connection has been passed on or has failed. */
static bool read_hello(struct listener *listener, struct pending *pending, int64_t now_ms) {
    struct hello *hello = &pending->hello;
    int error = socket_receive_whole(pending->socket, hello, sizeof *hello, &pending->received);
    if (error) return error == EAGAIN;
    const struct challenge *challenge = &pending->challenge;
    struct auth_key key =
        hello->greeting.purpose == PURPOSE_STATUS ? listener->observer_key : listener->key;
    bool is_authentic = listener->recognise
                            ? listener->recognise(listener->context, challenge, hello, &key)
                            : hello->mac == auth_mac(key, AUTH_CONNECTOR, challenge, hello);
    uint64_t mac = is_authentic ? auth_mac(key, AUTH_LISTENER, challenge, hello) : 0;
    if (socket_send_whole(pending->socket, &mac, sizeof mac) && is_authentic) {
        listener->admitted_ms = now_ms;
        listener->admit(listener->context, pending->socket, &hello->greeting, key);
        pending->socket = -1;
    }
    return false;
}

/* The oldest pending connection is dropped at once, since it is likely a stranger. But while others
 * are being admitted, the crowd consists of ranks, so new connections wait. A rank that is dropped
 * connects again. */
static bool make_room(struct listener *listener, int64_t now_ms) {
    int64_t safe_until_ms = MIN(listener->pending[0].accepted_ms, listener->admitted_ms) + CROWD_MS;
    if (now_ms < safe_until_ms) {
        listener->paused_until_ms = safe_until_ms;
        return false;
    }
    drop(listener, 0);
    return true;
}

static comm_result_t accept_some(struct listener *listener, int listening, int64_t now_ms) {
    for (int i = 0; i < MIN(ACCEPTS_PER_STEP, listener->capacity / 2); i++) {
        /* Only the first accept is sure to find a connection, so only it may displace another. */
        if (listener->count == listener->capacity && (i > 0 || !make_room(listener, now_ms))) break;
        struct pending pending = {.accepted_ms = now_ms, .challenge = {AUTH_MAGIC, listener->name}};
        COMM_TRY(system_random(&pending.challenge.nonce, sizeof pending.challenge.nonce));
        pending.socket = socket_accept(listening);
        if (pending.socket < 0) {
            bool is_exhausted =
                errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS;
            if (!is_exhausted || i > 0) break;
            listener->paused_until_ms = now_ms + CROWD_MS;
            if (!listener->count) return error_from_errno("cannot accept a connection");
            if (now_ms >= listener->pending[0].accepted_ms + CROWD_MS) drop(listener, 0);
            break;
        }
        if (socket_send_whole(pending.socket, &pending.challenge, sizeof pending.challenge))
            listener->pending[listener->count++] = pending;
        else
            socket_close(&pending.socket);
    }
    return COMM_SUCCESS;
}

comm_result_t listener_step(struct listener *listener, const struct poller *poller) {
    if (!listener) return COMM_SUCCESS;
    int64_t now_ms = system_now_ms();
    for (int i = listener->count - 1; i >= 0; i--) {
        struct pending *pending = &listener->pending[i];
        bool is_overdue = now_ms >= pending->accepted_ms + HANDSHAKE_MS;
        if (!is_overdue && !poller_is_ready(poller, pending->socket)) continue;
        if (read_hello(listener, pending, now_ms) && !is_overdue) continue;
        drop(listener, i);
        listener->paused_until_ms = 0;
    }
    for (int i = 0; i < listener->socket_count; i++)
        if (now_ms >= listener->paused_until_ms && poller_is_ready(poller, listener->sockets[i]))
            COMM_TRY(accept_some(listener, listener->sockets[i], now_ms));
    return COMM_SUCCESS;
}

void listener_watch(const struct listener *listener, struct poller *poller) {
    if (!listener) return;
    if (system_now_ms() < listener->paused_until_ms)
        poller_wake_at(poller, listener->paused_until_ms);
    else
        for (int i = 0; i < listener->socket_count; i++)
            poller_watch(poller, listener->sockets[i], POLLIN);
    for (int i = 0; i < listener->count; i++)
        poller_watch(poller, listener->pending[i].socket, POLLIN);
    if (listener->count) poller_wake_at(poller, listener->pending[0].accepted_ms + HANDSHAKE_MS);
}
