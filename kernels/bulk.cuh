// Makes moves in the bandwidth protocol: plain loads and stores, many in flight.
//
// The loops are functions of their own. Inlined, their set-up is hoisted out of the step loop, and
// takes the registers that the data needs.
#pragma once

#include "move.cuh"
#ifndef WIDE
#define WIDE 2
#endif

// A move's addresses, spread over a warp: lane p holds those of port p.
struct Ends {
    const char *source;
    char *target;
    uint32_t from, to;
    int own;

    DEVICE const char *source_of(int port) const {
        return reinterpret_cast<const char *>(warp_read(reinterpret_cast<uintptr_t>(source), port));
    }

    DEVICE char *target_of(int port) const {
        return reinterpret_cast<char *>(warp_read(reinterpret_cast<uintptr_t>(target), port));
    }
};

DEVICE Ends ends_of(const Slots &slots, int own, const work &work, const move &move,
                    uint64_t from_offset, uint64_t to_offset) {
    int port = lane_index();
    if (port == own)
        return {work.input + move.input_offset, work.output + move.output_offset, move.from,
                move.to, own};
    return {slots.from[port].at + from_offset, slots.to[port].at + to_offset, move.from, move.to,
            own};
}

// The bytes of a move that one loop covers, and who shares them.
struct Share {
    uint32_t begin, end;
    Crew crew;
};

// A thread's part of one pass: `count` units, a warp's width apart. That distance is a constant, so
// one address register serves them all.
template <class Unit, int count>
struct Tile {
    static constexpr int stride = WARP_THREADS * sizeof(Unit);
    uint32_t first, pass_bytes;
    int remaining; // from `first` to the end of the move

    DEVICE explicit Tile(Share share)
        : first(share.begin + share.crew.thread / WARP_THREADS * count * stride + lane_bytes()),
          pass_bytes(share.crew.threads * count * sizeof(Unit)), remaining(int(share.end - first)) {
    }

    static DEVICE int lane_bytes() { return lane_index() * int(sizeof(Unit)); }
    DEVICE bool warp_has_any() const { return remaining + lane_bytes() > 0; }

    DEVICE void advance() {
        first += pass_bytes;
        remaining -= int(pass_bytes);
    }

    DEVICE void read(Unit (&units)[count], const Ends &ends, int port, bool wanted = true) const {
        const char *at = ends.source_of(port) + first;
        int bytes = wanted ? remaining : 0;
        uint64_t policy = cache_policy(port == ends.own);
        UNROLLED for (int i = 0; i < count; i++, at += stride) {
            if constexpr (std::is_same_v<Unit, Words>)
                units[i] = load_bulk(at, i * stride < bytes, policy);
            else
                units[i] = i * stride < bytes ? *reinterpret_cast<const Unit *>(at) : Unit();
        }
    }

    DEVICE void write(const Ends &ends, const Unit (&units)[count]) const {
        NOT_UNROLLED for (uint32_t ports = ends.to; ports;) {
            int port = take_port(ports);
            char *at = ends.target_of(port) + first;
            uint64_t policy = cache_policy(port == ends.own);
            UNROLLED for (int i = 0; i < count; i++, at += stride) {
                if constexpr (std::is_same_v<Unit, Words>)
                    store_bulk(at, units[i], i * stride < remaining, policy);
                else if (i * stride < remaining)
                    *reinterpret_cast<Unit *>(at) = units[i];
            }
        }
    }
};

template <class Unit, int count>
DEVICE_CALLED void copy_units(Ends ends, Share share) {
    NOT_UNROLLED for (Tile<Unit, count> tile(share); tile.warp_has_any(); tile.advance()) {
        Unit units[count];
        tile.read(units, ends, lowest_bit(ends.from));
        tile.write(ends, units);
    }
}

// The ring's usual case needs no accumulator that outlives a unit, which leaves room for more
// loads.
template <class Element, class Unit, int count>
DEVICE_CALLED void fold_two(Ends ends, Share share, int op) {
    NOT_UNROLLED for (Tile<Unit, count> tile(share); tile.warp_has_any(); tile.advance()) {
        Unit left[count], right[count];
        uint32_t ports = ends.from;
        tile.read(left, ends, take_port(ports));
        tile.read(right, ends, take_port(ports));
        with_op(op, [&](auto constant) {
            UNROLLED for (int i = 0; i < count; i++) {
                auto values = Values<Element, Unit>::of(left[i]);
                values.template fold<constant.value>(Values<Element, Unit>::of(right[i]));
                left[i] = values.rounded();
            }
        });
        tile.write(ends, left);
    }
}

template <class Element>
struct Arithmetic {
    int op, divisor;
    bool scales;
    typename Element::Value scale;
};

// Any number of sources, `width` of them in flight at a time.
template <class Element, class Unit, int count, int width>
DEVICE_CALLED void fold_many(Ends ends, Share share, Arithmetic<Element> arithmetic) {
    using Sums = Values<Element, Unit>;
    NOT_UNROLLED for (Tile<Unit, count> tile(share); tile.warp_has_any(); tile.advance()) {
        Sums sums[count] = {};
        Unit units[width][count];
        NOT_UNROLLED for (uint32_t ports = ends.from; ports;) {
            uint32_t batch = ports;
            UNROLLED for (auto &source : units) {
                bool wanted = ports != 0;
                tile.read(source, ends, wanted ? take_port(ports) : 0, wanted);
            }
            UNROLLED for (int s = 0; s < width; s++) {
                if (!batch) break;
                bool first = s == 0 && batch == ends.from;
                if (take_port(batch) == ends.own && arithmetic.scales)
                    UNROLLED for (auto &unit : units[s]) unit =
                        scaled<Element>(unit, arithmetic.scale);
                if (first)
                    UNROLLED for (int i = 0; i < count; i++) sums[i] = Sums::of(units[s][i]);
                else
                    with_op(arithmetic.op, [&](auto constant) {
                        UNROLLED for (int i = 0; i < count; i++) sums[i]
                            .template fold<constant.value>(Sums::of(units[s][i]));
                    });
            }
        }
        UNROLLED for (int i = 0; i < count; i++) {
            if (arithmetic.divisor > 1) sums[i].divide(arithmetic.divisor);
            units[0][i] = sums[i].rounded();
        }
        tile.write(ends, units[0]);
    }
}

// Slots are aligned, so only callers' buffers can keep a move from 16-byte accesses. The bytes in a
// slot are the same either way.
DEVICE uint32_t vector_bytes(const Ends &ends, uint32_t bytes) {
    uint32_t lane = port_bit(lane_index());
    uintptr_t addresses = (ends.from & lane ? reinterpret_cast<uintptr_t>(ends.source) : 0) |
                          (ends.to & lane ? reinterpret_cast<uintptr_t>(ends.target) : 0);
    return warp_ballot(addresses % sizeof(Words)) ? 0 : bytes - bytes % sizeof(Words);
}

template <class Stored>
DEVICE void copy_bulk(Ends ends, uint32_t bytes, Crew crew) {
    uint32_t own = port_bit(ends.own);
    if (ends.from == own && ends.source_of(ends.own) == ends.target_of(ends.own)) ends.to &= ~own;
    if (!ends.to) return;
    uint32_t vectors_end = vector_bytes(ends, bytes);
    if (vectors_end > 0) copy_units<Words, 8 * WIDE>(ends, {0, vectors_end, crew});
    if (vectors_end < bytes) copy_units<Stored, 16>(ends, {vectors_end, bytes, crew});
}

template <class Element>
DEVICE void move_bulk(Ends ends, const work &work, const move &move, Crew crew) {
    using Stored = typename Element::Stored;
    bool scales = work.scaling != SCALE_NONE && (ends.from & port_bit(ends.own));
    int divisor = move.finishes ? work.divisor : 1;
    int plain_sources = scales || divisor > 1 ? 0 : count_bits(ends.from);
    if (plain_sources == 1) return copy_bulk<Stored>(ends, move.bytes, crew);

    Arithmetic<Element> arithmetic = {work.op, divisor, scales, scale_of<Element>(work)};
    uint32_t vectors_end = vector_bytes(ends, move.bytes);
    if (vectors_end > 0 && plain_sources == 2)
        fold_two<Element, Words, 4 * WIDE>(ends, {0, vectors_end, crew}, work.op);
    else if (vectors_end > 0)
        fold_many<Element, Words,
                  (sizeof(Stored) == 1  ? 1
                   : sizeof(Stored) < 4 ? WIDE
                                        : 2 * WIDE),
                  4>(ends, {0, vectors_end, crew}, arithmetic);
    if (vectors_end < move.bytes)
        fold_many<Element, Stored, sizeof(Stored) < 8 ? 8 : 4, 2>(
            ends, {vectors_end, move.bytes, crew}, arithmetic);
}
