/* Puts into words what a dispatch, a combine or an all-to-all-v has found wrong. */
#ifndef COMM_CONTROL_STATUS_MOE_FAULT_H
#define COMM_CONTROL_STATUS_MOE_FAULT_H

#include "base/error.h"
#include "base/journal.h"

/* Makes the journal's FAULT_MOE the thread's pending error. */
comm_result_t moe_fault_describe(const struct journal *journal, int rank);

/* The same for a rank at `position` whose peer has started a collective in place of that call. */
comm_result_t moe_fault_describe_order(int rank, uint64_t position, int peer,
                                       const struct operation *theirs);

#endif
