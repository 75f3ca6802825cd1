#include "control/socket/socket.h"
#include "base/descriptors.h"
#include "base/system.h"
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

/* This is held across a fork, and from making a socket until it is recorded, so that a child closes
 * every one. */
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static bool *is_ours;
static int registry_size;

static void lock_registry(void) { pthread_mutex_lock(&registry_lock); }
static void unlock_registry(void) { pthread_mutex_unlock(&registry_lock); }

static void close_all_in_child(void) {
    for (int socket = 0; socket < registry_size; socket++) {
        if (is_ours[socket]) close(socket);
        is_ours[socket] = false;
    }
    unlock_registry();
}

static void watch_forks(void) {
    pthread_atfork(lock_registry, unlock_registry, close_all_in_child);
}

static void begin_socket(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock_registry();
}

static bool grow_registry(int size) {
    bool *grown = realloc(is_ours, size);
    if (!grown) return false;
    memset(grown + registry_size, 0, size - registry_size);
    is_ours = grown;
    registry_size = size;
    return true;
}

static _Thread_local uint64_t sockets_made;

uint64_t socket_count_made(void) { return sockets_made; }

static int finish_socket(int socket) {
    sockets_made++;
    if (socket >= registry_size && !grow_registry(2 * socket + 1024)) {
        close(socket);
        socket = -1;
        errno = ENOMEM;
    }
    if (socket >= 0) is_ours[socket] = true;
    unlock_registry();
    if (socket < 0) return socket;
    socket_set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    descriptors_allow(socket + 1);
    return socket;
}

int socket_open(int family) {
    begin_socket();
    return finish_socket(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

int socket_accept(int listening) {
    begin_socket();
    return finish_socket(accept4(listening, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

void socket_close(int *socket) {
    if (*socket < 0) return;
    int saved_errno = errno;
    lock_registry();
    if (*socket < registry_size) is_ours[*socket] = false;
    close(*socket);
    unlock_registry();
    *socket = -1;
    errno = saved_errno;
}

void socket_set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

void socket_reset(int *socket) {
    struct linger at_once = {.l_onoff = 1};
    if (*socket >= 0) setsockopt(*socket, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    socket_close(socket);
}

void socket_watch_host(int socket) {
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, SOCKET_PROBE_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, SOCKET_PROBE_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, SOCKET_SILENCE_S * 1000);
    socket_set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void socket_unwatch_host(int socket) {
    enum { LINUX_IDLE_S = 7200, LINUX_INTERVAL_S = 75 }; /* A plug-in may rely on these. */
    socket_set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 0);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, LINUX_IDLE_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, LINUX_INTERVAL_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
}

void socket_keep_alive(int socket) {
    enum { MOST_PROBES = 127 };
    socket_set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, SOCKET_KEEP_ALIVE_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, SOCKET_KEEP_ALIVE_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, MOST_PROBES);
    socket_set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void socket_keep_alive_until(int socket, int64_t limit_ms) {
    socket_keep_alive(socket);
    /* The kernel counts from the last answer, which may be one probe interval before the outage. */
    int64_t whole_ms = limit_ms ? limit_ms + SOCKET_KEEP_ALIVE_S * 1000 + 1000 : INT_MAX;
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, SOCKET_PROBE_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)MIN(whole_ms, INT_MAX));
}

static size_t queued_bytes(int socket, unsigned long request) {
    int bytes = 0;
    return ioctl(socket, request, &bytes) == 0 ? bytes : 0;
}

size_t socket_unacknowledged(int socket) { return queued_bytes(socket, SIOCOUTQ); }
size_t socket_unsent(int socket) { return queued_bytes(socket, SIOCOUTQNSD); }

union address socket_own_address(int socket) {
    union address address = {0};
    if (getsockname(socket, &address.any, &(socklen_t){sizeof address})) return address;
    return address_from_socket(&address.any);
}

union address socket_peer_address(int socket) {
    union address address = {0};
    if (getpeername(socket, &address.any, &(socklen_t){sizeof address})) return address;
    return address_from_socket(&address.any);
}

bool socket_is_own_users(int socket) {
    struct ucred peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.uid == geteuid();
}

bool socket_send_whole(int socket, const void *message, size_t bytes) {
    return send(socket, message, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

int socket_receive_whole(int socket, void *message, size_t bytes, size_t *received) {
    ssize_t got = recv(socket, (char *)message + *received, bytes - *received, 0);
    if (got <= 0) return got < 0 ? errno : ECONNRESET;
    *received += got;
    return *received == bytes ? 0 : EAGAIN;
}

int socket_budget(int divisor, int most) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    return (int)MAX(4, MIN(limit.rlim_cur / divisor, (rlim_t)most));
}
