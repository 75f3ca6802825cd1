/* Follows who waits for whom, across communicators, to the root of a stall. */
#ifndef COMM_CONTROL_STATUS_ROOT_CAUSE_H
#define COMM_CONTROL_STATUS_ROOT_CAUSE_H

#include "control/status/client.h"

/* Where a stall has several roots, the last of these is named. */
enum root_cause_kind {
    ROOT_NONE,
    ROOT_DEADLOCK,
    ROOT_STUCK,  /* all that it needs have come */
    ROOT_ABSENT, /* it waits for no one */
    ROOT_GPU_FULL,
    ROOT_SILENT,
    ROOT_GONE,
};

struct root_cause {
    enum root_cause_kind root;
    const struct status_member *member; /* in a deadlock, one of the cycle */
    char text[WIRE_TEXT_BYTES / 2];
};

/* Starts at the waits of `start` in that communicator, and asks whom it must. Once for the members
 * that it reaches, whose marks it uses. */
void root_cause_find(struct root_cause *cause, struct status_client *client,
                     const struct status_rank *start);

/* The kind of the report's longest wait, or -1. */
int root_cause_longest_wait(const struct rank_report *report);

/* Appends such as: all-reduce #7 of 8 int32 on "tensor"; a receive from job rank 3 on "pipeline".
 */
void root_cause_describe_wait(const struct status_rank *place, int kind, char *text, size_t bytes);

#endif
