/* Reports a long wait: as a warning after COMM_STALL_WARNING, and as an error after COMM_TIMEOUT.
 *
 * One of the waiting ranks claims the report. It asks the ranks' processes what they are doing, in
 * the same way as comm-status, and then names the missing ranks and the root cause. */
#ifndef COMM_CONTROL_STATUS_STALL_H
#define COMM_CONTROL_STATUS_STALL_H

#include "control/peers/progress.h"
#include "control/status/report.h"

struct wait {
    int kind; /* This is an enum wait_kind, or WAIT_GATHER. */
    int peer;
    int64_t ms; /* It has lasted this long. Zero means that there is no wait. */
};

struct stall;

comm_result_t stall_create(struct stall **created, struct context *context,
                           const struct address_book *book, struct mesh *mesh,
                           struct failures *failures, struct progress *progress);
void stall_free(struct stall *stall);

/* `longest` is this rank's longest current wait. */
void stall_tick(struct stall *stall, const struct wait *longest, int64_t now_ms);

void stall_receive_claim(struct stall *stall, const struct stall_claim *claim);

/* Appends what a rank waits in, such as "all-reduce #7 of 8 int32" or "a send to rank 2". `latest`
 * is that rank's latest collective. */
void stall_describe_wait(const struct wait *wait, const struct operation *latest, char *text,
                         size_t bytes);

/* Appends a rank's progress, such as "last started all-reduce #6 of 8 int32". */
void stall_describe_progress(const struct peer_progress *progress, char *text, size_t bytes);

#endif
