#include "collectives/routes.h"
#include "collectives/pattern_ring.h"
#include "collectives/pattern_tree.h"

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

static void place_on_rail(struct route *route, const struct plan *plan, int rank) {
    route->index = plan->host_of[rank];
    route->size = plan->host_count;
    route->rail = (int16_t)plan->rail_of[rank];
    route->rail_count = (int16_t)plan->rail_count;
    route->ranks = plan->rails;
}

static void find_rail_routes(struct route *routes, const struct plan *plan, int rank) {
    for (int tree = 0; tree < TREE_COUNT; tree++) {
        place_on_rail(&routes[ROUTE_RAIL_TREES + tree], plan, rank);
        find_tree_place(&routes[ROUTE_RAIL_TREES + tree], plan->host_parents[tree]);
    }
    place_on_rail(&routes[ROUTE_RAIL], plan, rank);
    find_ring_place(&routes[ROUTE_RAIL], NULL, plan->host_of[rank]);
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
    if (plan->rail_count) find_rail_routes(routes, plan, rank);
    int width = plan->chain_width;
    routes[ROUTE_RANK_ORDER] =
        (struct route){.index = rank / width,
                       .size = plan->nranks / width,
                       .position = rank % width,
                       .rail = (int16_t)(width > 1 ? plan->rail_of[rank] : 0),
                       .rail_count = (int16_t)width,
                       .ranks = width > 1 ? plan->rails : NULL};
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
