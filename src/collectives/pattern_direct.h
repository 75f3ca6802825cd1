/* The direct algorithm, in which every rank talks to every other. Ports are ranks, so each fold
 * runs from rank 0 to rank n-1 in one step, wherever it happens. Shared with kernels. */
#ifndef COMM_COLLECTIVES_PATTERN_DIRECT_H
#define COMM_COLLECTIVES_PATTERN_DIRECT_H

#include "collectives/step.h"

enum { DIRECT_ONE_SHOT, DIRECT_TWO_SHOT }; /* the values of work.parameter */
enum { MAX_PHASES = 3 };

enum spread {
    SPREAD_NONE,    /* one move, of the rank's own chunk */
    SPREAD_SCATTER, /* a move to each target, of that rank's chunk */
    SPREAD_GATHER,  /* a move from each source, of that rank's chunk */
};

/* A phase describes one step for all pieces. A rank with no part in it has neither sources nor
 * targets. */
struct phase {
    uint32_t from, to;
    uint32_t spread;
    bool finishes;
};

PORTABLE struct phase direct_phase_of(bool takes_part, uint32_t from, uint32_t to,
                                      enum spread spread, bool finishes) {
    struct phase phase = {takes_part ? from : 0, takes_part ? to : 0, (uint32_t)spread, finishes};
    return phase;
}

PORTABLE struct route direct_route(int rank, int nranks) {
    struct route route = {rank, nranks, 0, {0, 0, 0, 0}, 0, 0, 0, 0, 0, 0};
    return route;
}

PORTABLE uint32_t direct_everyone(const struct route *route) {
    return ~0U >> (MAX_PORTS - route->size);
}

PORTABLE int direct_own_port(const struct route *route) { return route->index; }

PORTABLE int direct_peer(const struct route *route, int port, bool sending) {
    (void)sending;
    return port < route->size && port != route->index ? port : -1;
}

PORTABLE bool direct_is_two_shot(const struct work *work) {
    return work->parameter == DIRECT_TWO_SHOT;
}
PORTABLE int direct_phases(const struct work *work) { return direct_is_two_shot(work) ? 3 : 2; }
PORTABLE int direct_steps(const struct cursor *at) { return direct_phases(at->work); }

/* In a one-shot, a rank first sends every other rank all that it needs, and then receives. */
PORTABLE struct phase direct_one_shot(const struct work *work, const struct route *route,
                                      int index) {
    uint32_t all = direct_everyone(route), own = port_bit(route->index), others = all & ~own;
    uint32_t root = port_bit(work->root_index);
    if (index == 0) switch (work->kind) {
        case KIND_ALL_REDUCE: return direct_phase_of(others, own, others, SPREAD_NONE, false);
        case KIND_ALL_GATHER: return direct_phase_of(true, own, all, SPREAD_NONE, false);
        case KIND_REDUCE_SCATTER: return direct_phase_of(true, own, others, SPREAD_SCATTER, false);
        case KIND_REDUCE: return direct_phase_of(own != root, own, root, SPREAD_NONE, false);
        default: return direct_phase_of(own == root, own, all, SPREAD_NONE, false);
        }
    switch (work->kind) {
    case KIND_ALL_GATHER: return direct_phase_of(true, others, own, SPREAD_GATHER, false);
    case KIND_BROADCAST: return direct_phase_of(own != root, root, own, SPREAD_NONE, false);
    case KIND_REDUCE: return direct_phase_of(own == root, all, own, SPREAD_NONE, true);
    default: return direct_phase_of(true, all, own, SPREAD_NONE, true);
    }
}

/* The one move that a rank would make for its chunk if it could reach all ranks' buffers. */
PORTABLE struct phase direct_own_chunk(const struct work *work, const struct route *route) {
    uint32_t all = direct_everyone(route), own = port_bit(route->index),
             root = port_bit(work->root_index);
    uint32_t from = work->kind == KIND_BROADCAST ? root : work->kind == KIND_ALL_GATHER ? own : all;
    uint32_t to = work->kind == KIND_REDUCE ? root : work->kind == KIND_REDUCE_SCATTER ? own : all;
    return direct_phase_of(true, from, to, SPREAD_NONE, true);
}

/* In a two-shot, ranks scatter the chunks to their owners, who fold them and send the results,
 * which all gather. A broadcast's root
 * fills its own output as it scatters, so nothing is sent back to it. */
PORTABLE struct phase direct_two_shot(const struct work *work, const struct route *route,
                                      int index) {
    uint32_t own = port_bit(route->index), others = direct_everyone(route) & ~own;
    bool root = route->index == work->root_index, broadcast = work->kind == KIND_BROADCAST;
    if (index == 0)
        return direct_phase_of(!broadcast || root, own, broadcast ? others | own : others,
                               SPREAD_SCATTER, false);
    if (index == 2)
        return direct_phase_of(work->kind == KIND_ALL_REDUCE || broadcast != root, others, own,
                               SPREAD_GATHER, false);
    struct phase phase = direct_own_chunk(work, route);
    if (broadcast && !root) phase.to &= ~port_bit(work->root_index);
    return phase;
}

PORTABLE struct phase direct_phase(const struct work *work, const struct route *route, int index) {
    return direct_is_two_shot(work) ? direct_two_shot(work, route, index)
                                    : direct_one_shot(work, route, index);
}

/* Ranks take their peers in different orders, so that they do not all write to one at a time. */
PORTABLE struct move direct_phase_move(const struct work *work, const struct route *route,
                                       struct phase phase, uint64_t piece, int j) {
    uint32_t own = port_bit(route->index);
    int chunk = work->has_chunks ? route->index : 0;
    if (phase.spread != SPREAD_NONE) chunk = wrap(route->index + 1 + j, route->size);
    if (phase.spread == SPREAD_SCATTER) phase.to &= port_bit(chunk) | own;
    if (phase.spread == SPREAD_GATHER) phase.from = port_bit(chunk);
    struct move move = work_move(work, chunk, piece, phase.from, phase.to);
    move.finishes = phase.finishes;
    return move;
}

PORTABLE struct step direct_phase_step(const struct work *work, const struct route *route,
                                       struct phase phase, uint64_t piece) {
    struct step step = step_around(work_move(work, 0, piece, phase.from, phase.to), route->index);
    step.moves = !phase.from ? 0 : phase.spread == SPREAD_NONE ? 1 : route->size - 1;
    return step;
}

PORTABLE struct move direct_move(const struct cursor *at, int j) {
    return direct_phase_move(at->work, at->route, direct_phase(at->work, at->route, at->index),
                             at->piece, j);
}

PORTABLE struct step direct_step(const struct cursor *at, struct move move) {
    (void)move;
    return direct_phase_step(at->work, at->route, direct_phase(at->work, at->route, at->index),
                             at->piece);
}

#endif
