// Any of the patterns in rail_patterns.h, as the stages take it.
#pragma once

#include "collective.cuh"
#include "collectives/rail_patterns.h"

struct RailPattern {
    static constexpr bool in_rank_order = false;
    template <class Element>
    using Mover = DefaultMover<Element, FAST_DIRECT_RANKS>;

    static DEVICE int own_port(const cursor &at) {
        return rail_pattern_own_port(at.work, at.route);
    }
    static DEVICE int steps(const cursor &at) { return rail_pattern_steps(&at); }
    static DEVICE move move_at(const cursor &at, int j) { return rail_pattern_move(&at, j); }
    static DEVICE step step_of(const cursor &at, move any) { return rail_pattern_step(&at, any); }

    static DEVICE int peer(const work &work, const route *place, int port, bool sending) {
        return rail_pattern_peer(&work, place, port, sending);
    }
};
