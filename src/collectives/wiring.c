#include "collectives/wiring.h"
#include "base/error.h"
#include "base/system.h"
#include "collectives/cursor.h"
#include <sys/param.h>

enum {
    NEGOTIATION_BYTES = 128,    /* This holds an offer, and keeps the memory after it aligned. */
    LEAST_PROXIED_BYTES = 4096, /* A NIC registers whole pages. */
};

comm_result_t wiring_visit_channel(const struct plan *plan, const struct route *routes,
                                   const struct work *work, int channel, wiring_visitor *visit,
                                   void *context) {
    const struct route *route = routes_of_work(routes, plan, work, channel);
    for (int direction = 0; direction < work_directions(work); direction++)
        for (int end = 0; end < 2 * MAX_PORTS; end++) {
            struct wiring_port port = {work, channel, direction, end / 2, -1, channel, end % 2};
            port.peer = cursor_peer(work, route, port.port, port.sending);
            if (work->stages == STAGES_BY_RAIL)
                port.link_channel =
                    stages_link_channel(port.port, channel, direction, plan->channels);
            if (port.peer >= 0) COMM_TRY(visit(context, &port));
        }
    return COMM_SUCCESS;
}

comm_result_t wiring_visit(const struct wiring *wiring, wiring_visitor *visit, void *context) {
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        for (int i = 0; i < 2 * algorithm_count; i++) {
            struct work work = {.kind = kind};
            algorithm_apply(&work, wiring->plan, (struct variant){i / 2, i % 2});
            for (int channel = 0; channel < wiring->choices.channels[kind][i / 2][i % 2]; channel++)
                COMM_TRY(wiring_visit_channel(wiring->plan, wiring->routes, &work, channel, visit,
                                              context));
        }
    return COMM_SUCCESS;
}

static uint32_t power_of_two_from(uint32_t bytes) {
    return 1U << (32 - __builtin_clz(MAX(bytes, NEGOTIATION_BYTES) - 1));
}

/* Makes a link's slots, or its lines, hold at least `bytes`. */
static comm_result_t widen(struct wiring *wiring, int peer, int channel, bool sending, bool latency,
                           uint32_t bytes) {
    const struct plan *plan = wiring->plan;
    if (!wiring->sizes[peer])
        COMM_TRY(SYSTEM_ALLOCATE(wiring->sizes[peer], 2 * (size_t)plan->channels));
    struct fifo_size *size = &wiring->sizes[peer][2 * channel + sending];
    bool proxied = plan_transport(plan, wiring->rank, peer) == TRANSPORT_NETWORK;
    if (proxied) bytes = MAX(bytes << latency, LEAST_PROXIED_BYTES);
    uint32_t *room = latency && !proxied ? &size->line_bytes : &size->slot_bytes;
    *room = MAX(*room, power_of_two_from(bytes));
    size->depth = proxied ? plan->network.depth : plan->local.depth;
    return COMM_SUCCESS;
}

uint32_t wiring_port_bytes(const struct plan *plan, const struct wiring_port *port) {
    const struct work *work = port->work;
    const struct algorithm *row = algorithm_of(work);
    int pattern_port = cursor_pattern_port(work, port->port);
    if (pattern_port < 0) return work->latency ? plan->local.line_bytes : plan->local.slot_bytes;
    uint32_t bytes = partition_piece_limit(plan, (struct variant){work->algorithm, work->latency});
    if (!row->pieces_per_slot) return bytes;
    return bytes * row->pieces_per_slot(algorithm_members(row, plan), pattern_port);
}

static comm_result_t add_port(void *context, const struct wiring_port *port) {
    struct wiring *wiring = context;
    bool latency = port->work->latency;
    uint32_t bytes = wiring_port_bytes(wiring->plan, port);
    if (port->peer != wiring->rank)
        return widen(wiring, port->peer, port->link_channel, port->sending, latency, bytes);
    wiring->stash_bytes = MAX(wiring->stash_bytes, bytes << latency);
    wiring->stash_channels = MAX(wiring->stash_channels, port->channel + 1);
    return COMM_SUCCESS;
}

/* Gates and the negotiation of zero_copy.h pass a few words between every two ranks. */
static comm_result_t add_negotiation_links(struct wiring *wiring) {
    for (int end = 0; end < 2 * wiring->choices.negotiation_channels; end++)
        for (int peer = 0; peer < wiring->plan->nranks; peer++)
            if (peer != wiring->rank)
                COMM_TRY(
                    widen(wiring, peer, end / 2, end % 2, wiring->plan->on_gpu, NEGOTIATION_BYTES));
    return COMM_SUCCESS;
}

static comm_result_t fill(struct wiring *wiring, const struct settings *settings) {
    const struct plan *plan = wiring->plan;
    choices_make(&wiring->choices, plan, settings);
    COMM_TRY(SYSTEM_ALLOCATE(wiring->routes, routes_count(plan)));
    routes_find(wiring->routes, plan, wiring->rank);
    COMM_TRY(SYSTEM_ALLOCATE(wiring->sizes, plan->nranks));
    COMM_TRY(wiring_visit(wiring, add_port, wiring));
    return add_negotiation_links(wiring);
}

comm_result_t wiring_create(struct wiring **created, const struct plan *plan,
                            const struct settings *settings, int rank) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    (*created)->plan = plan;
    (*created)->rank = rank;
    comm_result_t result = fill(*created, settings);
    if (result != COMM_SUCCESS) {
        wiring_destroy(*created);
        *created = NULL;
    }
    return result;
}

void wiring_destroy(struct wiring *wiring) {
    if (!wiring) return;
    for (int peer = 0; wiring->sizes && peer < wiring->plan->nranks; peer++)
        free(wiring->sizes[peer]);
    free(wiring->sizes);
    free(wiring->routes);
    free(wiring);
}

struct fifo_size wiring_link(const struct wiring *wiring, int peer, int channel, bool sending) {
    const struct plan *plan = wiring->plan;
    if (channel >= plan->channels)
        return cut_transfer_link(plan, wiring->rank, peer, channel - plan->channels);
    return wiring->sizes[peer] ? wiring->sizes[peer][2 * channel + sending] : (struct fifo_size){0};
}
