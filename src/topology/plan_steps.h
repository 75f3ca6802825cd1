/* The steps of plan_create, in their order. Each reads what the earlier ones filled in. */
#ifndef COMM_TOPOLOGY_PLAN_STEPS_H
#define COMM_TOPOLOGY_PLAN_STEPS_H

#include "topology/plan_paths.h"

/* The entry of a ring for the domain's rank number `step`, counted from the NIC where the ring
 * enters. Odd domains are stored backwards, so that between like ones the ring leaves and enters by
 * the same NIC, and stays on one rail of the fabric. */
static inline int *rings_chain_at(const struct plan *plan, int ring, int domain, int step) {
    const int *start = plan->domains.start + domain;
    return &plan_ring(plan, ring)[domain % 2 ? start[1] - 1 - step : start[0] + step];
}

/* Orders ranks by their places in the machine, for qsort_r with the facts as its context. */
int rails_compare_places(const void *left, const void *right, void *context);

/* The same, but first by the names of their NICs. */
int rails_compare_nics(const void *left, const void *right, void *context);

comm_result_t domains_build(struct plan *plan);
comm_result_t rails_build(struct plan *plan);
comm_result_t rings_build(struct plan *plan);
comm_result_t trees_build(struct plan *plan);
comm_result_t sizing_choose(struct plan *plan, const struct settings *settings);
comm_result_t uneven_rails_build(struct plan *plan);

#endif
