// A single two-shot all-reduce among few ranks, with one piece on each channel and buffers of
// whole, aligned payloads. Each thread takes the same line of every chunk, so its code runs
// straight through. See direct_single.cuh.
#include "all_types.cuh"
#include "tiny.cuh"

template <class Element>
DEVICE bool move_lines(const gpu_direct_single &arguments, const Slots *slots) {
    const gpu_rank &me = arguments.me;
    const work &work = arguments.work;
    uint32_t at = thread_index() * LINE_PAYLOAD_BYTES,
             first = block_index() * work.piece_bytes + at;
    uint32_t chunk_bytes = uint32_t(work.chunk_bytes), own = port_bit(me.rank), chunks = 0;
    FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++)
        chunks |= uint32_t(first + rank * chunk_bytes < uint32_t(work.total_bytes)) << rank;
    if (at >= work.piece_bytes || first >= chunk_bytes) chunks = 0;
    auto input = [&](int rank) {
        return *reinterpret_cast<const uint64_t *>(work.input + (first + rank * chunk_bytes));
    };

    await_previous_kernel();
    uint64_t payloads[FAST_DIRECT_RANKS], result = chunks & own ? input(me.rank) : 0;
    FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++)
        payloads[rank] = chunks & port_bit(rank) ? input(rank) : 0;
    if (block_any(false)) return false;
    send_lines(slots[0], chunks & ~own, at, [&](int rank) { return payloads[rank]; });

    uint32_t others = chunks & own ? arguments.phases[1].to & ~own : 0;
    RankLines lines;
    bool going = await_lines(me, slots[1], others, at, result, lines);
    if (going) {
        result = finished<Element>(work, fold_lines<Element>(work, me.nranks, lines), work.divisor);
        send_lines(slots[1], others, at, [&](int) { return result; });
        going = await_lines(me, slots[2], chunks & ~own, at, result, lines);
    }
    FOR_UNROLLED (int rank = 0; rank < FAST_DIRECT_RANKS; rank++)
        if (going && chunks & port_bit(rank))
            *reinterpret_cast<uint64_t *>(work.output + (first + rank * chunk_bytes)) =
                payload_of(lines[rank]);
    return !block_any(!going);
}

#define TINY_TWO_SHOT_KERNEL(type, Element)                                                        \
    COMM_KERNEL(tiny_two_shot_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_direct_single) {   \
        run_direct_single<false>(                                                                  \
            arguments, [&](const Slots *slots) { return move_lines<Element>(arguments, slots); },  \
            [&] { poison_output(arguments.me, arguments.work); });                                 \
    }
FOR_ALL_TYPES(TINY_TWO_SHOT_KERNEL)
