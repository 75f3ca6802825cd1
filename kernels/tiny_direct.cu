// A single one-shot among few ranks, in which each thread has at most one line to send and one to
// receive. Its code runs straight through, with no loop but the wait. See direct_single.cuh.
#include "all_types.cuh"
#include "tiny.cuh"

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
    send_lines(slots, share.to & ~share.own, share.first, [&](int) { return payload; });
    write_output(share, payload);
}

// A move has one source, or folds all ranks.
template <class Element>
DEVICE bool receive(const gpu_rank &me, const LineMove<Element> &share, const Slots &slots,
                    uint64_t input) {
    using Sums = typename LineMove<Element>::Sums;
    Words lines[FAST_DIRECT_RANKS];
    if (!await_lines(me, slots, share.from & ~share.own, share.first, input, lines)) return false;
    uint64_t result[1] = {};
    if (share.folds()) {
        Sums sums[1] = {fold_lines<Element>(share.operation, me.nranks, lines)};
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
FOR_ALL_TYPES(TINY_DIRECT_KERNEL)
