// The ring: each hop receives from the previous rank, folds in the input, and sends to the next.
#include "channel.cuh"
#include "collectives/pattern_ring.h"

struct Ring {
    static constexpr bool negotiates = true;
    static DEVICE bool has_two_lanes(const work &) { return false; }

    static DEVICE route place(const gpu_rank &me, int channel) {
        return me.routes[route_index(SHAPE_RING, channel, me.ring_count)];
    }

    static DEVICE int peer(const work &, const route *place, int port, bool sending) {
        return ring_peer(place, port, sending);
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        NOT_UNROLLED for (uint64_t piece = channel.index; piece < work.pieces;
                          piece += work.channels)
            NOT_UNROLLED for (int hop = 0; hop < ring_steps(&work, channel.place()); hop++) {
            move move = ring_move(&work, channel.place(), piece, hop);
            if (!channel.template take<2>(work, RING_OWN_PORT, step_around(move, RING_OWN_PORT),
                                          [&](int) { return move; }))
                return false;
        }
        return true;
    }
};

#define RING_KERNELS(type, Element) COLLECTIVE_KERNELS(ring, Ring, type, Element)
FOR_EACH_TYPE(RING_KERNELS)
