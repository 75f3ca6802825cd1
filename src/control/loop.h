/* The event loop: a thread that all communicators of a process share, which calls its members back
 * when their sockets are ready or their alarms are due.
 *
 * The thread runs while the loop has members. A member that has been quiet costs nothing until its
 * next event. */
#ifndef COMM_CONTROL_LOOP_H
#define COMM_CONTROL_LOOP_H

#include "comm.h"
#include "control/sockets.h"
#include <stdatomic.h>

/* Work that may block has a loop of its own, so that it does not hold up the control plane. */
enum loop_name {
    LOOP_CONTROL,
    LOOP_LINKS,  /* It runs failover, in which a device may take seconds over a call. */
    LOOP_TRACE,  /* It writes to a file system. */
    LOOP_PLUGIN, /* It calls NCCL's network plug-ins when a link closes. */
    LOOP_COUNT
};

/* A member is parked when it is stepped after this long without an event. */
enum { LOOP_QUIET_MS = 10 };

/* Starts zeroed, but for the first two fields. */
struct loop_member {
    /* Acts on what `poller` says is ready, and then tells it what to wait for next. */
    void (*step)(void *context);
    void *context;
    struct poller poller;

    /* The rest is private. */
    struct loop *loop;
    struct loop_member *next;
    atomic_bool woken;
    uint64_t number; /* This identifies the member in the events of the loop's epoll set. */
    uint64_t
        parked_as;    /* This is a hash of its sockets in that set, or zero if it is not parked. */
    int first_polled; /* Its sockets start at this index of the poll under way, unless it is -1. */
    int64_t event_ms; /* It was last woken, or had a socket ready, at this time. */
};

/* Adds a member, whose first step follows at once. */
comm_result_t loop_join(struct loop_member *member, enum loop_name name);

/* Asks for a step without blocking. Any thread may call it between joining and leaving. */
void loop_wake(struct loop_member *member);

/* During a step, this asks for the next one after a pause of well under an alarm's millisecond. */
void loop_step_soon(struct loop_member *member);

/* Afterwards `step` is neither running nor called again. The member need not have joined. */
void loop_leave(struct loop_member *member);

/* Calls `visit` with the context of every member, while none is being stepped. Returns whether any
 * call returned true. The loop's own thread must not call it. */
bool loop_visit(enum loop_name name, bool (*visit)(void *context));

/* During a step of `member`, this gives the first member of its loop, or NULL if it has no loop.
 * The others follow by `next`. */
struct loop_member *loop_members(const struct loop_member *member);

static inline bool loop_has(const struct loop_member *member) { return member->loop; }

/* Gives the next multiple of `interval_ms`, so that many members share one wake-up. */
static inline int64_t loop_next_beat(int64_t now_ms, int64_t interval_ms) {
    return (now_ms / interval_ms + 1) * interval_ms;
}

#endif
