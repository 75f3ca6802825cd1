// Writes the trace's records. While tracing is on, this kernel runs before and after each launch,
// so the other kernels contain no code for it. A graph captures it with them.
#include "launch.cuh"

DEVICE void put(const gpu_trace_marker &marker, const trace_record &record) {
    uint32_t index = local_add(&marker.me.status->traced, 1);
    uint64_t words[TRACE_WORDS], *place = &marker.ring[index % TRACE_RECORDS].number;
    memcpy(words, &record, sizeof words);
    store_relaxed(place, 0);
    fence_release();
    FOR_UNROLLED (int i = 1; i < TRACE_WORDS; i++) store_relaxed(&place[i], words[i]);
    fence_release();
    store_relaxed(place, trace_number(index));
}

COMM_KERNEL(trace_marker_bandwidth_uint8, WARP_THREADS, gpu_trace_marker) {
    await_previous_kernel();
    if (thread_index() != 0) return;
    const gpu_rank &me = arguments.me;
    trace_record record = {};
    record.clock_ns = clock_ns();
    record.launched_ns = arguments.launched_ns;
    record.waited_us = local_add(&me.status->waited_us, 0);
    record.is_transfer = arguments.is_transfer;
    record.sequence = arguments.is_transfer ? 0 : load_relaxed(me.sequences) + arguments.earlier;
    FOR_ROLLED (int i = 0; i < arguments.count; i++) {
        record.sequence++;
        record.subject = arguments.subjects[i];
        put(arguments, record);
    }
    record.event = load_relaxed(&me.status->aborted) ? TRACE_FAIL : TRACE_END;
    if (arguments.count == 0) put(arguments, record);
    tell_proxy(me, arguments.is_transfer ? TRANSFER_EXITS : COLLECTIVE_EXITS);
    count_block_done(me);
}
