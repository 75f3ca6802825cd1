// Makes moves in the bandwidth protocol, each with the loops that suit its sources and alignment.
#pragma once

#include "tiles.cuh"

DEVICE Ends ends_of(const Slots &slots, int own, const work &work, const move &move,
                    uint64_t from_offset, uint64_t to_offset) {
    int port = lane_index();
    const char *source =
        port == own ? work.input + move.input_offset : slots.from[port].at + from_offset;
    char *target = port == own ? work.output + move.output_offset : slots.to[port].at + to_offset;
    return {source, target, move.from, move.to, own, port_bit(own)};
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
    return !warp_ballot(addresses % sizeof(Vector));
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
        using Wide = Tile<Vector, 16, true>;
        dealer.deal(Wide::warp_bytes, [&](Share share) { copy_tiles<Wide>(ends, share); });
        dealer.deal(sizeof(Vector),
                    [&](Share share) { copy_tiles<Tile<Vector, 4, false>>(ends, share); });
    } else {
        using Wide = ElementTile<Stored, 256>;
        dealer.deal(Wide::warp_bytes, [&](Share share) { copy_tiles<Wide>(ends, share); });
    }
    dealer.deal(1, [&](Share share) { copy_tiles<Tile<Stored, 4, false>>(ends, share); });
}

struct PlainFold {
    int sources; // zero if it also scales or divides
    int op;
    bool finishes;
};

// False, with nothing dealt, unless the move has as many sources and targets as the loop takes.
template <class Element, class Tile, int fewest, int width>
DEVICE bool deal_few(Dealer &dealer, const Ends &ends, PlainFold fold) {
    if (fold.sources < fewest || fold.sources > width || count_bits(ends.to) > width ||
        (width > 2 && fold.op != COMM_SUM))
        return false;
    dealer.deal(Tile::warp_bytes, [&](Share share) {
        fold_few<Element, Tile, fewest, width>(ends, share, fold.op, fold.finishes);
    });
    return true;
}

// Sums of bytes would take too many registers for the wider loops.
template <class Element, int usual_sources>
DEVICE bool deal_aligned_few(Dealer &dealer, const Ends &ends, PlainFold fold) {
    constexpr int widest = sizeof(typename Element::Stored) > 1 ? usual_sources : 2;
    if (deal_few<Element, Tile<Vector, 8, true>, 2, 2>(dealer, ends, fold)) return true;
    if constexpr (widest == 3)
        return deal_few<Element, Tile<Vector, 8, true>, 3, 3>(dealer, ends, fold);
    if constexpr (widest > 3)
        return deal_few<Element, Tile<Vector, 4, true>, 3, 4>(dealer, ends, fold) ||
               deal_few<Element, Tile<Vector, 2, true>, 5, 8>(dealer, ends, fold);
    return false;
}

// Moves of up to `usual_sources` get loops of their own.
template <class Element, int usual_sources>
DEVICE void move_bulk(Ends ends, const work &work, const move &move, Crew crew) {
    using Stored = typename Element::Stored;
    bool scales = work.scaling != SCALE_NONE && (ends.from & port_bit(ends.own));
    int divisor = move.finishes ? work.divisor : 1;
    PlainFold fold = {scales || divisor > 1 ? 0 : count_bits(ends.from), work.op, move.finishes};
    if (fold.sources == 1) return copy_bulk<Stored>(ends, move.bytes, crew);

    Arithmetic<Element> how = {work.op, divisor, scales, scale_of<Element>(work)};
    Dealer dealer = {0, move.bytes, crew};
    if (is_aligned(ends)) {
        using Many = Tile<Vector, (sizeof(Stored) < 4 ? sizeof(Stored) : 4), true>;
        if (!deal_aligned_few<Element, usual_sources>(dealer, ends, fold))
            dealer.deal(Many::warp_bytes,
                        [&](Share share) { fold_many<Element, Many, 4>(ends, share, how); });
        dealer.deal(sizeof(Vector), [&](Share share) {
            fold_many<Element, Tile<Vector, 1, false>, 4>(ends, share, how);
        });
    } else if (!deal_few<Element, ElementTile<Stored, 128>, 2, 2>(dealer, ends, fold)) {
        if constexpr (usual_sources > 3)
            deal_few<Element, ElementTile<Stored, 32>, 3, 8>(dealer, ends, fold);
    }
    dealer.deal(
        1, [&](Share share) { fold_many<Element, Tile<Stored, 4, false>, 2>(ends, share, how); });
}

template <class Element, int usual_sources>
struct UsualMover {
    static DEVICE void make(Ends ends, const work &work, const move &move, Crew crew) {
        move_bulk<Element, usual_sources>(ends, work, move, crew);
    }
};
