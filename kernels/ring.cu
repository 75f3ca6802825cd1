// The ring. A chunk goes round once, and each rank that it passes folds its input in; then it goes
// round again, and each rank stores it. pattern_ring.h says which chunk a hop carries, and which
// hops each collective makes.
#include "collective.cuh"
#include "ring_link.cuh"

struct Ring : UsualAlgorithm {
    static constexpr bool negotiates = true, has_shortcut = true;

    static DEVICE int peer(const work &, const route *place, int port, bool sending) {
        return ring_peer(place, port, sending);
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        RingLink<Channel> link(channel);
        const route *place = channel.place();
        FOR_ROLLED (uint64_t piece = channel.index; piece < work.pieces; piece += work.channels)
            FOR_ROLLED (int hop = 0; hop < ring_steps(&work, place); hop++)
                if (!link.template pass<2>(work, RING_OWN_PORT,
                                           ring_move(&work, place, piece, hop)))
                    return false;
        return true;
    }
};

#define RING_KERNELS(type, Element) COLLECTIVE_KERNELS(ring, Ring, type, Element)
FOR_EACH_TYPE(RING_KERNELS)
