/* Builds a rank's table of routes: its positions in the plan's groups, rings and trees. */
#ifndef COMM_COLLECTIVES_ROUTES_H
#define COMM_COLLECTIVES_ROUTES_H

#include "collectives/step.h"
#include "topology/plan.h"

static inline int routes_count(const struct plan *plan) {
    return ROUTE_WORLD_RINGS + plan->ring_count;
}

/* The number of routes of one kind, which channels take in turn. */
static inline int routes_of_kind(const struct plan *plan, enum route_kind kind) {
    return route_is_tree(kind) ? TREE_COUNT : kind == ROUTE_WORLD_RINGS ? plan->ring_count : 1;
}

/* Fills routes_count routes, which borrow from the plan. */
void routes_find(struct route *routes, const struct plan *plan, int rank);

static inline const struct route *routes_of_work(const struct route *routes,
                                                 const struct plan *plan, const struct work *work,
                                                 int channel) {
    return &routes[route_index(work, channel, plan->ring_count)];
}

/* Sets toward_root, which differs between the ranks, in a work that has been partitioned. */
void routes_point_to_root(const struct route *routes, const struct plan *plan, struct work *work);

#endif
