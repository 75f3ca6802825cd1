// The log-step exchange of pattern_exchange.h, for all-gather and reduce-scatter.
#include "collective.cuh"
#include "collectives/pattern_exchange.h"

struct Exchange : DefaultAlgorithm {
    static DEVICE int peer(const work &, const route *place, int port, bool sending) {
        return exchange_peer(place, port, sending);
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        cursor at = channel.start(work);
        FOR_ROLLED (; at.piece < work.pieces; at.piece += work.channels)
            FOR_ROLLED (at.index = 0; at.index < exchange_steps(&at); at.index++) {
                auto move_at = [&](int j) { return exchange_move(&at, j); };
                if (!channel.template take<2>(work, EXCHANGE_OWN_PORT, exchange_step(&at, {}),
                                              move_at))
                    return false;
            }
        return true;
    }
};

#define EXCHANGE_KERNELS(type, Element) COLLECTIVE_KERNELS(exchange, Exchange, type, Element)
FOR_EACH_TYPE(EXCHANGE_KERNELS)
