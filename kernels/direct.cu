// The direct algorithm: one-shot or two-shot, with every rank talking to every other.
#include "collective.cuh"

struct Direct : AllPairs {
    static constexpr bool negotiates = true, has_shortcut = true;

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        const route *place = channel.place();
        FOR_ROLLED (uint64_t piece = channel.index; piece < work.pieces; piece += work.channels)
            FOR_ROLLED (int index = 0; index < direct_steps(&work); index++) {
                phase phase = direct_phase(&work, place, index);
                step step = direct_step(&work, place, phase, piece);
                auto move_at = [&](int j) { return direct_move(&work, place, phase, piece, j); };
                if (phase.from && !channel.template take<USUAL_DIRECT_RANKS>(work, channel.me.rank,
                                                                             step, move_at))
                    return false;
            }
        return true;
    }
};

#define DIRECT_KERNELS(type, Element) COLLECTIVE_KERNELS(direct, Direct, type, Element)
FOR_EACH_TYPE(DIRECT_KERNELS)
