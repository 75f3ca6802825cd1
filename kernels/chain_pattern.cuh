// The chain of pattern_chain.h, as the stages take it.
#pragma once

#include "collective.cuh"
#include "collectives/pattern_chain.h"

// Folds narrow floats where the partial sum that comes in, or the one that goes out, is float32.
// `Unit` is one stored element, or four of them, whose partial sums fill a Vector.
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

    static DEVICE void make(Ends ends, const work &work, const move &move, ThreadGroup group) {
        if constexpr (sizeof(Stored) < sizeof(typename Element::Value))
            if (work_reads_wide(&work, move.from) || work_writes_wide(&work, move.to)) {
                using Four = std::conditional_t<sizeof(Stored) == 1, uint32_t, uint64_t>;
                Arithmetic<Element> how = {work.op, work.divisor, work.scaling != SCALE_NONE,
                                           scale_of<Element>(work)};
                LoopSplitter splitter = {0, move.bytes, group};
                if (is_aligned(ends))
                    splitter.run(sizeof(Four), [&](Share share) {
                        fold_carried<Element, Four, 8>(ends, share, how);
                    });
                return splitter.run(
                    1, [&](Share share) { fold_carried<Element, Stored, 8>(ends, share, how); });
            }
        move_bulk<Element, FAST_DIRECT_RANKS>(ends, work, move, group);
    }
};

// Of the generic types, only those of float8 are carried.
template <>
struct CarryingMover<GenericByte> {
    static DEVICE void make(Ends ends, const work &work, const move &move, ThreadGroup group) {
        if (work_reads_wide(&work, move.from) || work_writes_wide(&work, move.to))
            with_float8_type(work.type, [&](auto element) {
                CarryingMover<decltype(element)>::make(ends, work, move, group);
            });
        else
            move_bulk<GenericByte, FAST_DIRECT_RANKS>(ends, work, move, group);
    }
};

template <>
struct CarryingMover<GenericWide> : DefaultMover<GenericWide, FAST_DIRECT_RANKS> {};

struct ChainPattern {
    static constexpr bool in_rank_order = true;
    template <class Element>
    using Mover = CarryingMover<Element>;

    static DEVICE int own_port(const cursor &at) { return chain_own_port(at.route); }
    static DEVICE int steps(const cursor &at) { return chain_steps(&at); }
    static DEVICE move move_at(const cursor &at, int j) { return chain_move(&at, j); }
    static DEVICE step step_of(const cursor &at, move any) { return chain_step(&at, any); }

    static DEVICE int peer(const work &, const route *place, int port, bool sending) {
        return chain_peer(place, port, sending);
    }
};
