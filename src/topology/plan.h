/* Turns the facts of all ranks into paths, rails, rings, trees and sizes. That is a pure function,
 * so every rank arrives at the same plan. */
#ifndef COMM_TOPOLOGY_PLAN_H
#define COMM_TOPOLOGY_PLAN_H

#include "topology/facts.h"
#include "topology/plan_paths.h"

/* `settings` are those that the ranks have agreed on. */
comm_result_t plan_create(struct plan **plan, const struct rank_facts *facts, int nranks,
                          const struct settings *settings);
void plan_destroy(struct plan *plan);

#endif
