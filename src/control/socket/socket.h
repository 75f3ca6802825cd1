/* Opens non-blocking sockets that no child process inherits, and sets their options.
 *
 * A rank's death is seen as the end of its connections, so a forked child must not keep them. */
#ifndef COMM_CONTROL_SOCKET_SOCKET_H
#define COMM_CONTROL_SOCKET_SOCKET_H

#include "control/socket/address.h"
#include "control/socket/poller.h"
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These two return -1 and set errno on failure. */
int socket_open(int family);
int socket_accept(int listening);

/* How many times this thread has called those two. */
uint64_t socket_count_made(void);

/* Closes `*socket` unless it is -1, which it then becomes. errno is kept. */
void socket_close(int *socket);

/* Does the same, but the other end sees a reset. A rank closes a connection in order only when it
 * is done with the connection for good. */
void socket_reset(int *socket);

enum { SOCKET_PROBE_S = 1, SOCKET_SILENCE_S = 3 };

/* Makes the connection break once the other host has been silent for SOCKET_SILENCE_S. Sending
 * restarts the count, so it may take twice that. The kernel answers the probes for a stopped
 * process. */
void socket_watch_host(int socket);
void socket_unwatch_host(int socket);

/* Makes an idle socket send a keep-alive probe every SOCKET_KEEP_ALIVE_S, and outlast any usual
 * outage.
 */
enum { SOCKET_KEEP_ALIVE_S = 4 };
void socket_keep_alive(int socket);

/* Does the same, but the socket breaks after over `limit_ms` of silence, unless that is zero. */
void socket_keep_alive_until(int socket, int64_t limit_ms);

/* Of the bytes that were written, the first counts those that the other host has not acknowledged,
 * and the second those that have not left this host. */
size_t socket_unacknowledged(int socket);
size_t socket_unsent(int socket);

void socket_set_option(int socket, int level, int name, int value);

/* These are the addresses of a TCP socket, or all zeros if it has none. */
union address socket_own_address(int socket);
union address socket_peer_address(int socket);

/* Whether the other end of a unix socket runs as this process's user. */
bool socket_is_own_users(int socket);

/* Sends a few bytes on a connection whose buffer is still empty. */
bool socket_send_whole(int socket, const void *message, size_t bytes);

/* Continues to read a message of `bytes`, and reads no further. Returns 0 once the message is
 * whole, EAGAIN until then, or another errno. */
int socket_receive_whole(int socket, void *message, size_t bytes, size_t *received);

/* A share of 1/`divisor` of the descriptors that this process may open, between 4 and `most`. */
int socket_budget(int divisor, int most);

#endif
