// The chain, in the bandwidth protocol alone. See pattern_chain.h.
#include "collective.cuh"
#include "collectives/pattern_chain.h"

// Folds narrow floats with a float32 carry on one side or both. `Unit` is a stored element, or as
// many as a Vector has floats.
template <class Element, class Unit, int count>
DEVICE_CALLED void fold_carried(Ends ends, Share share, Arithmetic<Element> how) {
    using Sums = Values<Element, Unit>;
    using Carry =
        std::conditional_t<sizeof(Unit) == sizeof(typename Element::Stored), float, Vector>;
    using Narrow = Tile<Unit, count, false>;
    constexpr int widening = sizeof(Carry) / sizeof(Unit);
    const bool takes = ends.from & port_bit(CHAIN_PREVIOUS);
    const char *taken = ends.source_of(CHAIN_PREVIOUS);
    char *given = ends.target_of(CHAIN_NEXT);
    FOR_ROLLED (Narrow tile(share); tile.warp_has_any(); tile.advance()) {
        Sums sums[count] = {};
        Unit units[count];
        FOR_UNROLLED (int i = 0; i < count; i++) {
            if (!takes || !tile.has(i)) continue;
            Carry carry = *reinterpret_cast<const Carry *>(
                taken + (tile.first + i * Narrow::stride) * widening);
            memcpy(sums[i].at, &carry, sizeof carry);
        }
        FOR_ROLLED (uint32_t ports = ends.from & ~port_bit(CHAIN_PREVIOUS); ports;) {
            bool is_first = ports == ends.from;
            int port = take_port(ports);
            tile.read(units, ends.source_of(port));
            if (port == ends.own && how.scales)
                FOR_UNROLLED (auto &unit : units) unit = scaled<Element>(unit, how.scale);
            if (is_first)
                FOR_UNROLLED (int i = 0; i < count; i++) sums[i] = Sums::of(units[i]);
            else
                with_op(how.op, [&](auto constant) {
                    FOR_UNROLLED (int i = 0; i < count; i++)
                        sums[i].template fold<constant.value>(Sums::of(units[i]));
                });
        }
        if (ends.to & port_bit(CHAIN_NEXT)) {
            FOR_UNROLLED (int i = 0; i < count; i++)
                if (tile.has(i))
                    *reinterpret_cast<Carry *>(given + (tile.first + i * Narrow::stride) *
                                                           widening) = same_bits<Carry>(sums[i].at);
            continue;
        }
        FOR_UNROLLED (int i = 0; i < count; i++) {
            if (how.divisor > 1) sums[i].divide(how.divisor);
            units[i] = sums[i].rounded();
        }
        tile.write(ends, units);
    }
}

template <class Element>
struct CarryingMover {
    using Stored = typename Element::Stored;

    static DEVICE void make(Ends ends, const work &work, const move &move, Crew crew) {
        if constexpr (sizeof(Stored) < sizeof(typename Element::Value))
            if (chain_takes_wide(&work, move.from) || chain_gives_wide(&work, move.to)) {
                using Four = std::conditional_t<sizeof(Stored) == 1, uint32_t, uint64_t>;
                Arithmetic<Element> how = {work.op, work.divisor, work.scaling != SCALE_NONE,
                                           scale_of<Element>(work)};
                Dealer dealer = {0, move.bytes, crew};
                if (is_aligned(ends))
                    dealer.deal(sizeof(Four), [&](Share share) {
                        fold_carried<Element, Four, 8>(ends, share, how);
                    });
                return dealer.deal(
                    1, [&](Share share) { fold_carried<Element, Stored, 8>(ends, share, how); });
            }
        move_bulk<Element, USUAL_DIRECT_RANKS>(ends, work, move, crew);
    }
};

struct Chain : UsualAlgorithm {
    static constexpr bool negotiates = true;

    static DEVICE int peer(const work &, const route *place, int port, bool) {
        return chain_peer(place, port);
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        using Mover = CarryingMover<typename Channel::Element>;
        const route *place = channel.place();
        FOR_ROLLED (uint64_t piece = channel.index; piece < work.pieces; piece += work.channels) {
            int steps = chain_steps(&work, place, channel.index, piece);
            FOR_ROLLED (int index = 0; index < steps; index++) {
                chain_turn turn = chain_turn_at(&work, place, channel.index, piece, index);
                auto move_at = [&](int j) { return chain_move(&work, place, turn, j); };
                if (turn.from &&
                    !channel.template take<USUAL_DIRECT_RANKS, Mover>(
                        work, chain_own_port(place), chain_step(&work, place, turn), move_at))
                    return false;
            }
        }
        return true;
    }
};

#define CHAIN_KERNEL(type, Element)                                                                \
    COMM_KERNEL(chain_bandwidth_##type, BLOCK_THREADS, gpu_collectives) {                          \
        run_collectives<Chain, Element, false>(arguments);                                         \
    }
FOR_EACH_TYPE(CHAIN_KERNEL)
