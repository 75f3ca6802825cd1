// Runs each step of a pattern between a scatter and a gather within the host; see stages.h.
#pragma once

#include "collective.cuh"

// The pattern's move that is the kth of the batch.
template <class Pattern>
DEVICE move whole_move(const cursor &at, const stage_batch &batch, uint32_t k) {
    return k == 0 ? batch.first : Pattern::move_at(at, at.first_move + int(k));
}

// The functions of stages.h, for hosts that all have the same number of ranks.
struct EvenHosts {
    static DEVICE int route_at(const gpu_rank &me, const work &work, int channel) {
        return route_index(&work, channel, me.ring_count);
    }
    static DEVICE int peer(const work &work, const route *place, int port, int member,
                           bool in_rank_order) {
        return stages_peer(&work, place, port, member, in_rank_order);
    }
    static DEVICE int size(const route *place) { return place->rail_count; }
    static DEVICE int own_port(const route *place, bool in_rank_order) {
        return stages_own_port(place, in_rank_order);
    }

    template <class Pattern>
    static DEVICE stage_batch batch(const cursor &at) {
        move first = Pattern::move_at(at, at.first_move);
        return stages_batch(&at, Pattern::step_of(at, first), first, Pattern::own_port(at),
                            Pattern::in_rank_order);
    }
    static DEVICE step step_of(const cursor &at, const stage_batch &batch) {
        return stages_step(&at, &batch);
    }

    template <class Pattern>
    static DEVICE move move_at(const cursor &at, const stage_batch &batch, int j) {
        uint32_t k = stages_batch_index(&at, &batch, j);
        return stages_move(&at, &batch, j, whole_move<Pattern>(at, batch, k), k,
                           Pattern::own_port(at));
    }
};

// A Pattern has the functions of a pattern header, the Mover for its moves in the bandwidth
// protocol, and the constant `in_rank_order`.
template <class Pattern, class Hosts = EvenHosts>
struct Stages : DefaultAlgorithm {
    static constexpr bool in_rank_order = Pattern::in_rank_order, is_hierarchical = !in_rank_order;

    static DEVICE route find_route(const gpu_rank &me, const work &work, int channel) {
        return me.routes[Hosts::route_at(me, work, channel)];
    }

    static DEVICE bool has_two_directions(const work &work) {
        return is_hierarchical && work.has_two_directions;
    }

    static DEVICE int peer(const work &work, const route *place, int port, bool sending) {
        int pattern_port = port - stages_first_pattern_port(in_rank_order);
        int member = stages_is_host_port(port, in_rank_order)
                         ? -1
                         : Pattern::peer(work, place, pattern_port, sending);
        return Hosts::peer(work, place, port, member, in_rank_order);
    }

    template <class Channel>
    static DEVICE bool take_stage(const Channel &channel, const cursor &at,
                                  const stage_batch &batch) {
        using Mover = typename Pattern::template Mover<typename Channel::Element>;
        step step = Hosts::step_of(at, batch);
        auto move_at = [&](int j) { return Hosts::template move_at<Pattern>(at, batch, j); };
        return !step.moves ||
               channel.template take<FAST_DIRECT_RANKS, Mover>(
                   *at.work, Hosts::own_port(at.route, in_rank_order), step, move_at);
    }

    template <class Channel>
    static DEVICE bool take_rail_step(const Channel &channel, cursor at) {
        for (at.first_move = 0;; at.first_move += at.work->batch) {
            stage_batch batch = Hosts::template batch<Pattern>(at);
            // Many of the chain's steps are empty, and its members may be single ranks, which have
            // nothing to scatter or gather. Each stage's arithmetic is on the critical path.
            if (in_rank_order && !batch.count) return true;
            if (in_rank_order && Hosts::size(at.route) == 1) {
                at.stage = STAGE_RAIL;
                return take_stage(channel, at, batch);
            }
            FOR_ROLLED (at.stage = STAGE_SCATTER; at.stage <= STAGE_GATHER; at.stage++)
                if (!take_stage(channel, at, batch)) return false;
            if (in_rank_order || at.first_move + batch.count == batch.rail.moves) return true;
        }
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        cursor at = channel.start(work);
        if (Pattern::steps(at) == 0) return true;
        FOR_ROLLED (; at.piece < work.pieces; stages_next_step(&at, Pattern::steps(at)))
            if (!take_rail_step(channel, at)) return false;
        return true;
    }
};
