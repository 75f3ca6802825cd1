/* The event loop: a thread that all communicators of a process share, which calls its members back
 * when their sockets are ready or their alarms are due.
 *
 * The thread runs while the loop has members. A member that has been quiet costs nothing until its
 * next event. */
#ifndef COMM_CONTROL_SOCKET_EVENT_LOOP_H
#define COMM_CONTROL_SOCKET_EVENT_LOOP_H

#include "comm.h"
#include "control/socket/socket.h"
#include <pthread.h>
#include <stdatomic.h>

/* Work that may block has a loop of its own, so that it does not hold up the control plane. */
enum event_loop_name {
    EVENT_LOOP_CONTROL,
    EVENT_LOOP_LINKS,  /* It runs failover, in which a device may take seconds over a call. */
    EVENT_LOOP_TRACE,  /* It writes to a file system. */
    EVENT_LOOP_PLUGIN, /* It calls NCCL's network plug-ins when a link closes. */
    EVENT_LOOP_COUNT
};

/* A member is parked when it is stepped after this long without an event. */
enum { EVENT_LOOP_QUIET_MS = 10 };

/* Starts zeroed, but for the first three fields. */
struct event_loop_member {
    /* Acts on what `poller` says is ready, and then tells it what to wait for next. */
    void (*step)(void *context);
    void *context;
    /* If other threads close the member's sockets, they hold this. The loop then holds it during a
     * step, and while it parks the sockets. */
    pthread_mutex_t *lock;
    struct poller poller;

    /* The rest is private. */
    struct event_loop *loop;
    struct event_loop_member *next;
    atomic_bool woken;
    uint64_t number; /* This identifies the member in the events of the loop's epoll set. */
    uint64_t
        parked_as;    /* This is a hash of its sockets in that set, or zero if it is not parked. */
    int first_polled; /* Its sockets start at this index of the poll under way, unless it is -1. */
    int64_t event_ms; /* It was last woken, or had a socket ready, at this time. */
};

/* Adds a member, whose first step follows at once. */
comm_result_t event_loop_join(struct event_loop_member *member, enum event_loop_name name);

/* Asks for a step without blocking. Any thread may call it between joining and leaving. */
void event_loop_wake(struct event_loop_member *member);

/* During a step, this asks for the next one after a pause of well under an alarm's millisecond. */
void event_loop_step_soon(struct event_loop_member *member);

/* Afterwards `step` is neither running nor called again. The member need not have joined. */
void event_loop_leave(struct event_loop_member *member);

/* Calls `visit` with the context of every member, while none is being stepped. Returns whether any
 * call returned true. The loop's own thread must not call it. */
bool event_loop_visit(enum event_loop_name name, bool (*visit)(void *context));

static inline bool event_loop_has(const struct event_loop_member *member) { return member->loop; }

/* Gives the next multiple of `interval_ms`, so that many members share one wake-up. */
static inline int64_t event_loop_next_beat(int64_t now_ms, int64_t interval_ms) {
    return (now_ms / interval_ms + 1) * interval_ms;
}

#endif
