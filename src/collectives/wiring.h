/* The link plan says which links a rank has and how large each is, which is no more than the chosen
 * variants need. Both ends of a link arrive at the same size. */
#ifndef COMM_COLLECTIVES_WIRING_H
#define COMM_COLLECTIVES_WIRING_H

#include "collectives/choices.h"
#include "collectives/routes.h"

struct wiring {
    struct choices choices;
    const struct plan *plan;
    int rank;
    struct route *routes;
    struct fifo_size *
        *sizes; /* Indexed by peer, then by 2 * channel + sending. A peer without links has NULL. */
    uint32_t stash_bytes; /* the size of each stash; see stages.h */
    int stash_channels;   /* This many of the first channels have a stash. */
};

comm_result_t wiring_create(struct wiring **created, const struct plan *plan,
                            const struct settings *settings, int rank);
void wiring_destroy(struct wiring *wiring);

/* Channels 0 to plan.channels-1 serve collectives; plan.transfer_channels more serve sends and
 * receives. */
struct fifo_size wiring_link(const struct wiring *wiring, int peer, int channel, bool sending);

/* One end of a link, as one direction of a variant uses it. The peer of a stash is the own rank. */
struct wiring_port {
    const struct work
        *work; /* Only its kind and the fields of algorithm_apply are sure to be set. */
    int channel, direction, port;
    int peer, link_channel;
    bool sending;
};

/* The payload that the port's slots must have room for. */
uint32_t wiring_port_bytes(const struct plan *plan, const struct wiring_port *port);

typedef comm_result_t wiring_visitor(void *context, const struct wiring_port *port);

/* Visits the ports of a work on one of its channels. */
comm_result_t wiring_visit_channel(const struct plan *plan, const struct route *routes,
                                   const struct work *work, int channel, wiring_visitor *visit,
                                   void *context);

/* Visits the ports of every chosen variant, on every channel that it uses. */
comm_result_t wiring_visit(const struct wiring *wiring, wiring_visitor *visit, void *context);

/* Completes `work`, whose kind, root, scaling and total_bytes are set. */
static inline void wiring_lay_out(const struct wiring *wiring, struct work *work) {
    choices_cut(&wiring->choices, work);
    routes_point_to_root(wiring->routes, wiring->plan, work);
}

#endif
