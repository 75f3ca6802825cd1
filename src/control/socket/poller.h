/* Waits for several sockets and a deadline at once. */
#ifndef COMM_CONTROL_SOCKET_POLLER_H
#define COMM_CONTROL_SOCKET_POLLER_H

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

#define NEVER INT64_MAX

/* The time at which a wait that began at `start_ms` is over. A timeout of zero never ends. */
static inline int64_t deadline_after(int64_t start_ms, int64_t timeout_ms) {
    return timeout_ms ? start_ms + timeout_ms : NEVER;
}

/* It starts zeroed. In each round its users say what they wait for, and then ask what is ready. */
struct poller {
    struct pollfd *watched;
    int count, capacity;
    int ready_count; /* After a wait, and until the next watch, the ready entries come first. */
    bool incomplete; /* Memory ran out, so every socket counts as ready, at short intervals. */
    bool has_alarm;
    int64_t alarm_ms;
};

void poller_watch(struct poller *poller, int socket, short events);
void poller_wake_at(struct poller *poller, int64_t time_ms);

/* It may return with nothing ready. */
void poller_wait(struct poller *poller);

/* These are the two halves of a wait. The first fills in `revents`, and the second lists the
 * sockets that are ready. */
void poller_sleep(struct poller *poller);
void poller_end_round(struct poller *poller);

bool poller_is_ready(const struct poller *poller, int socket);
void poller_free(struct poller *poller);

#endif
