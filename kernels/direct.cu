// The direct algorithm: one-shot or two-shot, in which every rank sends to every other.
#include "collective.cuh"

struct Direct : AllPairs {
    static constexpr bool has_handshake = true;

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        const route *place = channel.own_route();
        FOR_ROLLED (uint64_t piece = channel.first_piece; piece < work.pieces;
                    piece += work.channels)
            FOR_ROLLED (int index = 0; index < direct_phases(&work); index++) {
                phase phase = direct_phase(&work, place, index);
                step step = direct_phase_step(&work, place, phase, piece);
                auto move_at = [&](int j) {
                    return direct_phase_move(&work, place, phase, piece, j);
                };
                if (phase.from &&
                    !channel.template take<FAST_DIRECT_RANKS>(work, channel.me.rank, step, move_at))
                    return false;
            }
        return true;
    }
};

#define DIRECT_KERNELS(type, Element) COLLECTIVE_KERNELS(direct, Direct, type, Element)
FOR_EACH_TYPE(DIRECT_KERNELS)
