// What the kernels share in which a thread exchanges one line with each of a few ranks. `at` is the
// offset of the line's payload in the piece.
#pragma once

#include "direct_single.cuh"

using RankLines = Words[FAST_DIRECT_RANKS];

template <class PayloadFor>
DEVICE void send_lines(const Slots &slots, uint32_t ranks, uint32_t at, PayloadFor payload_for) {
    Slot targets[FAST_DIRECT_RANKS];
    FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++)
        targets[rank] = load_slot(slots.to[rank]);
    FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++)
        store_words_relaxed_if(ranks & port_bit(rank), targets[rank].at + 2 * at,
                               line_of(payload_for(rank), targets[rank].flag));
}

// The lines of all other ranks get the payload `otherwise`. The result is false after an abort.
DEVICE bool await_lines(const gpu_rank &me, const Slots &slots, uint32_t ranks, uint32_t at,
                        uint64_t otherwise, RankLines &lines) {
    Slot sources[FAST_DIRECT_RANKS];
    FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++) {
        sources[rank] = load_slot(slots.from[rank]);
        sources[rank].at += 2 * at;
        lines[rank] = line_of(otherwise, sources[rank].flag);
    }
    for (uint32_t passes = 0;;) {
        uint32_t wrong = 0;
        FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++)
            load_words_relaxed_if(ranks & port_bit(rank), sources[rank].at, lines[rank]);
        FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++)
            wrong |= wrong_flags(lines[rank], sources[rank].flag);
        if (!wrong) return true;
        if (!keep_waiting(me, passes)) return false;
    }
}

template <class Element>
DEVICE Values<Element, uint64_t> fold_lines(const work &work, int nranks, const RankLines &lines) {
    auto sums = Values<Element, uint64_t>::of(payload_of(lines[0]));
    with_fold<Element>(work, [&](auto fold_into) {
        FOR_UNROLLED (int rank = 1; rank < FAST_DIRECT_RANKS; rank++)
            if (rank < nranks) fold_into(sums, sums.of(payload_of(lines[rank])));
    });
    return sums;
}
