/* Remembers how much a rank has waited in the recent past, and which long waits are usual for it.
 */
#ifndef COMM_CONTROL_STATUS_HISTORY_H
#define COMM_CONTROL_STATUS_HISTORY_H

#include "control/status/report.h"

/* The rank's counts since init, as they were at one time. */
struct snapshot {
    int64_t ms;
    uint64_t waited_us, collectives, transfers;
    int64_t wait_ms; /* Its longest current wait had lasted this long. */
};

enum { LENGTH_CLASSES = 14 };

/* For each class, the two latest spans of time that were at least that long. The older is first. */
struct recurrence {
    struct {
        int64_t ended_ms, ms;
    } latest[LENGTH_CLASSES][2];
};

/* It starts zeroed. */
struct history {
    struct snapshot now, samples[REPORT_SAMPLES]; /* The latest sample is first. */
    int sample_count;
    int64_t begun_ms;    /* The history began at this time, or began anew after a pause. */
    int64_t pause_ms;    /* That pause was this long. */
    int64_t progress_ms; /* An operation was last seen to start or to end at this time. */
    struct recurrence waits, gaps;
};

void history_add(struct history *history, const struct snapshot *snapshot);

/* Fills in the report from `usual_wait_s` on. It has its identity and its period already. */
void history_report(const struct history *history, struct rank_report *report);

#endif
