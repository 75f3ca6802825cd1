/* The stages of stages.h where hosts differ in their numbers of ranks. Shared with kernels.
 *
 * There are fewer rails than the largest host has ranks. A rank without a rail scatters to those
 * that have one and gathers from them, and has no part in the stage between. Which ranks are on
 * the rails may differ between channels, so a host's ports are always in the order of its ranks.
 *
 * In an all-gather or a reduce-scatter a host has more chunks than rails, so the pieces of its
 * chunks are dealt out to the rails in turn. The pattern's piece counts those rounds. Every host
 * is dealt as many chunks as the largest has, and those of the ranks that it lacks are empty. A
 * piece thus takes another rank's rail, and both collectives have all three stages. */
#ifndef COMM_COLLECTIVES_UNEVEN_STAGES_H
#define COMM_COLLECTIVES_UNEVEN_STAGES_H

#include "collectives/stages.h"

/* ---- A host's row; see plan.host_rows ---- */

PORTABLE const int32_t *uneven_row(const struct route *route, int member) {
    return &route->ranks[(int64_t)member * (route->largest_host + route->rail_count + 1)];
}

/* The local index of the rank that a member has on `rail`. */
PORTABLE int uneven_local_on(const struct route *route, int member, int rail) {
    return uneven_row(route, member)[route->largest_host + rail];
}

/* The ports of the own host's ranks that have a rail. */
PORTABLE uint32_t uneven_ports_on_rails(const struct route *route, bool in_rank_order) {
    return (uint32_t)uneven_row(route, route->index)[route->largest_host + route->rail_count]
           << stages_first_host_port(in_rank_order);
}

/* ---- Ports ---- */

PORTABLE int uneven_own_port(const struct route *route, bool in_rank_order) {
    return stages_first_host_port(in_rank_order) + route->local_index;
}

/* Like stages_peer. Two ranks without a rail have no links with each other. */
PORTABLE int uneven_peer(const struct work *work, const struct route *route, int port, int member,
                         bool in_rank_order) {
    if (stages_is_host_port(port, in_rank_order)) {
        int local = port - stages_first_host_port(in_rank_order);
        bool is_linked =
            local < route->host_size && local != route->local_index &&
            (route->rail >= 0 || uneven_ports_on_rails(route, in_rank_order) & port_bit(port));
        return is_linked ? uneven_row(route, route->index)[local] : -1;
    }
    if (!in_rank_order && work->has_stash && port - HOST_PORTS == route->index)
        member = route->index;
    if (member < 0 || route->rail < 0) return -1;
    return uneven_row(route, member)[uneven_local_on(route, member, route->rail)];
}

/* ---- Parts ---- */

/* A piece of the chunk of a host's rank. */
struct dealt_piece {
    uint64_t piece;
    int local;
};

/* What `rail` takes of each host in the pattern's piece `round`. */
PORTABLE struct dealt_piece uneven_dealt(const struct route *route, uint64_t round, int rail) {
    uint64_t number = round * route->rail_count + rail, piece = number / route->largest_host;
    struct dealt_piece dealt = {piece, (int)(number - piece * route->largest_host)};
    return dealt;
}

/* The part for `rail` of the piece that the pattern's move `whole` covers, without its ports. */
PORTABLE struct move uneven_part(const struct cursor *at, struct move whole, int rail) {
    const struct route *route = at->route;
    if (!kind_has_chunks(at->work->kind))
        return work_move(at->work, whole.chunk * route->rail_count + rail, whole.piece, 0, 0);
    struct dealt_piece dealt = uneven_dealt(route, whole.piece, rail);
    int rank = uneven_row(route, whole.chunk)[dealt.local];
    struct move part = work_move(at->work, rank < 0 ? 0 : rank, dealt.piece, 0, 0);
    if (rank < 0) part.bytes = 0;
    return part;
}

/* A rank without a rail follows the pattern on the first, to know when to scatter and gather. */
PORTABLE int uneven_followed_rail(const struct route *route) {
    return route->rail < 0 ? 0 : route->rail;
}

/* Gives the pattern's move the length of this rank's part, for the pattern's step to follow. */
PORTABLE struct move uneven_shorten(const struct cursor *at, struct move whole) {
    whole.bytes = uneven_part(at, whole, uneven_followed_rail(at->route)).bytes;
    return whole;
}

/* ---- Batches and steps ---- */

/* Like stages_batch. `first` has been shortened. */
PORTABLE struct stage_batch uneven_batch(const struct cursor *at, struct step step,
                                         struct move first, int own_port, bool in_rank_order) {
    const struct work *work = at->work;
    const struct route *route = at->route;
    /* A pattern may take a length from the number of its piece, which is here that of a round. */
    if (kind_has_chunks(work->kind)) {
        uint32_t least_bytes = step.moves > 1 ? work->piece_bytes : first.bytes;
        if (step.sent_bytes < least_bytes) step.sent_bytes = least_bytes;
    }
    struct stage_batch batch = stages_bare_batch(at, step, first, in_rank_order);
    uint32_t sources = (port_bit(route->host_size) - 1) << stages_first_host_port(in_rank_order);
    uint32_t targets = sources, root = stages_local_bit(work->root_local, in_rank_order);
    if (kind_has_chunks(work->kind)) {
        int owner = uneven_dealt(route, first.piece, uneven_followed_rail(route)).local;
        uint32_t port =
            stages_local_bit(owner < route->host_size ? owner : route->local_index, in_rank_order);
        sources = work->kind == KIND_ALL_GATHER ? port : sources;
        targets = work->kind == KIND_ALL_GATHER ? targets : port;
    } else if (work->kind == KIND_REDUCE) {
        targets = root;
    } else if (work->kind == KIND_BROADCAST) {
        sources = root;
        if (route->index == work->root_index && route->local_index != work->root_local)
            targets &= ~root;
    }
    if (stages_reads_input(at, first, own_port, in_rank_order)) batch.sources = sources;
    if (first.to & port_bit(own_port)) batch.targets = targets;
    return batch;
}

/* The rails that a rank scatters to, or gathers from. They follow each other round the host. */
struct rail_range {
    int first, count;
};

/* Whether the cursor's stage only passes a piece between its owner and its rail. */
PORTABLE bool uneven_has_one_rail(const struct cursor *at) {
    return at->work->kind == (at->stage == STAGE_SCATTER ? KIND_ALL_GATHER : KIND_REDUCE_SCATTER);
}

/* Ranks start at different rails, so that they do not all write to one at a time. */
PORTABLE struct rail_range uneven_rails(const struct cursor *at, const struct stage_batch *batch) {
    const struct work *work = at->work;
    const struct route *route = at->route;
    struct rail_range range = {route->rail + 1, route->rail_count - (route->rail >= 0)};
    bool scatters = at->stage == STAGE_SCATTER, is_root = route->local_index == work->root_local;
    if (uneven_has_one_rail(at)) {
        range.first = wrap(route->local_index - uneven_dealt(route, batch->first.piece, 0).local,
                           route->largest_host);
        range.count = range.first < route->rail_count && range.first != route->rail;
    } else if (work->kind == (scatters ? KIND_BROADCAST : KIND_REDUCE)) {
        if (!is_root) range.count = 0;
    } else if (work->kind == KIND_BROADCAST && is_root && route->index == work->root_index) {
        range.count = 0; /* The root has filled its output as it scattered. */
    }
    if (!(scatters ? batch->sources : batch->targets)) range.count = 0;
    return range;
}

/* Like stages_step. Only the first move of an all-gather's batch has the host's own chunks. */
PORTABLE struct step uneven_step(const struct cursor *at, const struct stage_batch *batch) {
    const struct route *route = at->route;
    bool in_rank_order = batch->in_rank_order;
    uint32_t own = port_bit(uneven_own_port(route, in_rank_order));
    struct step step = {0, 0, 0, 0, batch->count * at->work->piece_bytes, 0, 0};
    if (batch->count == 0) return step;
    if (at->stage == STAGE_RAIL) return route->rail < 0 ? step : stages_rail_step(at, batch, own);
    struct rail_range range = uneven_rails(at, batch);
    if (range.count == 0) return step;
    bool has_one_rail = uneven_has_one_rail(at);
    uint32_t ports =
        has_one_rail
            ? stages_local_bit(uneven_local_on(route, route->index, range.first), in_rank_order)
            : uneven_ports_on_rails(route, in_rank_order) & ~own;
    step.moves = has_one_rail ? 1 : batch->count * range.count;
    if (has_one_rail) step.sent_bytes = at->work->piece_bytes;
    if (at->stage == STAGE_SCATTER)
        step.fill = step.send = ports;
    else
        step.await = step.release = ports;
    return step;
}

/* ---- Moves ---- */

/* Like stages_batch_index. */
PORTABLE uint32_t uneven_batch_index(const struct cursor *at, const struct stage_batch *batch,
                                     uint32_t j) {
    if (at->stage == STAGE_RAIL) return j;
    if (batch->count == 1 || uneven_has_one_rail(at)) return 0;
    return j / (at->route->rail_count - (at->route->rail >= 0));
}

/* Like stages_move. An all-gather takes the rank's own piece from its input and not from the rail,
 * since in place not even a failure may change that. */
PORTABLE struct move uneven_move(const struct cursor *at, const struct stage_batch *batch,
                                 uint32_t j, struct move whole, uint32_t k, int own_port) {
    const struct route *route = at->route;
    if (at->stage == STAGE_RAIL)
        return stages_rail_move(at, batch, whole, uneven_part(at, whole, route->rail), k, own_port);
    bool in_rank_order = batch->in_rank_order;
    struct rail_range range = uneven_rails(at, batch);
    int rail = wrap(range.first + (int)(j - k * range.count), route->rail_count);
    uint32_t own = port_bit(uneven_own_port(route, in_rank_order));
    uint32_t peer = stages_local_bit(uneven_local_on(route, route->index, rail), in_rank_order);
    struct move move = uneven_part(at, whole, rail);
    if (at->stage == STAGE_SCATTER) {
        move.from = own;
        move.to = peer | (at->work->kind == KIND_BROADCAST ? own : 0);
    } else {
        bool is_own = at->work->kind == KIND_ALL_GATHER &&
                      move.chunk == uneven_row(route, route->index)[route->local_index];
        move.from = is_own ? own : peer;
        move.to = own;
    }
    move.from_offset = move.to_offset = k * at->work->piece_bytes;
    return move;
}

#endif
