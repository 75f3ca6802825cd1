#include "collectives/routes.h"
#include "collectives/pattern_ring.h"
#include "collectives/pattern_tree.h"
#include "collectives/uneven_stages.h"

static void find_tree_place(struct route *route, const int *parents) {
    int children = 0;
    for (int member = 0; member < route->size; member++)
        if (parents[member] == route->index) route->neighbours[children++] = member;
    route->neighbours[TREE_PARENT_PORT] = parents[route->index];
}

/* Without an `order`, the members follow each other by index. */
static void find_ring_place(struct route *route, const int *order, int position) {
    int previous = wrap(position - 1, route->size), next = wrap(position + 1, route->size);
    route->position = position;
    route->neighbours[RING_PREVIOUS] = order ? order[previous] : previous;
    route->neighbours[RING_NEXT] = order ? order[next] : next;
}

/* The route on which the members are hosts, without its neighbours. */
static struct route place_on_rail(const struct plan *plan, int rank, int channel) {
    int host = plan->nodes.of[rank];
    struct route route = {.index = host,
                          .size = plan->nodes.count,
                          .neighbours = {-1, -1, -1, -1},
                          .rail = (int8_t)plan->rail_of[rank],
                          .rail_count = (int8_t)plan->rail_count,
                          .ranks = plan->rails};
    if (!plan->host_rows) return route;
    route.local_index = plan->nodes.index[rank];
    route.host_size = grouping_size(&plan->nodes, host);
    route.largest_host = plan->nodes.largest;
    route.ranks = plan_host_row(plan, channel, 0);
    route.rail = PLAN_NO_RAIL;
    for (int rail = 0; rail < plan->rail_count; rail++)
        if (uneven_local_on(&route, host, rail) == route.local_index) route.rail = (int8_t)rail;
    return route;
}

static void find_rail_routes(struct route *routes, const struct plan *plan, int rank, int channel) {
    struct route on_rail = place_on_rail(plan, rank, channel);
    for (int tree = 0; tree < TREE_COUNT; tree++) {
        routes[ROUTE_RAIL_TREES + tree] = on_rail;
        find_tree_place(&routes[ROUTE_RAIL_TREES + tree], plan->host_parents[tree]);
    }
    routes[ROUTE_RAIL] = on_rail;
    find_ring_place(&routes[ROUTE_RAIL], NULL, plan->nodes.of[rank]);
    if (plan->has_uneven_chain) routes[ROUTE_RANK_ORDER] = on_rail;
}

void routes_find(struct route *routes, const struct plan *plan, int rank) {
    for (int i = 0; i < routes_count(plan); i++)
        routes[i] =
            (struct route){.index = rank, .size = plan->nranks, .neighbours = {-1, -1, -1, -1}};
    for (int tree = 0; tree < TREE_COUNT; tree++)
        find_tree_place(&routes[ROUTE_WORLD_TREES + tree], plan->parents[tree]);
    for (int ring = 0; ring < plan->ring_count; ring++) {
        struct route *route = &routes[ROUTE_WORLD_RINGS + ring];
        route->ranks = plan_ring(plan, ring);
        find_ring_place(route, route->ranks, plan_ring_position(plan, ring, rank));
    }
    int width = plan->chain_width;
    routes[ROUTE_RANK_ORDER] = (struct route){.index = rank / width,
                                              .size = plan->nranks / width,
                                              .position = rank % width,
                                              .rail = (int8_t)(width > 1 ? plan->rail_of[rank] : 0),
                                              .rail_count = (int8_t)width,
                                              .ranks = width > 1 ? plan->rails : NULL};
    if (plan->rail_count) find_rail_routes(routes, plan, rank, 0);
    for (int channel = 0; plan->host_rows && channel < plan->channels; channel++)
        find_rail_routes(routes + route_index_on_channel(0, channel, plan->ring_count), plan, rank,
                         channel);
}

/* The bit of the port that leads to `root`: the child whose subtree has it, else the parent. */
static uint8_t toward_root(const struct route *route, const int *parents, int root) {
    if (root == route->index) return 0;
    for (int below = root; below >= 0; below = parents[below])
        for (int port = 0; port < TREE_PARENT_PORT; port++)
            if (route->neighbours[port] == below) return (uint8_t)port_bit(port);
    return (uint8_t)port_bit(TREE_PARENT_PORT);
}

void routes_point_to_root(const struct route *routes, const struct plan *plan, struct work *work) {
    if (!route_is_tree(work->route) || work->kind == KIND_ALL_REDUCE) return;
    for (int tree = 0; tree < TREE_COUNT; tree++)
        work->toward_root[tree] = toward_root(
            &routes[work->route + tree],
            work->route == ROUTE_RAIL_TREES ? plan->host_parents[tree] : plan->parents[tree],
            work->root_index);
}
