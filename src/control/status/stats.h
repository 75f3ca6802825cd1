/* Keeps a rank's counts over the recent past, and writes the rank's part of a status report. */
#ifndef COMM_CONTROL_STATUS_STATS_H
#define COMM_CONTROL_STATUS_STATS_H

#include "control/consensus/membership.h"
#include "control/peers/gather.h"
#include "control/peers/progress.h"
#include "control/status/first_nan.h"
#include "control/status/meter.h"

struct stats;

comm_result_t stats_create(struct stats **created, struct context *context,
                           struct progress *progress, const struct gather *gather,
                           const struct losses *losses, const struct membership *membership,
                           const struct first_nan *nan);
void stats_free(struct stats *stats);

/* Reads the journal's counts, and moves the window of the recent past on when that is due. */
void stats_tick(struct stats *stats, int64_t now_ms);

/* Appends a struct rank_report to `ranks`, and a struct link_report for each meter to `links`. */
comm_result_t stats_report(struct stats *stats, struct buffer *ranks, struct buffer *links);

/* Takes the lock. bootstrap.h describes it. */
struct meter *stats_find_meter(struct stats *stats, int peer, bool is_sending,
                               const char *transport);

#endif
