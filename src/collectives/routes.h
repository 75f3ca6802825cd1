/* Builds a rank's table of routes: its positions in the plan's groups, rings and trees. */
#ifndef COMM_COLLECTIVES_ROUTES_H
#define COMM_COLLECTIVES_ROUTES_H

#include "collectives/step.h"
#include "topology/plan.h"

static inline int routes_count(const struct plan *plan) {
    return route_index_on_channel(0, plan->host_rows ? plan->channels : 0, plan->ring_count);
}

/* The table that all routes but the rings point into, or NULL. */
static inline const int *routes_rail_table(const struct plan *plan) {
    return plan->host_rows ? plan->host_rows : plan->rails;
}

static inline size_t routes_rail_table_bytes(const struct plan *plan) {
    return (plan->host_rows ? plan_host_rows_length(plan) : (size_t)plan->nranks) * sizeof(int);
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
    int index = route_index(work, channel, plan->ring_count);
    if (routes[index].largest_host)
        index = route_index_on_channel(index, channel, plan->ring_count);
    return &routes[index];
}

/* Sets toward_root, which differs between the ranks, in a work that has been partitioned. */
void routes_point_to_root(const struct route *routes, const struct plan *plan, struct work *work);

#endif
