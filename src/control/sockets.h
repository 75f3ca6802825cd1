/* Non-blocking sockets that no child process inherits, and waiting for several of them.
 *
 * A rank's death is seen as the end of its connections, so a forked child must not keep them. */
#ifndef COMM_CONTROL_SOCKETS_H
#define COMM_CONTROL_SOCKETS_H

#include "control/socket/address.h"
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These two give -1 and set errno on failure. */
int socket_open(int family);
int socket_accept(int listening);

/* How often this thread has called those. */
uint64_t socket_count_made(void);

/* Closes `*socket` unless it is -1, which it then becomes. errno is kept. */
void socket_close(int *socket);

/* The same, but the other end sees a reset. A rank's connections close in order only when it is
 * done with them for good. */
void socket_reset(int *socket);

enum { SOCKET_PROBE_S = 1, SOCKET_SILENCE_S = 3 };

/* Breaks the connection once its host has been silent for SOCKET_SILENCE_S; sending restarts the
 * count, so at worst for twice that. The kernel answers the probes for a stopped process. */
void socket_watch_host(int socket);
void socket_unwatch_host(int socket);

/* Has an idle socket send a probe every SOCKET_BEAT_S, and outlast any usual outage. */
enum { SOCKET_BEAT_S = 4 };
void socket_keep_beating(int socket);

/* The same, but it breaks once its host has been silent for over `limit_ms`, unless that is 0. */
void socket_beat_until(int socket, int64_t limit_ms);

/* Of the bytes that were written: those that the other host has not confirmed, and those of them
 * that have not left. */
size_t socket_unacknowledged(int socket);
size_t socket_unsent(int socket);

void socket_set_option(int socket, int level, int name, int value);

/* Of a TCP socket; all zeros if it has none. */
union address socket_own_address(int socket);
union address socket_peer_address(int socket);

/* Whether the other end of a unix socket runs as this process's user. */
bool socket_is_own_users(int socket);

/* Sends a few bytes on a connection whose buffer is still empty. */
bool socket_send_whole(int socket, const void *message, size_t bytes);

/* Reads on towards `bytes`, and no further. Gives 0 once whole, EAGAIN until then, or the error. */
int socket_receive_whole(int socket, void *message, size_t bytes, size_t *received);

/* One in `divisor` of the descriptors that this process may open, from 4 to `most`. */
int socket_budget(int divisor, int most);

#define NEVER INT64_MAX

/* When a wait that began at `start_ms` is over; a timeout of zero is off. */
static inline int64_t deadline_after(int64_t start_ms, int64_t timeout_ms) {
    return timeout_ms ? start_ms + timeout_ms : NEVER;
}

/* Starts zeroed. Each round its users say what they wait for; then they ask what became ready. */
struct poller {
    struct pollfd *watched;
    int count, capacity;
    int ready_count; /* after a wait the ready entries come first, until the next watch */
    bool incomplete; /* memory ran out, so everything counts as ready, at short intervals */
    bool has_alarm;
    int64_t alarm_ms;
};

void poller_watch(struct poller *poller, int socket, short events);
void poller_wake_at(struct poller *poller, int64_t time_ms);

/* It may return with nothing ready. */
void poller_wait(struct poller *poller);

/* Its two halves: the first fills in `revents`, and the second lists those that are ready. */
void poller_sleep(struct poller *poller);
void poller_end_round(struct poller *poller);

bool poller_is_ready(const struct poller *poller, int socket);
void poller_free(struct poller *poller);

#endif
