/* The link plan says which links a rank has and how large each is, which is no more than the chosen
 * variants need. Both ends of a link arrive at the same size. */
#ifndef COMM_COLLECTIVES_LINK_PLAN_H
#define COMM_COLLECTIVES_LINK_PLAN_H

#include "collectives/choices.h"
#include "collectives/routes.h"

struct deferred_link {
    int peer, channel;
    bool sending;
    uint32_t bytes;
};

struct link_plan {
    struct choices choices;
    const struct plan *plan;
    int rank;
    struct route *routes;
    struct fifo_size *
        *sizes; /* Indexed by peer, then by 2 * channel + sending. A peer without links has NULL. */
    uint32_t stash_bytes;   /* the size of each stash; see stages.h */
    int stash_channels;     /* This many of the first channels have a stash. */
    int multicast_channels; /* This many have a multicast FIFO; see kernels/nvls.cu. */

    /* comm_all_reduce_norm sums in rank order, so it may need a chain that no other call uses. The
     * network links that only this spare chain has are deferred until its first use. */
    int spare_chain_channels;
    bool uses_spare_chain;
    struct deferred_link *deferred;
    int deferred_count, deferred_added; /* The second is zero until they are in `sizes`. */
};

comm_result_t link_plan_create(struct link_plan **created, const struct plan *plan,
                               const struct settings *settings, int rank);
void link_plan_destroy(struct link_plan *link_plan);

/* Channels 0 to plan.channels-1 serve collectives; plan.transfer_channels more serve sends and
 * receives. */
struct fifo_size link_plan_size(const struct link_plan *link_plan, int peer, int channel,
                                bool sending);

/* One end of a link, as one direction of a variant uses it. The peer of a stash is the own rank. */
struct link_plan_port {
    const struct work
        *work; /* Only its kind and the fields of algorithm_apply are sure to be set. */
    int channel, direction, port;
    int peer, link_channel;
    bool sending;
};

/* The payload that the port's slots must have room for. */
uint32_t link_plan_port_bytes(const struct plan *plan, const struct link_plan_port *port);

typedef comm_result_t link_plan_visitor(void *context, const struct link_plan_port *port);

/* Visits the ports of a work on one of its channels. */
comm_result_t link_plan_visit_channel(const struct plan *plan, const struct route *routes,
                                      const struct work *work, int channel,
                                      link_plan_visitor *visit, void *context);

/* Visits the ports of every chosen variant, on every channel that it uses. */
comm_result_t link_plan_visit(const struct link_plan *link_plan, link_plan_visitor *visit,
                              void *context);

comm_result_t link_plan_visit_spare_chain(const struct link_plan *link_plan,
                                          link_plan_visitor *visit, void *context);

/* Adds the deferred links, which the engine opens before its next operation. */
comm_result_t link_plan_use_spare_chain(struct link_plan *link_plan);

/* From now on, all works take the usual choice, whose links exist anyway. */
void link_plan_drop_multicast(struct link_plan *link_plan);

/* Completes `work`, whose kind, root, scaling and total_bytes are set. */
static inline void link_plan_prepare(const struct link_plan *link_plan, struct work *work) {
    choices_partition(&link_plan->choices, work);
    routes_point_to_root(link_plan->routes, link_plan->plan, work);
}

#endif
