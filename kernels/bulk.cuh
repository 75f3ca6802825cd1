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

// Splits a move among several loops, the fastest first. Each takes as many whole grains as remain.
struct LoopSplitter {
    uint32_t done, bytes;
    ThreadGroup group;

    template <class Loop>
    DEVICE void run(uint32_t grain_bytes, Loop loop) {
        uint32_t end = bytes - (bytes - done) % grain_bytes;
        if (end > done) loop(Share{done, end, group});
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

// This tile serves callers' buffers that are not aligned.
template <class Stored, int bytes_a_thread>
using ElementTile =
    Tile<Stored, (sizeof(Stored) < 4 ? bytes_a_thread / 4 : bytes_a_thread / sizeof(Stored)), true>;

template <class Stored>
DEVICE void copy_bulk(Ends ends, uint32_t bytes, ThreadGroup group) {
    uint32_t own = port_bit(ends.own);
    if (ends.from == own && ends.source_of(ends.own) == ends.target_of(ends.own)) ends.to &= ~own;
    if (!ends.to) return;
    LoopSplitter splitter = {0, bytes, group};
    if (is_aligned(ends)) {
        using Wide = Tile<Vector, 16, true>;
        splitter.run(Wide::warp_bytes, [&](Share share) { copy_tiles<Wide>(ends, share); });
        splitter.run(sizeof(Vector),
                     [&](Share share) { copy_tiles<Tile<Vector, 4, false>>(ends, share); });
    } else {
        using Wide = ElementTile<Stored, 256>;
        splitter.run(Wide::warp_bytes, [&](Share share) { copy_tiles<Wide>(ends, share); });
    }
    splitter.run(1, [&](Share share) { copy_tiles<Tile<Stored, 4, false>>(ends, share); });
}

struct PlainFold {
    int sources; // It is zero if the fold also scales or divides.
    int op;
    bool finishes;
};

// Signed integers add to the same bits as unsigned ones, and so use their loops.
template <class Element>
using Summand = std::conditional_t<std::is_same_v<Element, Plain<int32_t>> ||
                                       std::is_same_v<Element, Plain<int64_t>>,
                                   Plain<Wrapping<typename Element::Stored>>, Element>;

// Does nothing and returns false unless the loop can take the move's sources, targets and operator.
template <class Element, class Tile, int fewest, int width, bool only_adds = true>
DEVICE bool try_fold_few(LoopSplitter &splitter, const Ends &ends, PlainFold fold) {
    if (fold.sources < fewest || fold.sources > width || count_bits(ends.to) > width ||
        (only_adds && fold.op != COMM_SUM))
        return false;
    using Folded = std::conditional_t<only_adds, Summand<Element>, Element>;
    splitter.run(Tile::warp_bytes, [&](Share share) {
        fold_few<Folded, Tile, fewest, width, only_adds>(ends, share, fold.op, fold.finishes);
    });
    return true;
}

// Sums of bytes would take too many registers for the wider loops.
template <class Element, int fast_sources>
DEVICE bool try_fold_few_aligned(LoopSplitter &splitter, const Ends &ends, PlainFold fold) {
    constexpr int widest = sizeof(typename Element::Stored) > 1 ? fast_sources : 2;
    if (try_fold_few<Element, Tile<Vector, 8, true>, 2, 2, false>(splitter, ends, fold))
        return true;
    if constexpr (widest == 3)
        return try_fold_few<Element, Tile<Vector, 8, true>, 3, 3>(splitter, ends, fold);
    if constexpr (widest > 3)
        return try_fold_few<Element, Tile<Vector, 4, true>, 3, 4>(splitter, ends, fold) ||
               try_fold_few<Element, Tile<Vector, 2, true>, 5, 8>(splitter, ends, fold);
    return false;
}

// Moves of up to `fast_sources` sources get loops of their own. The loops for bytes are the longest
// by far, so a generic kernel has fewer of them.
template <class Element, int fast_sources>
DEVICE void fold_bulk(const Ends &ends, PlainFold fold, Arithmetic<Element> how,
                      LoopSplitter splitter) {
    using Stored = typename Element::Stored;
    using Bits = typename Summand<Element>::Stored;
    constexpr bool has_all_loops = has_own_kernels<Element> || sizeof(Stored) > 1;
    if (is_aligned(ends)) {
        using Many = Tile<Vector, (sizeof(Stored) < 4 ? sizeof(Stored) : 4), true>;
        if (!try_fold_few_aligned<Element, fast_sources>(splitter, ends, fold)) {
            if constexpr (has_all_loops)
                splitter.run(Many::warp_bytes,
                             [&](Share share) { fold_many<Element, Many, 4>(ends, share, how); });
        }
        splitter.run(sizeof(Vector), [&](Share share) {
            fold_many<Element, Tile<Vector, 1, false>, 4>(ends, share, how);
        });
    } else if constexpr (has_all_loops) {
        if (!try_fold_few<Element, ElementTile<Bits, 128>, 2, 2, !has_own_kernels<Element>>(
                splitter, ends, fold)) {
            if constexpr (fast_sources > 3)
                try_fold_few<Element, ElementTile<Bits, 32>, 3, 8>(splitter, ends, fold);
        }
    }
    splitter.run(
        1, [&](Share share) { fold_many<Element, Tile<Stored, 4, false>, 2>(ends, share, how); });
}

template <class Element, int fast_sources>
DEVICE void move_bulk(Ends ends, const work &work, const move &move, ThreadGroup group) {
    bool scales = work.scaling != SCALE_NONE && (ends.from & port_bit(ends.own));
    int divisor = move.finishes ? work.divisor : 1;
    PlainFold fold = {scales || divisor > 1 ? 0 : count_bits(ends.from), work.op, move.finishes};
    if (fold.sources == 1) return copy_bulk<typename Element::Stored>(ends, move.bytes, group);
    with_type<Element>(work.type, [&](auto element) {
        using Typed = decltype(element);
        fold_bulk<Typed, fast_sources>(
            ends, fold, {work.op, divisor, scales, scale_of<Typed>(work)}, {0, move.bytes, group});
    });
}

template <class Element, int fast_sources>
struct DefaultMover {
    static DEVICE void make(Ends ends, const work &work, const move &move, ThreadGroup group) {
        move_bulk<Element, fast_sources>(ends, work, move, group);
    }
};
