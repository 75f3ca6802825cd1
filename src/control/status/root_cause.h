/* Follows who waits for whom, across communicators, to the root cause of a stall. */
#ifndef COMM_CONTROL_STATUS_ROOT_CAUSE_H
#define COMM_CONTROL_STATUS_ROOT_CAUSE_H

#include "control/status/client.h"

/* If a stall has several root causes, the one that is last in this list is named. */
enum root_cause_kind {
    ROOT_NONE,
    ROOT_DEADLOCK,
    ROOT_STUCK,    /* A rank gets no data, although all ranks that it needs have come. */
    ROOT_ABSENT,   /* A rank has not come, and waits for no one. */
    ROOT_GPU_FULL, /* A rank's kernel finds no room on a shared GPU. */
    ROOT_SILENT,   /* A rank's process does not answer. */
    ROOT_GONE,     /* A rank has died or left. */
};

struct root_cause {
    enum root_cause_kind root;
    const struct status_member *member; /* This is any of a deadlock, and may be NULL in an init. */
    char text[ERROR_MESSAGE_BYTES];
};

/* Starts at the waits of `start`, and asks the processes that it needs. It leaves its flags on the
 * members that it reaches, so each job of a client can be searched only once. A deadlock is
 * described as far as fits in `room` bytes. */
void root_cause_find(struct root_cause *cause, struct status_client *client,
                     const struct status_rank *start, size_t room);

/* Whether a rank has yet to reach the call that `waiter` waits in. `kind` is WAIT_COLLECTIVE or
 * WAIT_GATHER, and both reports are of one communicator. */
bool root_cause_is_behind(const struct rank_report *report, const struct rank_report *waiter,
                          int kind);

/* The kind of the report's longest wait, or -1 if it has none. */
int root_cause_longest_wait(const struct rank_report *report);

/* Appends a phrase such as: a receive from job rank 3 on "pipeline". */
void root_cause_describe_wait(const struct status_rank *place, int kind, char *text, size_t bytes);

#endif
