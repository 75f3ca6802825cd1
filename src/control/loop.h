/* A thread that all communicators of a process share, to do what is due and wait for the rest.
 *
 * It runs while it has members. One that has been quiet costs nothing until its alarm or one of its
 * sockets is ready. */
#ifndef COMM_CONTROL_LOOP_H
#define COMM_CONTROL_LOOP_H

#include "comm.h"
#include "control/sockets.h"
#include <stdatomic.h>

enum loop_name {
    LOOP_CONTROL,
    LOOP_LINKS, /* apart, because a device may take seconds over a call */
    LOOP_TRACE, /* and so may a file system */
    LOOP_COUNT
};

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
    uint64_t number;
    uint64_t parked_as; /* zero, or a hash of the sockets that the loop's epoll set has for it */
    int first_polled;   /* where its sockets are in the poll under way, or -1 */
    int64_t stirred_ms;
};

/* The first step follows at once. */
comm_result_t loop_join(struct loop_member *member, enum loop_name name);

/* Asks for a step. From any thread, between joining and leaving; it never blocks. */
void loop_wake(struct loop_member *member);

/* Afterwards `step` is neither running nor called again. The member need not have joined. */
void loop_leave(struct loop_member *member);

/* During a step of `member`: the first of all that share its thread, or NULL if it has none. The
 * others follow by `next`. */
struct loop_member *loop_members(const struct loop_member *member);

static inline bool loop_has(const struct loop_member *member) { return member->loop; }

/* The next multiple of `interval_ms`, so that many members share one waking. */
static inline int64_t loop_next_beat(int64_t now_ms, int64_t interval_ms) {
    return (now_ms / interval_ms + 1) * interval_ms;
}

#endif
