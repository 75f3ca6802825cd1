/* Finds the rank that has made a job's first NaN or infinity, which then reports it.
 *
 * A reduction gives the NaN to all of its ranks, and so their later inputs have one too. Within a
 * communicator, the earliest collective and then the lowest rank counts. That rank keeps quiet too
 * if it had been in such a collective of another communicator before. */
#ifndef COMM_CONTROL_STATUS_FIRST_NAN_H
#define COMM_CONTROL_STATUS_FIRST_NAN_H

#include "control/peers/mesh.h"
#include "control/status/report.h"

struct first_nan;

/* This also tells the engine whether to look for NaNs. */
comm_result_t first_nan_create(struct first_nan **created, struct context *context,
                               struct mesh *mesh);
void first_nan_free(struct first_nan *nan);

void first_nan_tick(struct first_nan *nan, int64_t now_ms);
void first_nan_receive(struct first_nan *nan, const struct nan_claim *claim);

/* Fills in the report's `nan`, if this rank has reported one. */
void first_nan_report(const struct first_nan *nan, struct rank_report *report);

/* A rank that leaves calls this without the lock. It waits a moment if a report is still due. */
void first_nan_flush(struct first_nan *nan);

#endif
