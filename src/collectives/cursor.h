/* Walks the steps of any work, flat or staged, one at a time: for the host engine and the symbolic
 * checker. Kernels have loops of their own. */
#ifndef COMM_COLLECTIVES_CURSOR_H
#define COMM_COLLECTIVES_CURSOR_H

#include "collectives/pattern_chain.h"
#include "collectives/stages.h"

static inline int cursor_own_port(const struct work *work, const struct route *route) {
    if (work->pattern == PATTERN_CHAIN) return chain_own_port(route);
    return work->staged ? route->rail : pattern_own_port(work->pattern, route);
}

/* The rank behind a port, or -1. */
static inline int cursor_peer(const struct work *work, const struct route *route, int port,
                              bool sending) {
    if (work->pattern == PATTERN_CHAIN) return chain_peer(route, port);
    return work->staged ? stages_peer(work, route, port, sending)
                        : pattern_peer(work->pattern, route, port, sending);
}

static inline bool cursor_is_in_chain(const struct cursor *at) {
    return at->work->pattern == PATTERN_CHAIN;
}

static inline struct chain_turn cursor_turn(const struct cursor *at) {
    return chain_turn_at(at->work, at->route, at->channel, at->piece, at->index);
}

static inline int cursor_steps(const struct cursor *at) {
    return cursor_is_in_chain(at) ? chain_steps(at->work, at->route, at->channel, at->piece)
                                  : pattern_steps(at);
}

static inline struct cursor cursor_start(const struct work *work, const struct route *route,
                                         int channel, int strand) {
    struct cursor at = {.work = work,
                        .route = route,
                        .channel = channel,
                        .strand = strand,
                        .piece = (uint64_t)channel};
    if (cursor_steps(&at) == 0) at.piece = work->pieces;
    return at;
}

static inline bool cursor_done(const struct cursor *at) { return at->piece >= at->work->pieces; }

static inline struct step cursor_step(const struct cursor *at) {
    if (cursor_is_in_chain(at)) return chain_step(at->work, at->route, cursor_turn(at));
    if (!at->work->staged) return pattern_step(at, pattern_move(at, 0));
    struct stage_batch batch = stages_batch(at);
    return stages_step(at, &batch);
}

static inline struct move cursor_move(const struct cursor *at, uint32_t j) {
    if (cursor_is_in_chain(at)) return chain_move(at->work, at->route, cursor_turn(at), (int)j);
    if (!at->work->staged) return pattern_move(at, (int)j);
    struct stage_batch batch = stages_batch(at);
    return stages_move(at, &batch, j);
}

/* Where a move's offset lies in the slot behind `port`. */
static inline uint32_t cursor_slot_offset(const struct step *step, int port, uint32_t offset) {
    return offset - (port < HOST_PORTS ? step->host_offset : 0);
}

static inline void cursor_advance(struct cursor *at) {
    if (at->work->staged) {
        if (++at->stage < STAGE_COUNT) return;
        at->stage = 0;
        uint32_t moves = stages_batch(at).rail.moves;
        at->first_move += at->work->batch;
        if ((uint32_t)at->first_move < moves) return;
        at->first_move = 0;
    }
    if (++at->index < cursor_steps(at)) return;
    at->index = 0;
    at->piece += at->work->channels;
}

#endif
