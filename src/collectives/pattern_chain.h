/* The chain, which reduces in rank order at any scale. Shared with kernels.
 *
 * Its members are hosts if the ranks are numbered host by host, and else single ranks. A piece has
 * a part for every rail. The ranks of a member scatter their parts, and each adds those of its rail
 * to the carry from the member before. The last member has the result, which goes back down the
 * chain. Narrow floats are carried as float32, so that they are rounded once.
 *
 * A channel takes one piece up and then an earlier one down. The further a member is from the end,
 * the earlier that one is, so that no member waits for a round trip. */
#ifndef COMM_COLLECTIVES_PATTERN_CHAIN_H
#define COMM_COLLECTIVES_PATTERN_CHAIN_H

#include "collectives/work.h"

/* The member's ranks lie between the two in their order, which is that of the fold. */
enum { CHAIN_PREVIOUS = 0, CHAIN_FIRST_RANK = 1, CHAIN_NEXT = MAX_PORTS - 1 };
enum chain_stage { CHAIN_SCATTER, CHAIN_FOLD, CHAIN_RETURN, CHAIN_GATHER, CHAIN_STAGES };

PORTABLE int chain_own_port(const struct route *route) {
    return CHAIN_FIRST_RANK + route->position;
}

PORTABLE int chain_rank(const struct route *route, int member, int rail) {
    return route->rail_count == 1 ? member : route->ranks[member * route->rail_count + rail];
}

PORTABLE int chain_peer(const struct route *route, int port) {
    if (port == CHAIN_PREVIOUS || port == CHAIN_NEXT) {
        int member = route->index + (port == CHAIN_NEXT ? 1 : -1);
        return member < 0 || member == route->size ? -1 : chain_rank(route, member, route->rail);
    }
    bool is_other = port - CHAIN_FIRST_RANK < route->rail_count && port != chain_own_port(route);
    return is_other ? route->index * route->rail_count + port - CHAIN_FIRST_RANK : -1;
}

/* Whether a move reads, or writes, a carry that is wider than the elements. */
PORTABLE bool chain_takes_wide(const struct work *work, uint32_t from) {
    return work->widening > 1 && from & port_bit(CHAIN_PREVIOUS);
}

PORTABLE bool chain_gives_wide(const struct work *work, uint32_t to) {
    return work->widening > 1 && to & port_bit(CHAIN_NEXT);
}

/* How far the piece that goes down is behind this one, in the numbers of pieces. */
PORTABLE uint64_t chain_lag(const struct work *work, const struct route *route, int channel,
                            uint64_t piece) {
    uint64_t lag = (uint64_t)work->lead * (route->size - 1 - route->index) * work->channels;
    bool is_last = piece + work->channels >= work->pieces;
    return is_last && lag > piece - channel ? piece - channel : lag;
}

/* A channel's last piece also has the steps of all that have yet to come down. */
PORTABLE int chain_steps(const struct work *work, const struct route *route, int channel,
                         uint64_t piece) {
    if (piece + work->channels < work->pieces) return CHAIN_STAGES;
    return CHAIN_STAGES * (1 + (int)chain_lag(work, route, channel, piece) / work->channels);
}

/* One step. Its moves go to or come from each other rank of the member if it `spreads`. */
struct chain_turn {
    uint32_t from, to; /* both zero if the rank has no part in it */
    uint64_t piece;
    int owner; /* the lowest member that gets the result */
    bool spreads, finishes;
};

/* The ports that the member passes a result to. */
PORTABLE uint32_t chain_targets(const struct work *work, const struct route *route, int owner) {
    uint32_t all = (port_bit(route->rail_count) - 1) << CHAIN_FIRST_RANK;
    uint32_t below = route->index > owner ? port_bit(CHAIN_PREVIOUS) : 0;
    if (work->kind == KIND_ALL_REDUCE) return below | all;
    if (route->index != owner) return below;
    return work->kind == KIND_REDUCE
               ? port_bit(CHAIN_FIRST_RANK + work->root - owner * route->rail_count)
               : port_bit(chain_own_port(route));
}

/* The pieces of a reduce-scatter are those of every member's chunks in turn. */
PORTABLE struct chain_turn chain_turn_at(const struct work *work, const struct route *route,
                                         int channel, uint64_t piece, int index) {
    int stage = index % CHAIN_STAGES;
    uint64_t at = piece + (uint64_t)(index / CHAIN_STAGES) * work->channels;
    if (stage >= CHAIN_RETURN) at -= chain_lag(work, route, channel, piece); /* may wrap */
    struct chain_turn turn = {0, 0, at, 0, stage == CHAIN_SCATTER || stage == CHAIN_GATHER, false};
    if (at >= work->pieces) return turn;
    if (work->kind == KIND_REDUCE) turn.owner = work->root_index;
    if (work->kind == KIND_REDUCE_SCATTER) {
        turn.piece = at / route->size;
        turn.owner = (int)(at - turn.piece * route->size);
    }
    uint32_t own = port_bit(chain_own_port(route)),
             targets = chain_targets(work, route, turn.owner);
    uint32_t others = (port_bit(route->rail_count) - 1) << CHAIN_FIRST_RANK & ~own;
    bool is_end = route->index == route->size - 1;
    if (stage == CHAIN_SCATTER) {
        turn.from = own;
        turn.to = others;
    } else if (stage == CHAIN_FOLD) {
        turn.from = own | others | (route->index > 0 ? port_bit(CHAIN_PREVIOUS) : 0);
        turn.to = is_end ? targets : port_bit(CHAIN_NEXT);
        turn.finishes = is_end;
    } else if (stage == CHAIN_RETURN) {
        turn.from = is_end ? 0 : port_bit(CHAIN_NEXT);
        turn.to = targets;
    } else if (work->kind != KIND_REDUCE_SCATTER) {
        turn.from = others;
        turn.to = targets & own;
    }
    if (!turn.from || !turn.to) turn.from = turn.to = 0;
    return turn;
}

PORTABLE struct move chain_move(const struct work *work, const struct route *route,
                                struct chain_turn turn, int j) {
    int rail = turn.spreads ? wrap(route->rail + 1 + j, route->rail_count) : route->rail;
    if (turn.spreads) {
        int position = chain_rank(route, route->index, rail) - route->index * route->rail_count;
        uint32_t ends = port_bit(chain_own_port(route)) | port_bit(CHAIN_FIRST_RANK + position);
        turn.from &= ends;
        turn.to &= ends;
    }
    int chunk = work->kind == KIND_REDUCE_SCATTER ? chain_rank(route, turn.owner, rail) : rail;
    struct move move = work_move(work, chunk, turn.piece, turn.from, turn.to);
    move.finishes = turn.finishes;
    return move;
}

PORTABLE struct step chain_step(const struct work *work, const struct route *route,
                                struct chain_turn turn) {
    struct step step =
        step_around(work_move(work, 0, turn.piece, turn.from, turn.to), chain_own_port(route));
    if (chain_gives_wide(work, turn.to)) step.sent_bytes *= work->widening;
    step.moves = !turn.from ? 0 : turn.spreads ? route->rail_count - 1 : 1;
    return step;
}

#endif
