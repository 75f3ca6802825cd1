/* The log-step exchange, for all-gather and reduce-scatter. Shared with kernels.
 *
 * At level k a rank sends one slot, holding up to 2^k pieces, to the rank 2^k ahead; port k is that
 * level's pair of links. Received slots are held until the last step and serve as the scratch space
 * for partial sums. */
#ifndef COMM_COLLECTIVES_PATTERN_EXCHANGE_H
#define COMM_COLLECTIVES_PATTERN_EXCHANGE_H

#include "collectives/step.h"

enum { EXCHANGE_OWN_PORT = MAX_PORTS - 1 };

PORTABLE int exchange_levels(int nranks) {
    int levels = 0;
    while (1 << levels < nranks) levels++;
    return levels;
}

/* How many pieces a slot holds at `level`. */
PORTABLE int exchange_pieces(int size, int level) {
    return 1 << level < size - (1 << level) ? 1 << level : size - (1 << level);
}

PORTABLE int exchange_own_port(const struct route *route) {
    (void)route;
    return EXCHANGE_OWN_PORT;
}

PORTABLE int exchange_peer(const struct route *route, int port, bool sending) {
    if (port >= exchange_levels(route->size)) return -1;
    return wrap(route->index + (sending ? 1 << port : -(1 << port)), route->size);
}

PORTABLE int exchange_steps(const struct cursor *at) {
    return exchange_levels(at->route->size) + 1;
}

/* All-gather climbs the levels, and reduce-scatter descends them. */
PORTABLE int exchange_level(const struct work *work, int levels, int index) {
    return work->kind == KIND_ALL_GATHER ? index : levels - 1 - index;
}

PORTABLE struct step exchange_step(const struct cursor *at, struct move move) {
    (void)move;
    const struct work *work = at->work;
    int n = at->route->size, index = at->index, levels = exchange_levels(n);
    struct step step = {0, 0, 0, 0, 0, 1, 0};
    if (index > 0) step.await = port_bit(exchange_level(work, levels, index - 1));
    if (index == levels) {
        step.release = port_bit(levels) - 1;
        if (work->kind == KIND_ALL_GATHER) step.moves = n;
        return step;
    }
    int level = exchange_level(work, levels, index);
    step.fill = step.send = port_bit(level);
    step.moves = exchange_pieces(n, level);
    step.sent_bytes = step.moves * work->piece_bytes;
    return step;
}

/* Move j passes on, or finally stores, the chunk of the rank j behind. That chunk came in at the
 * level of j's highest bit. */
PORTABLE struct move exchange_gather_move(const struct work *work, const struct route *route,
                                          uint64_t piece, int index, int j) {
    uint32_t own = port_bit(EXCHANGE_OWN_PORT);
    uint32_t to = index == exchange_levels(route->size) ? own : port_bit(index);
    struct move move = work_move(work, wrap(route->index - j, route->size), piece, own, to);
    move.to_offset = j * work->piece_bytes;
    if (j > 0) {
        move.from = port_bit(exchange_levels(j + 1) - 1);
        move.from_offset = (j - move.from) * work->piece_bytes;
    }
    return move;
}

/* The sum for the rank `ahead` leaves at the level of that number's highest bit, joined by the
 * partial sums for the same rank that came in at higher levels. */
PORTABLE struct move exchange_reduce_move(const struct work *work, const struct route *route,
                                          uint64_t piece, int index, int j) {
    int n = route->size, levels = exchange_levels(n), level = levels - 1 - index;
    int ahead = level < 0 ? 0 : (1 << level) + j;
    uint32_t own = port_bit(EXCHANGE_OWN_PORT), from = own;
    for (int higher = level + 1; ahead + (1 << higher) < n; higher++) from |= port_bit(higher);
    struct move move = work_move(work, wrap(route->index + ahead, n), piece, from,
                                 level < 0 ? own : port_bit(level));
    move.from_offset = ahead * work->piece_bytes;
    move.to_offset = j * work->piece_bytes;
    move.finishes = level < 0;
    return move;
}

PORTABLE struct move exchange_move(const struct cursor *at, int j) {
    return at->work->kind == KIND_ALL_GATHER
               ? exchange_gather_move(at->work, at->route, at->piece, at->index, j)
               : exchange_reduce_move(at->work, at->route, at->piece, at->index, j);
}

#endif
