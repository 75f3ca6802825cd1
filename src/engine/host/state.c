#include "engine/host/state.h"

comm_result_t host_open_link(struct host_engine *engine, int peer, int channel, bool sending) {
    struct host_link *link = host_link_at(engine, peer, channel, sending);
    if (link->end.control) return COMM_SUCCESS;
    struct links *links = engine->base.view.links;
    COMM_TRY(links_get(links, peer, channel, sending, &link->end));
    link->peer = peer;
    link->channel = channel;
    link->size = link_plan_size(engine->base.view.link_plan, peer, channel, sending);
    if (links_are_proxied(links, peer)) link->network = links->network;
    link->user_buffers = links_user_buffers(links, peer, channel, sending);
    if (link->network && sending && channel != HOST_TRANSFER_CHANNEL)
        engine->proxied_senders[engine->proxied_sender_count++] = link;
    return COMM_SUCCESS;
}

static comm_result_t open_port(void *context, const struct link_plan_port *port) {
    struct host_engine *engine = context;
    struct host_ports *ports =
        &engine->ports[port->work->algorithm][port->channel][port->direction];
    bool is_stash = port->peer == engine->base.view.rank;
    (port->sending ? ports->to : ports->from)[port->port] =
        is_stash ? &engine->stashes[port->channel]
                 : host_link_at(engine, port->peer, port->link_channel, port->sending);
    return is_stash ? COMM_SUCCESS
                    : host_open_link(engine, port->peer, port->link_channel, port->sending);
}

static comm_result_t open_links_to_all(struct host_engine *engine, int channel) {
    const struct rank_view *view = &engine->base.view;
    struct host_ports *ports = &engine->all_ranks[channel];
    ports->own = view->rank;
    for (int end = 0; end < 2 * view->nranks; end++) {
        if (end / 2 == view->rank) continue;
        (end % 2 ? ports->to : ports->from)[end / 2] =
            host_link_at(engine, end / 2, channel, end % 2);
        COMM_TRY(host_open_link(engine, end / 2, channel, end % 2));
    }
    return COMM_SUCCESS;
}

comm_result_t host_open_collective_links(struct host_engine *engine) {
    const struct rank_view *view = &engine->base.view;
    for (int channel = 0; channel < view->link_plan->choices.all_pairs_channels; channel++)
        COMM_TRY(open_links_to_all(engine, channel));
    return link_plan_visit(view->link_plan, open_port, engine);
}

comm_result_t host_open_spare_chain(struct host_engine *engine) {
    const struct link_plan *link_plan = engine->base.view.link_plan;
    if (engine->has_spare_chain || !link_plan->uses_spare_chain) return COMM_SUCCESS;
    engine->has_spare_chain = true;
    return link_plan_visit_spare_chain(link_plan, open_port, engine);
}
