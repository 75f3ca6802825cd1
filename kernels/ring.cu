// The ring. A chunk goes round once, and each rank that it passes folds its input in; then it goes
// round again, and each rank stores it. pattern_ring.h says which chunk a hop carries, and which
// hops each collective makes.
#include "collective.cuh"
#include "ring_link.cuh"

struct Ring : DefaultAlgorithm {
    static constexpr bool has_handshake = true;

    static DEVICE int peer(const work &, const route *place, int port, bool sending) {
        return ring_peer(place, port, sending);
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        RingLink<Channel> link(channel);
        cursor at = channel.start(work);
        FOR_ROLLED (; at.piece < work.pieces; at.piece += work.channels)
            FOR_ROLLED (at.index = 0; at.index < ring_steps(&at); at.index++)
                if (!link.template pass<2>(work, RING_OWN_PORT, ring_move(&at, 0))) return false;
        return true;
    }
};

#define RING_KERNELS(type, Element) COLLECTIVE_KERNELS(ring, Ring, type, Element)
FOR_EACH_TYPE(RING_KERNELS)
