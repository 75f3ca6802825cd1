// The loops of the bandwidth protocol: plain loads and stores, many in flight.
//
// The loops are functions of their own. Inlined, their set-up is hoisted out of the step loop, and
// takes the registers that the data needs.
#pragma once

#include "move.cuh"

// A move's addresses, spread over a warp: lane p holds those of port p.
struct Ends {
    const char *source;
    char *target;
    uint32_t from, to;
    int own;
    uint32_t buffers; // the ports that are callers' buffers and not slots

    DEVICE const char *source_of(int port) const {
        return reinterpret_cast<const char *>(warp_read(reinterpret_cast<uintptr_t>(source), port));
    }

    DEVICE char *target_of(int port) const {
        return reinterpret_cast<char *>(warp_read(reinterpret_cast<uintptr_t>(target), port));
    }
};

// The bytes of a move that one loop covers, and the threads that share them.
struct Share {
    uint32_t begin, end;
    ThreadGroup group;
};

// A thread's part of one pass: `count` units, a warp's width apart. That distance is a constant, so
// one address register serves them all. Where the tiles are `whole`, no access needs a test; with
// many accesses, the tests would cost more time than the memory.
template <class UnitType, int unit_count, bool whole>
struct Tile {
    using Unit = UnitType;
    static constexpr int count = unit_count, stride = WARP_THREADS * sizeof(Unit);
    static constexpr int warp_bytes = count * stride;
    uint32_t first, pass_bytes;
    int remaining; // from `first` to the end of the share

    DEVICE explicit Tile(Share share)
        : first(share.begin + share.group.thread / WARP_THREADS * warp_bytes + lane_bytes()),
          pass_bytes(share.group.threads * count * sizeof(Unit)),
          remaining(int(share.end - first)) {}

    static DEVICE int lane_bytes() { return lane_index() * int(sizeof(Unit)); }
    DEVICE bool warp_has_any() const { return remaining + lane_bytes() > 0; }
    DEVICE bool has(int i) const { return whole || i * stride < remaining; }

    DEVICE void advance() {
        first += pass_bytes;
        remaining -= int(pass_bytes);
    }

    DEVICE void read(Unit (&units)[count], const char *source) const {
        const char *at = source + first;
        FOR_UNROLLED (int i = 0; i < count; i++, at += stride) {
            if constexpr (std::is_same_v<Unit, Vector>)
                units[i] = has(i) ? load_bulk<whole>(at) : Vector();
            else
                units[i] = has(i) ? load_element<whole, Unit>(at) : Unit();
        }
    }

    template <bool streaming>
    DEVICE void write(char *target, const Unit (&units)[count]) const {
        char *at = target + first;
        FOR_UNROLLED (int i = 0; i < count; i++, at += stride) {
            if (!has(i)) continue;
            if constexpr (std::is_same_v<Unit, Vector>)
                store_bulk<streaming>(at, units[i]);
            else
                store_element<streaming>(at, units[i]);
        }
    }

    DEVICE void write(char *target, const Unit (&units)[count], bool is_buffer) const {
        if (whole && is_buffer)
            write<true>(target, units);
        else
            write<false>(target, units);
    }

    DEVICE void write(const Ends &ends, const Unit (&units)[count]) const {
        FOR_ROLLED (uint32_t ports = ends.to; ports;) {
            int port = take_port(ports);
            write(ends.target_of(port), units, ends.buffers & port_bit(port));
        }
    }
};

template <class Tile>
DEVICE_CALLED void copy_tiles(Ends ends, Share share) {
    FOR_ROLLED (Tile tile(share); tile.warp_has_any(); tile.advance()) {
        typename Tile::Unit units[Tile::count];
        tile.read(units, ends.source_of(lowest_bit(ends.from)));
        tile.write(ends, units);
    }
}

// Folds from `fewest` to `width` sources into at most `width` targets. The addresses are found
// before the loop, since few warps run to hide its instructions.
template <class Element, class Tile, int fewest, int width, bool only_adds>
DEVICE_CALLED void fold_few(Ends ends, Share share, int op, bool finishes) {
    static_assert(only_adds || width == 2, "the wider loops have no other operator");
    using Unit = typename Tile::Unit;
    using Sums = Values<Element, Unit>;
    int source_count = count_bits(ends.from), target_count = count_bits(ends.to);
    const char *sources[width];
    char *targets[width];
    uint32_t buffers = 0;
    FOR_UNROLLED (int s = 0; s < width; s++) {
        int port = ends.to ? take_port(ends.to) : 0;
        sources[s] = ends.source_of(ends.from ? take_port(ends.from) : 0);
        targets[s] = ends.target_of(port);
        buffers |= (ends.buffers >> port & 1) << s;
    }
    FOR_ROLLED (Tile tile(share); tile.warp_has_any(); tile.advance()) {
        Unit units[width][Tile::count] = {};
        FOR_UNROLLED (int s = 0; s < width; s++)
            if (s < fewest || s < source_count) tile.read(units[s], sources[s]);
        if constexpr (width == 2) {
            with_op(only_adds ? COMM_SUM : op, [&](auto constant) {
                FOR_UNROLLED (int i = 0; i < Tile::count; i++)
                    units[0][i] = fold_two<Element, constant.value>(units[0][i], units[1][i]);
            });
        } else {
            // Without this, the assembler saves registers by delaying each load until its use.
            warp_barrier();
            FOR_UNROLLED (int i = 0; i < Tile::count; i++) {
                Sums sums = Sums::of(units[0][i]);
                FOR_UNROLLED (int s = 1; s < width; s++)
                    if (s < fewest || s < source_count)
                        sums.template fold<COMM_SUM>(Sums::of(units[s][i]));
                units[0][i] = sums.rounded_loosely();
            }
        }
        if (std::is_floating_point_v<typename Element::Stored> && finishes)
            FOR_UNROLLED (auto &unit : units[0]) unit = Sums::of(unit).rounded();
        FOR_UNROLLED (int t = 0; t < width; t++)
            if (t < target_count) tile.write(targets[t], units[0], buffers & port_bit(t));
    }
}

template <class Element>
struct Arithmetic {
    int op, divisor;
    bool scales;
    typename Element::Value scale;
};

// Folds any number of sources, with `width` of them in flight at a time.
template <class Element, class Tile, int width>
DEVICE_CALLED void fold_many(Ends ends, Share share, Arithmetic<Element> arithmetic) {
    using Unit = typename Tile::Unit;
    using Sums = Values<Element, Unit>;
    constexpr int count = Tile::count;
    FOR_ROLLED (Tile tile(share); tile.warp_has_any(); tile.advance()) {
        Sums sums[count] = {};
        Unit units[width][count];
        FOR_ROLLED (uint32_t ports = ends.from; ports;) {
            uint32_t batch = ports;
            FOR_UNROLLED (auto &source : units) {
                if (ports)
                    tile.read(source, ends.source_of(take_port(ports)));
                else // Left unset, it would hold its registers throughout the loop.
                    FOR_UNROLLED (auto &unit : source) unit = Unit();
            }
            FOR_UNROLLED (int s = 0; s < width; s++) {
                if (!batch) break;
                bool first = s == 0 && batch == ends.from;
                if (take_port(batch) == ends.own && arithmetic.scales)
                    FOR_UNROLLED (auto &unit : units[s])
                        unit = scaled<Element>(unit, arithmetic.scale);
                if (first)
                    FOR_UNROLLED (int i = 0; i < count; i++) sums[i] = Sums::of(units[s][i]);
                else
                    with_op(arithmetic.op, [&](auto constant) {
                        FOR_UNROLLED (int i = 0; i < count; i++)
                            sums[i].template fold<constant.value>(Sums::of(units[s][i]));
                    });
            }
        }
        FOR_UNROLLED (int i = 0; i < count; i++) {
            if (arithmetic.divisor > 1) sums[i].divide(arithmetic.divisor);
            units[0][i] = sums[i].rounded();
        }
        tile.write(ends, units[0]);
    }
}
