/* Lays operations out on a plan: this rank's routes, and each operation's pieces and channels. */
#ifndef COMM_COLLECTIVES_LAYOUT_H
#define COMM_COLLECTIVES_LAYOUT_H

#include "collectives/work.h"
#include "topology/plan.h"

static inline int layout_route_count(const struct plan *plan) {
    return TREE_COUNT + plan->ring_count;
}

static inline int layout_route_index(const struct plan *plan, enum shape shape, int channel) {
    return route_index(shape, channel, plan->ring_count);
}

/* Fills layout_route_count routes, which borrow from the plan. */
void layout_routes(struct route *routes, const struct plan *plan, int rank);

/* How many channels a shape may ever use, and so needs links on. */
int layout_channels(const struct plan *plan, enum shape shape);

struct layout_link {
    enum shape shape;
    int channel, port, peer;
    bool sending;
};

/* Visits every link that a collective may use, once for each shape that does. */
comm_result_t layout_each_link(const struct plan *plan, const struct route *routes,
                               comm_result_t (*visit)(void *, const struct layout_link *),
                               void *context);

/* Whether every rank can map the buffers of every other. */
bool layout_allows_zero_copy(const struct plan *plan);

/* Completes `work`, whose kind, root, scaling and total_bytes are set, for the chosen way to run
 * it. */
void layout_work(struct work *work, const struct plan *plan, const struct route *routes,
                 struct choice choice);

/* The most thread blocks that may run a completed work. */
static inline int layout_blocks(const struct work *work, const struct plan *plan) {
    return work->gated ? plan->blocks : plan->waiting_blocks;
}

/* The ranks, as bits, that start a gated work only once all ranks have come. */
uint32_t layout_held_at_gate(const struct work *work, const struct plan *plan);

/* Completes `transfer`, whose peer and bytes are set. Both of its ends come to the same cut. */
void layout_transfer(struct transfer *transfer, const struct plan *plan, int rank);

#endif
