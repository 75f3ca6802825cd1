/* Chooses how the all-reduce of comm_all_reduce_norm runs. Every choice folds in rank order and
 * rounds once, so all give the same bits. */
#ifndef COMM_COLLECTIVES_NORM_PLAN_H
#define COMM_COLLECTIVES_NORM_PLAN_H

#include "collectives/link_plan.h"
#include "collectives/norm.h"

/* Completes `work`, an all-reduce whose type, total_bytes and input are set, and sets
 * norm->form. The ranks agree on the work, and their forms send the same messages. */
comm_result_t norm_plan_prepare(struct link_plan *link_plan, struct work *work,
                                struct norm_call *norm);

#endif
