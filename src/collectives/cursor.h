/* Walks the steps of any work one at a time, for the host engine and the symbolic checker. It calls
 * the pattern through the work's row, and adds the stages if there are any. Kernels have loops of
 * their own. */
#ifndef COMM_COLLECTIVES_CURSOR_H
#define COMM_COLLECTIVES_CURSOR_H

#include "collectives/algorithms.h"
#include "collectives/uneven_stages.h"

static inline const struct pattern *cursor_pattern(const struct work *work) {
    return &algorithm_of(work)->pattern;
}

static inline bool cursor_in_rank_order(const struct work *work) {
    return work->stages == STAGES_IN_RANK_ORDER;
}

static inline bool cursor_is_uneven(const struct route *route) { return route->largest_host > 0; }

static inline int cursor_own_port(const struct work *work, const struct route *route) {
    if (cursor_is_uneven(route)) return uneven_own_port(route, cursor_in_rank_order(work));
    return work->stages ? stages_own_port(route, cursor_in_rank_order(work))
                        : cursor_pattern(work)->own_port(route);
}

/* The pattern's own number for a port, or -1 if the port leads to a rank of the host in a stage. */
static inline int cursor_pattern_port(const struct work *work, int port) {
    if (!work->stages) return port;
    bool in_rank_order = cursor_in_rank_order(work);
    return stages_is_host_port(port, in_rank_order)
               ? -1
               : port - stages_first_pattern_port(in_rank_order);
}

/* The rank behind a port, or -1. */
static inline int cursor_peer(const struct work *work, const struct route *route, int port,
                              bool sending) {
    int pattern_port = cursor_pattern_port(work, port);
    int member = pattern_port < 0 ? -1 : cursor_pattern(work)->peer(route, pattern_port, sending);
    if (cursor_is_uneven(route))
        return uneven_peer(work, route, port, member, cursor_in_rank_order(work));
    return work->stages ? stages_peer(work, route, port, member, cursor_in_rank_order(work))
                        : member;
}

/* A host of one rank has nothing to scatter or gather, so the cursor skips those stages. */
static inline int cursor_first_stage(const struct route *route) {
    int host_size = cursor_is_uneven(route) ? route->host_size : route->rail_count;
    return host_size == 1 ? STAGE_RAIL : STAGE_SCATTER;
}

static inline struct cursor cursor_start(const struct work *work, const struct route *route,
                                         int channel, int direction) {
    struct cursor at = {.work = work,
                        .route = route,
                        .channel = channel,
                        .direction = direction,
                        .piece = (uint64_t)channel,
                        .stage = cursor_first_stage(route)};
    if (cursor_pattern(work)->steps(&at) == 0) at.piece = work->pieces;
    return at;
}

static inline bool cursor_done(const struct cursor *at) { return at->piece >= at->work->pieces; }

static inline struct stage_batch cursor_batch(const struct cursor *at) {
    const struct pattern *pattern = cursor_pattern(at->work);
    struct move first = pattern->move(at, at->first_move);
    bool is_uneven = cursor_is_uneven(at->route);
    if (is_uneven) first = uneven_shorten(at, first);
    return (is_uneven ? uneven_batch : stages_batch)(at, pattern->step(at, first), first,
                                                     pattern->own_port(at->route),
                                                     cursor_in_rank_order(at->work));
}

static inline struct step cursor_step(const struct cursor *at) {
    const struct pattern *pattern = cursor_pattern(at->work);
    if (!at->work->stages) return pattern->step(at, pattern->move(at, 0));
    struct stage_batch batch = cursor_batch(at);
    return cursor_is_uneven(at->route) ? uneven_step(at, &batch) : stages_step(at, &batch);
}

static inline struct move cursor_move(const struct cursor *at, uint32_t j) {
    const struct pattern *pattern = cursor_pattern(at->work);
    if (!at->work->stages) return pattern->move(at, (int)j);
    struct stage_batch batch = cursor_batch(at);
    bool is_uneven = cursor_is_uneven(at->route);
    uint32_t k = is_uneven ? uneven_batch_index(at, &batch, j) : stages_batch_index(at, &batch, j);
    struct move whole = k == 0 ? batch.first : pattern->move(at, at->first_move + (int)k);
    int own_port = pattern->own_port(at->route);
    return is_uneven ? uneven_move(at, &batch, j, whole, k, own_port)
                     : stages_move(at, &batch, j, whole, k, own_port);
}

/* Where a move's offset lies in the slot behind `port`. */
static inline uint32_t cursor_slot_offset(const struct step *step, int port, uint32_t offset) {
    return offset - (port < HOST_PORTS ? step->host_offset : 0);
}

static inline void cursor_advance(struct cursor *at) {
    if (at->work->stages) {
        if (++at->stage < STAGE_COUNT && cursor_first_stage(at->route) == STAGE_SCATTER) return;
        at->stage = cursor_first_stage(at->route);
    }
    if (at->work->stages == STAGES_BY_RAIL) {
        uint32_t moves = cursor_batch(at).rail.moves;
        at->first_move += at->work->batch;
        if ((uint32_t)at->first_move < moves) return;
        at->first_move = 0;
    }
    stages_next_step(at, cursor_pattern(at->work)->steps(at));
}

#endif
