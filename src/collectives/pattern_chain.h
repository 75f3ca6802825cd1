/* The chain, which reduces in rank order at any scale. Shared with kernels.
 *
 * Its members are hosts if the ranks are numbered host by host, and else single ranks. Each member
 * adds its input to the partial sum from the member before. The last member has the result, which
 * goes back down the chain. Narrow floats are carried as float32, so that they are rounded once.
 * The stages of stages.h turn a host into one member.
 *
 * A channel takes one piece up and then an earlier one down. The further a member is from the end,
 * the earlier that one is, so that no member waits for a round trip. */
#ifndef COMM_COLLECTIVES_PATTERN_CHAIN_H
#define COMM_COLLECTIVES_PATTERN_CHAIN_H

#include "collectives/step.h"

/* The ports in between are left free for the ranks of the host. */
enum { CHAIN_PREVIOUS = CARRY_IN_PORT, CHAIN_OWN_PORT = 1, CHAIN_NEXT = CARRY_OUT_PORT };
enum { CHAIN_UP, CHAIN_DOWN, CHAIN_STEPS };

PORTABLE int chain_own_port(const struct route *route) {
    (void)route;
    return CHAIN_OWN_PORT;
}

PORTABLE int chain_peer(const struct route *route, int port, bool sending) {
    (void)sending;
    if (port == CHAIN_PREVIOUS) return route->index - 1;
    return port == CHAIN_NEXT && route->index + 1 < route->size ? route->index + 1 : -1;
}

/* How far the piece that goes down is behind the cursor's, as a difference of their numbers. On
 * each channel, a member is work.parameter pieces ahead of the next member. */
PORTABLE uint64_t chain_lag(const struct cursor *at) {
    const struct work *work = at->work;
    uint64_t lag =
        (uint64_t)work->parameter * (at->route->size - 1 - at->route->index) * work->channels;
    bool is_last = at->piece + work->channels >= work->pieces;
    return is_last && lag > at->piece - at->channel ? at->piece - at->channel : lag;
}

/* A channel's last piece also has the steps of all pieces that have yet to come down. */
PORTABLE int chain_steps(const struct cursor *at) {
    if (at->piece + at->work->channels < at->work->pieces) return CHAIN_STEPS;
    return CHAIN_STEPS * (1 + (int)chain_lag(at) / at->work->channels);
}

/* The move has neither sources nor targets if the member has no part in the step. A reduce-scatter
 * takes the pieces of every member's chunk in turn. */
PORTABLE struct move chain_move(const struct cursor *at, int j) {
    (void)j;
    const struct work *work = at->work;
    const struct route *route = at->route;
    bool goes_up = at->index % CHAIN_STEPS == CHAIN_UP, is_end = route->index == route->size - 1;
    uint64_t piece = at->piece + (uint64_t)(at->index / CHAIN_STEPS) * work->channels;
    if (!goes_up) piece -= chain_lag(at); /* It wraps round while nothing comes down yet. */
    struct move none = {0, 0, 0, 0, 0, false, 0, 0, 0, 0};
    if (piece >= work->pieces || (is_end && !goes_up)) return none;

    int chunk = 0, lowest = work->kind == KIND_REDUCE ? work->root_index : 0;
    if (work->kind == KIND_REDUCE_SCATTER) {
        uint64_t turn = piece;
        piece = turn / route->size;
        chunk = lowest = (int)(turn - piece * route->size);
    }
    /* The result goes down as far as the `lowest` member that needs it. */
    uint32_t own = port_bit(CHAIN_OWN_PORT);
    uint32_t to = (route->index > lowest ? port_bit(CHAIN_PREVIOUS) : 0) |
                  (route->index == lowest || work->kind == KIND_ALL_REDUCE ? own : 0);
    if (goes_up && !is_end) to = port_bit(CHAIN_NEXT);
    uint32_t from =
        goes_up ? own | (route->index > 0 ? port_bit(CHAIN_PREVIOUS) : 0) : port_bit(CHAIN_NEXT);
    struct move move = work_move(work, chunk, piece, to ? from : 0, to);
    move.finishes = is_end;
    return move;
}

PORTABLE struct step chain_step(const struct cursor *at, struct move move) {
    struct step step = step_around(move, CHAIN_OWN_PORT);
    if (work_writes_wide(at->work, move.to)) step.sent_bytes *= at->work->widening;
    step.moves = move.from != 0;
    return step;
}

#endif
