// The stages on hosts that differ in size; see uneven_stages.h. They have kernels of their own, so
// that hosts of one size pay nothing for them.
#pragma once

#include "collectives/uneven_stages.h"
#include "stages.cuh"

struct UnevenHosts {
    static DEVICE int route_at(const gpu_rank &me, const work &work, int channel) {
        return route_index_on_channel(route_index(&work, channel, me.ring_count), channel,
                                      me.ring_count);
    }
    static DEVICE int peer(const work &work, const route *place, int port, int member,
                           bool in_rank_order) {
        return uneven_peer(&work, place, port, member, in_rank_order);
    }
    static DEVICE int size(const route *place) { return place->host_size; }
    static DEVICE int own_port(const route *place, bool in_rank_order) {
        return uneven_own_port(place, in_rank_order);
    }

    template <class Pattern>
    static DEVICE stage_batch batch(const cursor &at) {
        move first = uneven_shorten(&at, Pattern::move_at(at, at.first_move));
        return uneven_batch(&at, Pattern::step_of(at, first), first, Pattern::own_port(at),
                            Pattern::in_rank_order);
    }
    static DEVICE step step_of(const cursor &at, const stage_batch &batch) {
        return uneven_step(&at, &batch);
    }

    template <class Pattern>
    static DEVICE move move_at(const cursor &at, const stage_batch &batch, int j) {
        uint32_t k = uneven_batch_index(&at, &batch, j);
        return uneven_move(&at, &batch, j, whole_move<Pattern>(at, batch, k), k,
                           Pattern::own_port(at));
    }
};

template <class Pattern>
using UnevenStages = Stages<Pattern, UnevenHosts>;
