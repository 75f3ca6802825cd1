#include "collectives/link_plan.h"
#include "base/error.h"
#include "base/system.h"
#include "collectives/cursor.h"
#include <string.h>
#include <sys/param.h>

enum {
    LEAST_SLOT_BYTES = 128,     /* This keeps the memory after a slot aligned. */
    LEAST_PROXIED_BYTES = 4096, /* A NIC registers whole pages. */
    /* Small calls all take channel 0, where a series of reduces or broadcasts would wait for
       credits. */
    FIRST_PROXIED_DEPTH = 4,
    SPARE_CHAIN_CHANNELS = 2, /* where the links within a host are made for it */
};

comm_result_t link_plan_visit_channel(const struct plan *plan, const struct route *routes,
                                      const struct work *work, int channel,
                                      link_plan_visitor *visit, void *context) {
    const struct route *route = routes_of_work(routes, plan, work, channel);
    for (int direction = 0; direction < work_directions(work); direction++)
        for (int end = 0; end < 2 * MAX_PORTS; end++) {
            struct link_plan_port port = {work, channel, direction, end / 2, -1, channel, end % 2};
            port.peer = cursor_peer(work, route, port.port, port.sending);
            if (work->stages == STAGES_BY_RAIL)
                port.link_channel =
                    stages_link_channel(port.port, channel, direction, plan->channels);
            if (port.peer >= 0) COMM_TRY(visit(context, &port));
        }
    return COMM_SUCCESS;
}

comm_result_t link_plan_visit(const struct link_plan *link_plan, link_plan_visitor *visit,
                              void *context) {
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        for (int i = 0; i < 2 * algorithm_count; i++) {
            struct work work = {.kind = kind};
            algorithm_apply(&work, link_plan->plan, (struct variant){i / 2, i % 2});
            for (int channel = 0; channel < link_plan->choices.channels[kind][i / 2][i % 2];
                 channel++)
                COMM_TRY(link_plan_visit_channel(link_plan->plan, link_plan->routes, &work, channel,
                                                 visit, context));
        }
    return COMM_SUCCESS;
}

static uint32_t power_of_two_from(uint32_t bytes) {
    return 1U << (32 - __builtin_clz(MAX(bytes, LEAST_SLOT_BYTES) - 1));
}

/* Makes a link's slots, or its lines, hold at least `bytes`. */
static comm_result_t widen(struct link_plan *link_plan, int peer, int channel, bool sending,
                           bool latency, uint32_t bytes) {
    const struct plan *plan = link_plan->plan;
    if (!link_plan->sizes[peer])
        COMM_TRY(SYSTEM_ALLOCATE(link_plan->sizes[peer], 2 * (size_t)plan->channels));
    struct fifo_size *size = &link_plan->sizes[peer][2 * channel + sending];
    bool proxied = plan_transport(plan, link_plan->rank, peer) == TRANSPORT_NETWORK;
    if (proxied) bytes = MAX(bytes << latency, LEAST_PROXIED_BYTES);
    uint32_t *room = latency && !proxied ? &size->line_bytes : &size->slot_bytes;
    *room = MAX(*room, power_of_two_from(bytes));
    size->depth = proxied ? plan->network.depth : plan->local.depth;
    if (proxied && channel == 0) size->depth = FIRST_PROXIED_DEPTH;
    return COMM_SUCCESS;
}

uint32_t link_plan_port_bytes(const struct plan *plan, const struct link_plan_port *port) {
    const struct work *work = port->work;
    const struct algorithm *row = algorithm_of(work);
    int pattern_port = cursor_pattern_port(work, port->port);
    if (pattern_port < 0) return work->latency ? plan->local.line_bytes : plan->local.slot_bytes;
    uint32_t bytes = partition_piece_limit(plan, (struct variant){work->algorithm, work->latency});
    if (!row->pieces_per_slot) return bytes;
    return bytes * row->pieces_per_slot(algorithm_members(row, plan), pattern_port);
}

static comm_result_t add_port(void *context, const struct link_plan_port *port) {
    struct link_plan *link_plan = context;
    bool latency = port->work->latency;
    uint32_t bytes = link_plan_port_bytes(link_plan->plan, port);
    bool is_in_node = !port->work->stages || cursor_pattern_port(port->work, port->port) < 0;
    if (algorithm_of(port->work)->uses_multicast && is_in_node) {
        bytes = 0; /* The link carries only headers and credits. */
        link_plan->multicast_channels = MAX(link_plan->multicast_channels, port->link_channel + 1);
    }
    if (port->peer != link_plan->rank)
        return widen(link_plan, port->peer, port->link_channel, port->sending, latency, bytes);
    link_plan->stash_bytes = MAX(link_plan->stash_bytes, bytes << latency);
    link_plan->stash_channels = MAX(link_plan->stash_channels, port->channel + 1);
    return COMM_SUCCESS;
}

/* Gates and the handshake of zero_copy.h pass a few words between every two ranks. */
static comm_result_t add_all_pairs_links(struct link_plan *link_plan) {
    for (int end = 0; end < 2 * link_plan->choices.all_pairs_channels; end++)
        for (int peer = 0; peer < link_plan->plan->nranks; peer++)
            if (peer != link_plan->rank)
                COMM_TRY(widen(link_plan, peer, end / 2, end % 2, link_plan->plan->on_gpu,
                               LEAST_SLOT_BYTES));
    return COMM_SUCCESS;
}

/* The chain has the same links within a host as the hierarchical algorithms, so on their channels
 * it costs nothing. One host needs no chain if it has the direct algorithm. */
static int count_spare_chain_channels(const struct link_plan *link_plan) {
    const struct plan *plan = link_plan->plan;
    int channels = MIN(SPARE_CHAIN_CHANNELS, plan->channels);
    for (int index = 0; index < algorithm_count; index++) {
        const struct algorithm *row = &algorithms[index];
        const uint16_t *chosen = link_plan->choices.channels[KIND_ALL_REDUCE][index];
        if (row->folds_in_rank_order && (chosen[0] || chosen[1]) && !plan->networked) return 0;
        if (row->stages) channels = MAX(channels, chosen[false]);
    }
    return channels;
}

comm_result_t link_plan_visit_spare_chain(const struct link_plan *link_plan,
                                          link_plan_visitor *visit, void *context) {
    struct variant chain = {0};
    while (algorithms[chain.algorithm].stages != STAGES_IN_RANK_ORDER) chain.algorithm++;
    struct work work = {.kind = KIND_ALL_REDUCE};
    algorithm_apply(&work, link_plan->plan, chain);
    for (int channel = 0; channel < link_plan->spare_chain_channels; channel++)
        COMM_TRY(link_plan_visit_channel(link_plan->plan, link_plan->routes, &work, channel, visit,
                                         context));
    return COMM_SUCCESS;
}

static comm_result_t add_spare_port(void *context, const struct link_plan_port *port) {
    struct link_plan *link_plan = context;
    if (plan_transport(link_plan->plan, link_plan->rank, port->peer) != TRANSPORT_NETWORK ||
        link_plan_size(link_plan, port->peer, port->link_channel, port->sending).depth)
        return add_port(context, port);
    int count = link_plan->deferred_count + 1;
    struct deferred_link *grown = reallocarray(link_plan->deferred, count, sizeof *grown);
    if (!grown) return system_out_of_memory(count, sizeof *grown);
    link_plan->deferred = grown;
    grown[link_plan->deferred_count++] = (struct deferred_link){
        port->peer, port->link_channel, port->sending, link_plan_port_bytes(link_plan->plan, port)};
    return COMM_SUCCESS;
}

comm_result_t link_plan_use_spare_chain(struct link_plan *link_plan) {
    for (; link_plan->deferred_added < link_plan->deferred_count; link_plan->deferred_added++) {
        const struct deferred_link *link = &link_plan->deferred[link_plan->deferred_added];
        COMM_TRY(widen(link_plan, link->peer, link->channel, link->sending, false, link->bytes));
    }
    link_plan->uses_spare_chain = true;
    return COMM_SUCCESS;
}

void link_plan_drop_multicast(struct link_plan *link_plan) {
    memset(link_plan->choices.multicast, 0, sizeof link_plan->choices.multicast);
    link_plan->multicast_channels = 0;
}

static comm_result_t fill(struct link_plan *link_plan, const struct settings *settings) {
    const struct plan *plan = link_plan->plan;
    choices_make(&link_plan->choices, plan, settings);
    COMM_TRY(SYSTEM_ALLOCATE(link_plan->routes, routes_count(plan)));
    routes_find(link_plan->routes, plan, link_plan->rank);
    COMM_TRY(SYSTEM_ALLOCATE(link_plan->sizes, plan->nranks));
    COMM_TRY(link_plan_visit(link_plan, add_port, link_plan));
    COMM_TRY(add_all_pairs_links(link_plan));
    link_plan->spare_chain_channels = count_spare_chain_channels(link_plan);
    return link_plan_visit_spare_chain(link_plan, add_spare_port, link_plan);
}

comm_result_t link_plan_create(struct link_plan **created, const struct plan *plan,
                               const struct settings *settings, int rank) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    (*created)->plan = plan;
    (*created)->rank = rank;
    comm_result_t result = fill(*created, settings);
    if (result != COMM_SUCCESS) {
        link_plan_destroy(*created);
        *created = NULL;
    }
    return result;
}

void link_plan_destroy(struct link_plan *link_plan) {
    if (!link_plan) return;
    for (int peer = 0; link_plan->sizes && peer < link_plan->plan->nranks; peer++)
        free(link_plan->sizes[peer]);
    free(link_plan->sizes);
    free(link_plan->routes);
    free(link_plan->deferred);
    free(link_plan);
}

struct fifo_size link_plan_size(const struct link_plan *link_plan, int peer, int channel,
                                bool sending) {
    const struct plan *plan = link_plan->plan;
    if (channel >= plan->channels)
        return partition_transfer_link(plan, link_plan->rank, peer, channel - plan->channels);
    return link_plan->sizes[peer] ? link_plan->sizes[peer][2 * channel + sending]
                                  : (struct fifo_size){0};
}
