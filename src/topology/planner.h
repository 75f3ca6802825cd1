/* The steps of plan_create, in their order. Each reads what the earlier ones filled in. */
#ifndef COMM_TOPOLOGY_PLANNER_H
#define COMM_TOPOLOGY_PLANNER_H

#include "topology/plan.h"

comm_result_t rings_build(struct plan *plan);
comm_result_t trees_build(struct plan *plan);
comm_result_t sizing_choose(struct plan *plan, const struct settings *settings);
void model_predict(struct plan *plan, const struct settings *settings);

#endif
