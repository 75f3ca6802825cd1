/* Estimates the time of an operation from its real partition. A wrong estimate costs time, but
 * never changes whether a result is right. */
#ifndef COMM_COLLECTIVES_COST_H
#define COMM_COLLECTIVES_COST_H

#include "collectives/algorithms.h"
#include "collectives/transfer.h"

/* `work` has been partitioned. */
float cost_time_us(const struct plan *plan, const struct work *work);

/* Adds a send to the time of a group's other sends, or a receive to that of its other receives.
 * `*time_us` starts at zero. */
void cost_add_transfer(const struct plan *plan, int rank, const struct transfer *transfer,
                       float *time_us);

#endif
