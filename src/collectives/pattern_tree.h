/* The double binary tree, for all-reduce, reduce and broadcast. A piece takes one move in each
 * direction, and channels take the two trees in turn (see work_tree). Shared with kernels. */
#ifndef COMM_COLLECTIVES_PATTERN_TREE_H
#define COMM_COLLECTIVES_PATTERN_TREE_H

#include "collectives/step.h"

enum { TREE_PARENT_PORT = TREE_PORTS - 1, TREE_OWN_PORT = TREE_PORTS };

/* An all-reduce runs both directions at once. If they alternated, every piece would wait for a
 * round trip through the whole tree. */
enum tree_direction { TREE_UP, TREE_DOWN };

PORTABLE int tree_own_port(const struct route *route) {
    (void)route;
    return TREE_OWN_PORT;
}

PORTABLE int tree_peer(const struct route *route, int port, bool sending) {
    (void)sending;
    return port < TREE_PORTS ? route->neighbours[port] : -1;
}

/* The top of the tree has no step downwards, since its step upwards sends the result back down. */
PORTABLE int tree_steps(const struct cursor *at) {
    return at->direction == TREE_UP || at->route->neighbours[TREE_PARENT_PORT] >= 0;
}

/* Reduce and broadcast use the same tree with their root as its top, so they need no links of their
 * own. */
PORTABLE struct move tree_move(const struct cursor *at, int j) {
    (void)j;
    const struct work *work = at->work;
    uint32_t own = port_bit(TREE_OWN_PORT), neighbours = 0;
    for (int port = 0; port < TREE_PORTS; port++)
        if (at->route->neighbours[port] >= 0) neighbours |= port_bit(port);
    uint32_t above = work->kind == KIND_ALL_REDUCE
                         ? neighbours & port_bit(TREE_PARENT_PORT)
                         : work->toward_root[work_tree(work, at->channel)];
    uint32_t below = neighbours & ~above;

    if (work->kind == KIND_BROADCAST || at->direction == TREE_DOWN)
        return work_move(work, 0, at->piece, above ? above : own, below | own);
    uint32_t at_top = work->kind == KIND_ALL_REDUCE ? below | own : own;
    struct move move = work_move(work, 0, at->piece, below | own, above ? above : at_top);
    move.finishes = !above;
    return move;
}

PORTABLE struct step tree_step(const struct cursor *at, struct move move) {
    return step_around(move, tree_own_port(at->route));
}

#endif
