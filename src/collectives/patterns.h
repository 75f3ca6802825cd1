/* The patterns behind one set of functions, on whatever group: all but the chain, which has stages
 * of its own. Shared with kernels. */
#ifndef COMM_COLLECTIVES_PATTERNS_H
#define COMM_COLLECTIVES_PATTERNS_H

#include "collectives/pattern_direct.h"
#include "collectives/pattern_exchange.h"
#include "collectives/pattern_ring.h"
#include "collectives/pattern_tree.h"

/* Where one strand of one channel has got to. Strands of a channel progress independently. */
struct cursor {
    const struct work *work;
    const struct route *route;
    int channel, strand;
    uint64_t piece; /* starts at `channel`; the strand is done when it reaches work->pieces */
    int index;      /* of the pattern's step within the piece */
    int first_move, stage; /* within that step, in a staged work */
};

PORTABLE int pattern_strands(const struct work *work) {
    return work->pattern == PATTERN_TREE && work->kind == KIND_ALL_REDUCE ? 2 : 1;
}

PORTABLE int pattern_own_port(int pattern, const struct route *route) {
    switch (pattern) {
    case PATTERN_RING: return RING_OWN_PORT;
    case PATTERN_TREE: return TREE_OWN_PORT;
    case PATTERN_EXCHANGE: return EXCHANGE_OWN_PORT;
    default: return route->index;
    }
}

/* The member of the group that is behind a port, or -1. */
PORTABLE int pattern_peer(int pattern, const struct route *route, int port, bool sending) {
    switch (pattern) {
    case PATTERN_RING: return ring_peer(route, port, sending);
    case PATTERN_TREE: return tree_peer(route, port);
    case PATTERN_EXCHANGE: return exchange_peer(route, port, sending);
    default: return direct_peer(route, port);
    }
}

/* Steps for each piece. */
PORTABLE int pattern_steps(const struct cursor *at) {
    switch (at->work->pattern) {
    case PATTERN_RING: return ring_steps(at->work, at->route);
    case PATTERN_TREE: return tree_steps(at->route, at->strand);
    case PATTERN_EXCHANGE: return exchange_steps(at->route);
    default: return direct_steps(at->work);
    }
}

/* Move `j` of the cursor's step. */
PORTABLE struct move pattern_move(const struct cursor *at, int j) {
    const struct work *work = at->work;
    const struct route *route = at->route;
    switch (work->pattern) {
    case PATTERN_RING: return ring_move(work, route, at->piece, at->index);
    case PATTERN_TREE: return tree_move(work, route, at->channel, at->strand, at->piece);
    case PATTERN_EXCHANGE: return exchange_move(work, route, at->piece, at->index, j);
    default: return direct_move(work, route, direct_phase(work, route, at->index), at->piece, j);
    }
}

/* Given any one of the step's moves. */
PORTABLE struct step pattern_step(const struct cursor *at, struct move move) {
    const struct work *work = at->work;
    const struct route *route = at->route;
    switch (work->pattern) {
    case PATTERN_RING: return step_around(move, RING_OWN_PORT);
    case PATTERN_TREE: return step_around(move, TREE_OWN_PORT);
    case PATTERN_EXCHANGE: return exchange_step(work, route, at->index);
    default: return direct_step(work, route, direct_phase(work, route, at->index), at->piece);
    }
}

#endif
