/* The ring, in which every step is one move from the previous rank to the next. Shared with
 * kernels. */
#ifndef COMM_COLLECTIVES_PATTERN_RING_H
#define COMM_COLLECTIVES_PATTERN_RING_H

#include "collectives/step.h"

/* Port 0 receives from the previous member and sends to the next. */
enum { RING_LINK = 1, RING_OWN_PORT = 1, RING_OWN = 1 << RING_OWN_PORT };
enum { RING_PREVIOUS, RING_NEXT }; /* indices into route.neighbours */

PORTABLE int ring_own_port(const struct route *route) {
    (void)route;
    return RING_OWN_PORT;
}

PORTABLE int ring_peer(const struct route *route, int port, bool sending) {
    return port == 0 ? route->neighbours[sending ? RING_NEXT : RING_PREVIOUS] : -1;
}

PORTABLE int ring_steps(const struct cursor *at) {
    if (at->work->kind == KIND_REDUCE || at->work->kind == KIND_BROADCAST) return 1;
    return at->work->kind == KIND_ALL_REDUCE ? 2 * at->route->size - 1 : at->route->size;
}

/* Reduce and broadcast open the ring at the root, and use it as a line. */
PORTABLE struct move ring_rooted_move(const struct work *work, const struct route *route,
                                      uint64_t piece) {
    bool root = route->index == work->root_index;
    if (work->kind == KIND_BROADCAST) {
        bool last = route->neighbours[RING_NEXT] == work->root_index;
        return work_move(work, 0, piece, root ? RING_OWN : RING_LINK,
                         RING_OWN | (last ? 0 : RING_LINK));
    }
    bool first = route->neighbours[RING_PREVIOUS] == work->root_index;
    struct move move =
        work_move(work, 0, piece, RING_OWN | (first ? 0 : RING_LINK), root ? RING_OWN : RING_LINK);
    move.finishes = root;
    return move;
}

/* A chunk travels once round the ring collecting inputs, is finished by its owner at hop n-1, and
 * travels round again to be stored. Reduce-scatter is the first half, all-gather the second. */
PORTABLE struct move ring_move(const struct cursor *at, int j) {
    (void)j;
    const struct work *work = at->work;
    const struct route *route = at->route;
    if (work->kind == KIND_REDUCE || work->kind == KIND_BROADCAST)
        return ring_rooted_move(work, route, at->piece);
    int n = route->size, index = at->index;
    int hop = work->kind == KIND_ALL_GATHER ? index + n - 1 : index;
    int owner = wrap(route->position - 1 - wrap(hop, n), n);
    /* The chunks of an all-reduce belong to no rank, so positions can number them. On a rail, a
     * member's position is its index. */
    int chunk = work->kind == KIND_ALL_REDUCE || work->stages ? owner : route->ranks[owner];
    uint32_t from = (index > 0 ? RING_LINK : 0) | (hop < n ? RING_OWN : 0);
    uint32_t to = (index < ring_steps(at) - 1 ? RING_LINK : 0) | (hop >= n - 1 ? RING_OWN : 0);
    struct move move = work_move(work, chunk, at->piece, from, to);
    move.finishes = hop == n - 1;
    return move;
}

PORTABLE struct step ring_step(const struct cursor *at, struct move move) {
    return step_around(move, ring_own_port(at->route));
}

#endif
