// Makes moves in the bandwidth protocol: plain loads and stores, many in flight.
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
        : first(share.begin + share.crew.thread / WARP_THREADS * warp_bytes + lane_bytes()),
          pass_bytes(share.crew.threads * count * sizeof(Unit)), remaining(int(share.end - first)) {
    }

    static DEVICE int lane_bytes() { return lane_index() * int(sizeof(Unit)); }
    DEVICE bool warp_has_any() const { return remaining + lane_bytes() > 0; }
    DEVICE bool has(int i) const { return whole || i * stride < remaining; }

    DEVICE void advance() {
        first += pass_bytes;
        remaining -= int(pass_bytes);
    }

    DEVICE void read(Unit (&units)[count], const Ends &ends, int port) const {
        const char *at = ends.source_of(port) + first;
        uint64_t policy = cache_policy(whole && port == ends.own);
        UNROLLED for (int i = 0; i < count; i++, at += stride) {
            if constexpr (std::is_same_v<Unit, Words>)
                units[i] = has(i) ? load_bulk(at, policy) : Words();
            else
                units[i] = has(i) ? *reinterpret_cast<const Unit *>(at) : Unit();
        }
    }

    DEVICE void write(const Ends &ends, const Unit (&units)[count]) const {
        NOT_UNROLLED for (uint32_t ports = ends.to; ports;) {
            int port = take_port(ports);
            char *at = ends.target_of(port) + first;
            uint64_t policy = cache_policy(whole && port == ends.own);
            UNROLLED for (int i = 0; i < count; i++, at += stride) {
                if (!has(i)) continue;
                if constexpr (std::is_same_v<Unit, Words>)
                    store_bulk(at, units[i], policy);
                else
                    *reinterpret_cast<Unit *>(at) = units[i];
            }
        }
    }
};

template <class Tile>
DEVICE_CALLED void copy_tiles(Ends ends, Share share) {
    NOT_UNROLLED for (Tile tile(share); tile.warp_has_any(); tile.advance()) {
        typename Tile::Unit units[Tile::count];
        tile.read(units, ends, lowest_bit(ends.from));
        tile.write(ends, units);
    }
}

// The ring's usual case needs no accumulator that outlives a unit, which leaves room for more
// loads.
template <class Element, class Tile>
DEVICE_CALLED void fold_two(Ends ends, Share share, int op) {
    using Sums = Values<Element, typename Tile::Unit>;
    NOT_UNROLLED for (Tile tile(share); tile.warp_has_any(); tile.advance()) {
        typename Tile::Unit left[Tile::count], right[Tile::count];
        uint32_t ports = ends.from;
        tile.read(left, ends, take_port(ports));
        tile.read(right, ends, take_port(ports));
        with_op(op, [&](auto constant) {
            UNROLLED for (int i = 0; i < Tile::count; i++) {
                Sums sums = Sums::of(left[i]);
                sums.template fold<constant.value>(Sums::of(right[i]));
                left[i] = sums.rounded();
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
template <class Element, class Tile, int width>
DEVICE_CALLED void fold_many(Ends ends, Share share, Arithmetic<Element> arithmetic) {
    using Unit = typename Tile::Unit;
    using Sums = Values<Element, Unit>;
    constexpr int count = Tile::count;
    NOT_UNROLLED for (Tile tile(share); tile.warp_has_any(); tile.advance()) {
        Sums sums[count] = {};
        Unit units[width][count];
        NOT_UNROLLED for (uint32_t ports = ends.from; ports;) {
            uint32_t batch = ports;
            UNROLLED for (auto &source : units) {
                if (ports)
                    tile.read(source, ends, take_port(ports));
                else // or it would count as live, and hold its registers throughout
                    UNROLLED for (auto &unit : source) unit = Unit();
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

// Deals a move out to loops, the fastest first: each takes what it can, and leaves the rest.
struct Dealer {
    uint32_t done, bytes;
    Crew crew;

    template <class Loop>
    DEVICE void deal(uint32_t grain_bytes, Loop loop) {
        uint32_t end = bytes - (bytes - done) % grain_bytes;
        if (end > done) loop(Share{done, end, crew});
        done = end;
    }
};

// Slots are aligned, so only callers' buffers can keep a move from 16-byte accesses. The bytes in a
// slot are the same either way.
DEVICE bool is_aligned(const Ends &ends) {
    uint32_t lane = port_bit(lane_index());
    uintptr_t addresses = (ends.from & lane ? reinterpret_cast<uintptr_t>(ends.source) : 0) |
                          (ends.to & lane ? reinterpret_cast<uintptr_t>(ends.target) : 0);
    return !warp_ballot(addresses % sizeof(Words));
}

// For callers' buffers that are not aligned.
template <class Stored, int bytes_a_thread>
using ElementTile =
    Tile<Stored, (sizeof(Stored) < 4 ? bytes_a_thread / 4 : bytes_a_thread / sizeof(Stored)), true>;

template <class Stored>
DEVICE void copy_bulk(Ends ends, uint32_t bytes, Crew crew) {
    uint32_t own = port_bit(ends.own);
    if (ends.from == own && ends.source_of(ends.own) == ends.target_of(ends.own)) ends.to &= ~own;
    if (!ends.to) return;
    Dealer dealer = {0, bytes, crew};
    if (is_aligned(ends)) {
        using Wide = Tile<Words, 16, true>;
        dealer.deal(Wide::warp_bytes, [&](Share share) { copy_tiles<Wide>(ends, share); });
        dealer.deal(sizeof(Words),
                    [&](Share share) { copy_tiles<Tile<Words, 4, false>>(ends, share); });
    } else {
        using Wide = ElementTile<Stored, 256>;
        dealer.deal(Wide::warp_bytes, [&](Share share) { copy_tiles<Wide>(ends, share); });
    }
    dealer.deal(1, [&](Share share) { copy_tiles<Tile<Stored, 4, false>>(ends, share); });
}

template <class Element>
DEVICE void move_bulk(Ends ends, const work &work, const move &move, Crew crew) {
    using Stored = typename Element::Stored;
    bool scales = work.scaling != SCALE_NONE && (ends.from & port_bit(ends.own));
    int divisor = move.finishes ? work.divisor : 1;
    int plain_sources = scales || divisor > 1 ? 0 : count_bits(ends.from);
    if (plain_sources == 1) return copy_bulk<Stored>(ends, move.bytes, crew);

    Arithmetic<Element> how = {work.op, divisor, scales, scale_of<Element>(work)};
    Dealer dealer = {0, move.bytes, crew};
    if (is_aligned(ends)) {
        using Pair = Tile<Words, 8, true>;
        using Many = Tile<Words, (sizeof(Stored) < 4 ? sizeof(Stored) : 4), true>;
        if (plain_sources == 2)
            dealer.deal(Pair::warp_bytes,
                        [&](Share share) { fold_two<Element, Pair>(ends, share, how.op); });
        else
            dealer.deal(Many::warp_bytes,
                        [&](Share share) { fold_many<Element, Many, 4>(ends, share, how); });
        dealer.deal(sizeof(Words), [&](Share share) {
            fold_many<Element, Tile<Words, 1, false>, 2>(ends, share, how);
        });
    } else if (plain_sources == 2) {
        using Pair = ElementTile<Stored, 128>;
        dealer.deal(Pair::warp_bytes,
                    [&](Share share) { fold_two<Element, Pair>(ends, share, how.op); });
    }
    dealer.deal(
        1, [&](Share share) { fold_many<Element, Tile<Stored, 4, false>, 2>(ends, share, how); });
}
