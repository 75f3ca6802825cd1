// A single one-shot among few ranks, in which each thread has at most one line to send and one to
// receive. Its code runs straight through, with no loop but the wait. See direct_single.cuh.
#include "direct_single.cuh"

constexpr int RANKS = FAST_DIRECT_RANKS;

template <class Element>
DEVICE uint64_t read_input(const LineMove<Element> &share) {
    bool reads = share.first < share.end && (share.from & share.own);
    return load_elements<typename LineMove<Element>::Bits>(share.input + share.first,
                                                           reads ? share.end - share.first : 0);
}

template <class Element>
DEVICE void write_output(const LineMove<Element> &share, uint64_t payload) {
    store_elements<typename LineMove<Element>::Bits>(
        share.output + share.first, share.to & share.own ? share.end - share.first : 0, payload);
}

template <class Element>
DEVICE void send(const LineMove<Element> &share, const Slots &slots, uint64_t payload) {
    Slot targets[RANKS];
    FOR_UNROLLED (int rank = 0; rank < RANKS; rank++) targets[rank] = load_slot(slots.to[rank]);
    FOR_UNROLLED (int rank = 0; rank < RANKS; rank++)
        store_words_relaxed_if(share.to & ~share.own & port_bit(rank),
                               targets[rank].at + 2 * share.first,
                               line_of(payload, targets[rank].flag));
    write_output(share, payload);
}

// A move has one source, or folds all ranks.
template <class Element>
DEVICE bool receive(const gpu_rank &me, const LineMove<Element> &share, const Slots &slots,
                    uint64_t input) {
    using Sums = typename LineMove<Element>::Sums;
    Slot sources[RANKS];
    Words lines[RANKS];
    FOR_UNROLLED (int rank = 0; rank < RANKS; rank++) {
        sources[rank] = load_slot(slots.from[rank]);
        sources[rank].at += 2 * share.first;
        lines[rank] = line_of(input, sources[rank].flag);
    }
    for (uint32_t passes = 0;;) {
        uint32_t wrong = 0;
        FOR_UNROLLED (int rank = 0; rank < RANKS; rank++)
            load_words_relaxed_if(share.from & ~share.own & port_bit(rank), sources[rank].at,
                                  lines[rank]);
        FOR_UNROLLED (int rank = 0; rank < RANKS; rank++)
            wrong |= wrong_flags(lines[rank], sources[rank].flag);
        if (!wrong) break;
        if (!keep_waiting(me, passes)) return false;
    }
    uint64_t result[1] = {};
    if (share.folds()) {
        Sums sums[1] = {Sums::of(payload_of(lines[0]))};
        with_fold<Element>(share.operation, [&](auto fold_into) {
            FOR_UNROLLED (int rank = 1; rank < RANKS; rank++)
                if (rank < me.nranks) fold_into(*sums, Sums::of(payload_of(lines[rank])));
        });
        share.finish(sums, result);
    } else { // The lines that were not awaited hold the input, or zero if the input is not the
             // source.
        FOR_UNROLLED (Words line : lines) *result |= payload_of(line);
    }
    write_output(share, *result);
    return true;
}

// The input is on its way while the links are being loaded.
template <class Element>
DEVICE bool move_line(const gpu_direct_single &arguments, const Slots *slots, uint32_t piece) {
    auto outward = share_of<Element, true>(arguments, 0, piece);
    auto inward = share_of<Element, true>(arguments, 1, piece);
    await_previous_kernel();
    uint64_t to_send = read_input(outward), to_fold = read_input(inward);
    if (block_any(false)) return false;
    if (outward.first < outward.end) send(outward, slots[0], to_send);
    bool going = inward.first >= inward.end || receive(arguments.me, inward, slots[1], to_fold);
    return !block_any(!going);
}

#define TINY_DIRECT_KERNEL(type, Element)                                                          \
    COMM_KERNEL(tiny_direct_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_direct_single) {     \
        run_direct_single<true>(arguments, [&](const Slots *slots, uint32_t piece) {               \
            return move_line<Element>(arguments, slots, piece);                                    \
        });                                                                                        \
    }
FOR_EACH_TYPE(TINY_DIRECT_KERNEL)
