#include "topology/cycles.h"
#include <limits.h>
#include <string.h>
#include <sys/param.h>

enum { SEARCH_STEPS = 20000 };

struct search {
    const struct host_graph *graph;
    int steps_left;
    struct cycles trial, best;
    int64_t best_weight;
    int best_route;                                   /* the best path between any two nodes */
    int most_cycles;                                  /* as many as every node's links allow */
    uint8_t room[CYCLES_MAX_NODES][CYCLES_MAX_NODES]; /* how many more cycles each link can take */
};

// NOLINTBEGIN(misc-no-recursion): at most CYCLES_MAX * CYCLES_MAX_NODES deep

/* Branch and bound, trying better paths first. */
static void find_lightest(struct search *search, int length, uint32_t visited, int64_t weight) {
    uint8_t *order = search->trial.orders[0];
    const uint8_t *paths = search->graph->paths[order[length - 1]];
    int missing = search->graph->nodes - length;
    int64_t least = weight + (missing ? (missing + 1) * path_weight(search->best_route)
                                      : path_weight(paths[0]));
    if (least >= search->best_weight || search->steps_left-- <= 0) return;
    if (!missing) {
        search->best_weight = least;
        memcpy(search->best.orders[0], order, length);
        return;
    }
    for (int path = 0; path <= PATH_NETWORK; path++)
        for (int next = 0; next < search->graph->nodes; next++) {
            if (paths[next] != path || (visited >> next & 1)) continue;
            order[length] = next;
            find_lightest(search, length + 1, visited | 1U << next, weight + path_weight(path));
        }
}

/* Cycles come in pairs, one each way, so a step takes room in both directions. */
static void change_room(struct search *search, int a, int b, int change) {
    search->room[a][b] += change;
    search->room[b][a] += change;
}

/* Backtracks across cycles too, since an early cycle can leave links that form none. */
static void pack(struct search *search, int cycle, int length, uint32_t visited) {
    if (length == 1 && cycle > search->best.count) {
        search->best = search->trial;
        search->best.count = cycle;
    }
    if (search->best.count == search->most_cycles || search->steps_left-- <= 0) return;
    uint8_t *order = search->trial.orders[cycle];
    int last = order[length - 1];
    if (length == search->graph->nodes && search->room[last][0] > 0) {
        uint8_t *reverse = search->trial.orders[cycle + 1];
        for (int i = 1; i < length; i++) reverse[i] = order[length - i];
        change_room(search, last, 0, -1);
        pack(search, cycle + 2, 1, 1);
        change_room(search, last, 0, 1);
    }
    for (int next = 1; next < search->graph->nodes; next++) {
        if (search->room[last][next] == 0 || (visited >> next & 1)) continue;
        order[length] = next;
        change_room(search, last, next, -1);
        pack(search, cycle, length + 1, visited | 1U << next);
        change_room(search, last, next, 1);
    }
}

// NOLINTEND(misc-no-recursion)

/* Searches for cycles that each carry `load` GB/s, and keeps them if they beat `cycles`
 * in total. */
static void pack_with_load(struct cycles *cycles, const struct host_graph *graph, int load) {
    struct search search = {.graph = graph, .steps_left = SEARCH_STEPS, .most_cycles = CYCLES_MAX};
    for (int a = 0; a < graph->nodes; a++) {
        int total = 0;
        for (int b = 0; b < graph->nodes; b++) {
            search.room[a][b] = MIN(graph->gigabytes_s[a][b] / load, CYCLES_MAX);
            total += search.room[a][b];
        }
        search.most_cycles = MIN(search.most_cycles, total / 2 * 2);
    }
    if (search.most_cycles * load <= cycles->gigabytes_s) return;
    pack(&search, 0, 1, 1);
    search.best.gigabytes_s = search.best.count * load;
    if (search.best.gigabytes_s > cycles->gigabytes_s) *cycles = search.best;
}

void cycles_find(struct cycles *cycles, const struct host_graph *graph) {
    int nodes = graph->nodes, thinnest = INT_MAX;
    struct search search = {
        .graph = graph, .steps_left = SEARCH_STEPS, .best.count = 1, .best_route = PATH_NETWORK};
    for (int a = 0; a < nodes; a++) {
        search.best.orders[0][a] = a;
        search.best_weight += path_weight(graph->paths[a][(a + 1) % nodes]);
        for (int b = 0; b < a; b++) {
            search.best_route = MIN(search.best_route, graph->paths[a][b]);
            if (graph->gigabytes_s[a][b]) thinnest = MIN(thinnest, graph->gigabytes_s[a][b]);
        }
    }
    *cycles = (struct cycles){0};
    if (nodes > 2 && search.best_route == PATH_NVLINK) {
        pack_with_load(cycles, graph, thinnest);
        /* Some meshes, such as four GPUs all linked, only divide evenly into half loads. */
        if (thinnest > 1) pack_with_load(cycles, graph, thinnest / 2);
    }
    if (cycles->count > 0) return;
    find_lightest(&search, 1, 1, 0);
    *cycles = search.best;
    if (nodes == 2) cycles->gigabytes_s = graph->gigabytes_s[0][1];
}
