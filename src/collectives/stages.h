/* Hierarchical collectives: a pattern along the rails, between two direct stages within the host.
 * Shared with kernels.
 *
 * Each chunk of the pattern has a part for every rail, and the pattern sees a host as one member.
 * Where it would read its member's input, the ranks of the host first scatter their parts, and each
 * folds those of its rail. Where it would write the output, each sends its rail's part to the whole
 * host, which gathers them. So data goes from slot to slot with no stop between the stages, and the
 * stages of one piece run while the network carries the piece before.
 *
 * The ports of the host's ranks replace the pattern's own port, and ports give the order of a fold.
 * By rail, the host's ranks have the first HOST_PORTS ports, and the pattern's ports follow. In
 * rank order they start at port 1, so that a partial sum on port 0 is folded first; the pattern
 * then keeps its port numbers, and must leave room for the host. Functions take `in_rank_order`
 * apart from the work, so that it is a constant in a kernel.
 *
 * A one-shot all-reduce needs its host's sum twice: to send it, and to fold it with the other
 * hosts' sums in the same order as they do. It keeps that sum in a stash, a slot without a link,
 * which lies behind the pattern's own port.
 *
 * Here every rank has a rail. uneven_stages.h is for hosts that differ in size. */
#ifndef COMM_COLLECTIVES_STAGES_H
#define COMM_COLLECTIVES_STAGES_H

#include "collectives/step.h"

enum { HOST_PORTS = 16 };
enum stage { STAGE_SCATTER, STAGE_RAIL, STAGE_GATHER, STAGE_COUNT };

PORTABLE int stages_first_host_port(bool in_rank_order) { return in_rank_order ? 1 : 0; }
PORTABLE int stages_first_pattern_port(bool in_rank_order) {
    return in_rank_order ? 0 : HOST_PORTS;
}

PORTABLE bool stages_is_host_port(int port, bool in_rank_order) {
    return (uint32_t)(port - stages_first_host_port(in_rank_order)) < HOST_PORTS;
}

/* A rank's local index is its place in the order in which its host folds. */
PORTABLE int stages_local_index(const struct route *route, bool in_rank_order) {
    return in_rank_order ? route->position : route->rail;
}

PORTABLE int stages_own_port(const struct route *route, bool in_rank_order) {
    return stages_first_host_port(in_rank_order) + stages_local_index(route, in_rank_order);
}

PORTABLE uint32_t stages_local_bit(int local_index, bool in_rank_order) {
    return port_bit(stages_first_host_port(in_rank_order) + local_index);
}

/* The ports of all ranks of the host, this one included. */
PORTABLE uint32_t stages_host_ports(const struct route *route, bool in_rank_order) {
    return (port_bit(route->rail_count) - 1) << stages_first_host_port(in_rank_order);
}

/* Entry `index` of plan.rails. In rank order a member may be a single rank, which has no rails. */
PORTABLE int stages_rank_at(const struct route *route, int index, bool in_rank_order) {
    return in_rank_order && route->rail_count == 1 ? index : route->ranks[index];
}

/* The rank behind a port, or -1. For a port of the pattern's, the caller gives the `member` that
 * the pattern has there. The own rank is behind the stash. */
PORTABLE int stages_peer(const struct work *work, const struct route *route, int port, int member,
                         bool in_rank_order) {
    int rail = (int)route->rail;
    if (stages_is_host_port(port, in_rank_order)) {
        int local = port - stages_first_host_port(in_rank_order);
        if (local >= route->rail_count || local == stages_local_index(route, in_rank_order))
            return -1;
        if (in_rank_order) return route->index * route->rail_count + local;
        member = route->index;
        rail = local;
    } else if (!in_rank_order && work->has_stash && port - HOST_PORTS == route->index) {
        member = route->index;
    }
    return member < 0 ? -1
                      : stages_rank_at(route, member * route->rail_count + rail, in_rank_order);
}

/* The channel whose link a port uses. Both directions of a tree send to and receive from the
 * host's ranks, so the second borrows links from the upper half of the channels, which trees do not
 * use. Only stages by rail can have two directions. */
PORTABLE int stages_link_channel(int port, int channel, int direction, int channels) {
    return port < HOST_PORTS ? channel + direction * (channels / 2) : channel;
}

/* The ports of the host's ranks whose inputs make up the part that rank `local` folds. */
PORTABLE uint32_t stages_sources(const struct cursor *at, int local, bool in_rank_order) {
    if (at->work->kind == KIND_ALL_GATHER) return stages_local_bit(local, in_rank_order);
    return at->work->kind == KIND_BROADCAST ? stages_local_bit(at->work->root_local, in_rank_order)
                                            : stages_host_ports(at->route, in_rank_order);
}

/* The ports of the host's ranks that get that part's result. The root of a broadcast needs none of
 * the other ranks' parts, since it fills its output as it scatters. */
PORTABLE uint32_t stages_targets(const struct cursor *at, int local, bool in_rank_order) {
    const struct work *work = at->work;
    uint32_t root = stages_local_bit(work->root_local, in_rank_order);
    if (work->kind == KIND_REDUCE_SCATTER) return stages_local_bit(local, in_rank_order);
    if (work->kind == KIND_REDUCE) return root;
    bool came_from_root = work->kind == KIND_BROADCAST && at->route->index == work->root_index &&
                          local != work->root_local;
    return stages_host_ports(at->route, in_rank_order) & ~(came_from_root ? root : 0);
}

/* Goes on to the next of the pattern's `steps`, or to the channel's next piece. In a ring, each
 * step waits for the one before it to cross the network. So a channel may take its pieces in pairs,
 * and make each step for both before the next: one piece then travels while it works on the other.
 * That needs three slots between neighbours, and a network link has at least two at each end. */
PORTABLE void stages_next_step(struct cursor *at, int steps) {
    const struct work *work = at->work;
    bool was_second = at->is_second;
    at->is_second = work->pairs_pieces && !was_second && at->piece + work->channels < work->pieces;
    if (!at->is_second && ++at->index < steps) {
        if (was_second) at->piece -= work->channels;
        return;
    }
    if (!at->is_second) at->index = 0;
    at->piece += work->channels;
}

/* A batch is as many moves of one step of the pattern as a slot within the host has room for. */
struct stage_batch {
    struct step rail;  /* the pattern's step, with its ports renumbered */
    struct move first; /* the pattern's move that the batch begins with */

    uint32_t count;            /* the number of moves; zero if this rank has no part in the step */
    uint32_t sources, targets; /* These ports replace the member's input and output. */
    bool in_rank_order;
};

/* The cursor's batch without its sources and targets, given the pattern's step and its move
 * at->first_move. */
PORTABLE struct stage_batch stages_bare_batch(const struct cursor *at, struct step step,
                                              struct move first, bool in_rank_order) {
    int shift = stages_first_pattern_port(in_rank_order);
    struct stage_batch batch = {step, first, 0, 0, 0, in_rank_order};
    batch.rail.await <<= shift;
    batch.rail.release <<= shift;
    batch.rail.fill <<= shift;
    batch.rail.send <<= shift;
    uint32_t left = step.moves - at->first_move, room = in_rank_order ? 1 : at->work->batch;
    batch.count = left < room ? left : room;
    return batch;
}

/* Whether the pattern's move reads its member's input, and not the stash. */
PORTABLE bool stages_reads_input(const struct cursor *at, struct move move, int own_port,
                                 bool in_rank_order) {
    bool is_stashed = !in_rank_order && at->work->has_stash && at->index > 0;
    return move.from & port_bit(own_port) && !is_stashed;
}

/* The whole batch, given the pattern's own port too. */
PORTABLE struct stage_batch stages_batch(const struct cursor *at, struct step step,
                                         struct move first, int own_port, bool in_rank_order) {
    int local = stages_local_index(at->route, in_rank_order);
    struct stage_batch batch = stages_bare_batch(at, step, first, in_rank_order);
    if (stages_reads_input(at, first, own_port, in_rank_order))
        batch.sources = stages_sources(at, local, in_rank_order);
    if (first.to & port_bit(own_port)) batch.targets = stages_targets(at, local, in_rank_order);
    return batch;
}

/* The batch's share of the pattern's step, with the host's ranks in place of the member. `own` is
 * the bit of this rank's port. */
PORTABLE struct step stages_rail_step(const struct cursor *at, const struct stage_batch *batch,
                                      uint32_t own) {
    struct step step = {0, 0, 0, 0, batch->count * at->work->piece_bytes, 0, 0};
    bool is_last = at->first_move + batch->count == batch->rail.moves;
    step.await = (at->first_move == 0 ? batch->rail.await : 0) | (batch->sources & ~own);
    step.release = (is_last ? batch->rail.release : 0) | (batch->sources & ~own);
    step.fill = batch->rail.fill | (batch->targets & ~own);
    step.send = (is_last ? batch->rail.send : 0) | (batch->targets & ~own);
    if (batch->rail.send) step.sent_bytes = batch->rail.sent_bytes;
    step.host_offset = batch->sources & ~own ? batch->first.from_offset : batch->first.to_offset;
    step.moves = batch->count;
    return step;
}

/* The step of the cursor's stage. It has no moves if the rank has no part in it. */
PORTABLE struct step stages_step(const struct cursor *at, const struct stage_batch *batch) {
    const struct route *route = at->route;
    bool in_rank_order = batch->in_rank_order;
    uint32_t own = port_bit(stages_own_port(route, in_rank_order));
    uint32_t others = stages_host_ports(route, in_rank_order) & ~own;
    int neighbour = wrap(stages_local_index(route, in_rank_order) + 1, route->rail_count);
    struct step step = {0, 0, 0, 0, batch->count * at->work->piece_bytes, 0, 0};
    if (batch->count == 0) return step;
    if (at->stage == STAGE_SCATTER) {
        if (batch->sources && stages_sources(at, neighbour, in_rank_order) & own)
            step.fill = step.send = others;
    } else if (at->stage == STAGE_GATHER) {
        if (batch->targets && stages_targets(at, neighbour, in_rank_order) & own)
            step.await = step.release = others;
    } else {
        return stages_rail_step(at, batch, own);
    }
    if (step.send | step.await) step.moves = batch->count * (route->rail_count - 1);
    return step;
}

/* Moves the part for `rail` of the piece that the pattern's move `whole` covers. */
PORTABLE struct move stages_part(const struct cursor *at, struct move whole, int rail,
                                 uint32_t from, uint32_t to, bool in_rank_order) {
    int part = whole.chunk * at->route->rail_count + rail;
    if (kind_has_chunks(at->work->kind)) part = stages_rank_at(at->route, part, in_rank_order);
    return work_move(at->work, part, whole.piece, from, to);
}

/* The pattern's move `whole`, the kth of the batch, with the host's ranks in place of the member.
 * `move` is its part for this rank's rail. */
PORTABLE struct move stages_rail_move(const struct cursor *at, const struct stage_batch *batch,
                                      struct move whole, struct move move, uint32_t k,
                                      int own_port) {
    uint32_t own = port_bit(own_port), from = whole.from & ~own, to = whole.to & ~own;
    if (!batch->in_rank_order && at->work->has_stash) {
        from |= at->index > 0 ? own : 0;
        to |= at->index == 0 ? own : 0;
    }
    int shift = stages_first_pattern_port(batch->in_rank_order);
    move.from = from << shift | (whole.from & own ? batch->sources : 0);
    move.to = to << shift | batch->targets;
    /* Slots within the host hold the batch's pieces one after another. Where a move also has a slot
     * of the pattern's on the same side, the pattern's offsets follow that rule too. */
    move.from_offset =
        from ? whole.from_offset : batch->first.from_offset + k * at->work->piece_bytes;
    move.to_offset = to ? whole.to_offset : batch->first.to_offset + k * at->work->piece_bytes;
    move.finishes = whole.finishes;
    return move;
}

/* Which move of the batch the stage's move `j` belongs to. */
PORTABLE uint32_t stages_batch_index(const struct cursor *at, const struct stage_batch *batch,
                                     uint32_t j) {
    if (batch->in_rank_order) return 0;
    return at->stage == STAGE_RAIL ? j : batch->count == 1 ? 0 : j / (at->route->rail_count - 1);
}

/* Move `j` of the stage's step, which belongs to the pattern's move `whole`, the kth of the batch.
 * Ranks take their peers in different orders, so that they do not all write to one at a time. */
PORTABLE struct move stages_move(const struct cursor *at, const struct stage_batch *batch,
                                 uint32_t j, struct move whole, uint32_t k, int own_port) {
    const struct route *route = at->route;
    bool in_rank_order = batch->in_rank_order, scatters = at->stage == STAGE_SCATTER;
    if (at->stage == STAGE_RAIL)
        return stages_rail_move(at, batch, whole,
                                stages_part(at, whole, route->rail, 0, 0, in_rank_order), k,
                                own_port);
    int rail = wrap(route->rail + 1 + (int)(j - k * (route->rail_count - 1)), route->rail_count);
    int first_rank = route->index * route->rail_count;
    int local = in_rank_order ? route->ranks[first_rank + rail] - first_rank : rail;
    uint32_t own = port_bit(stages_own_port(route, in_rank_order));
    uint32_t peer = stages_local_bit(local, in_rank_order);
    uint32_t outward = peer | (at->work->kind == KIND_BROADCAST ? own : 0);
    struct move move = stages_part(at, whole, rail, scatters ? own : peer, scatters ? outward : own,
                                   in_rank_order);
    move.from_offset = move.to_offset = k * at->work->piece_bytes;
    return move;
}

#endif
