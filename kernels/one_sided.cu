// Runs comm_put, comm_signal and comm_wait_signal, on the code that comm_device.h gives to users.
#include "launch.cuh"

#include "comm_device.h"
#include "engine/gpu/one_sided_arguments.h"

using Entry = gpu_one_sided_entry;

// The blocks take the pieces of all puts in turn.
DEVICE void run_puts(const comm_device_window_t &all, const Entry *puts, int count) {
    comm_threads threads = comm_threads_of(true);
    uint32_t skipped = block_index();
    FOR_ROLLED (const Entry *put = puts; put < puts + count; put++) {
        FOR_ROLLED (uint64_t start = 0; start < put->bytes; start += put->count) {
            if (skipped-- > 0) continue;
            skipped = block_count() - 1;
            uint32_t bytes = piece_length(start, put->bytes, put->count);
            uint64_t signal = start + bytes == put->bytes ? put->signal + 1 : 0;
            if (put->target)
                comm_copy(threads, put->target + start, put->source + start, bytes);
            else if (comm_has_failed(threads, all.state.wait) ||
                     !comm_send_message(threads, all, put->peer,
                                        {put->window, put->offset + start, bytes, signal},
                                        put->source + start))
                return;
        }
    }
}

// Each mapped peer has a thread of its own. The FIFOs to the others need all threads.
DEVICE void run_signals(const comm_device_window_t &all, const Entry *signals, int count) {
    comm_threads threads = comm_threads_of(true);
    const Entry *own = threads.index < uint32_t(count) ? &signals[threads.index] : nullptr;
    uint64_t *sent = own ? &all.state.sent[comm_counter_index(own->peer, own->signal)] : nullptr;
    uint64_t value = own ? *sent + own->count : 0; // This load overlaps the barrier.
    if (comm_has_failed(threads, all.state.wait)) return;
    if (own && own->place >= 0) {
        comm_fence();
        comm_store_relaxed(comm_mapped_counter(&all.state, all.rank, own->place, own->signal),
                           value);
        *sent = value;
    }
    FOR_ROLLED (const Entry *entry = signals; all.state.windows && entry < signals + count; entry++)
        FOR_ROLLED (uint32_t i = 0; entry->place < 0 && i < entry->count; i++)
            if (!comm_device_signal(all, entry->peer, entry->signal)) return;
}

// This leaves the counts of awaited signals alone, so that several blocks can share the work of
// delivering.
DEVICE bool await_fifos(const comm_device_window_t &all, const Entry *waits, int count) {
    FOR_ROLLED (const Entry *wait = waits; all.state.windows && wait < waits + count; wait++) {
        uint64_t index = comm_counter_index(wait->peer, wait->signal);
        if (wait->place < 0 &&
            !comm_await(comm_threads_of(true), all, wait->peer, &all.state.arrived[index],
                        all.state.awaited[index] + wait->count))
            return false;
    }
    return true;
}

DEVICE void finish_waits(const comm_device_window_t &all, const Entry *waits, int count) {
    if (!await_fifos(all, waits, count)) return;
    block_any(false);
    if (thread_index() >= uint32_t(count)) return;
    const Entry &wait = waits[thread_index()];
    uint64_t index = comm_counter_index(wait.peer, wait.signal);
    comm_await_alone(all.state.wait, wait.peer, &all.state.arrived[index],
                     all.state.awaited[index] += wait.count);
}

DEVICE bool is_last_block(uint32_t *finished_blocks) {
    block_any(false);
    if (thread_index() != 0) return block_any(false);
    fence_release();
    bool is_last = local_add(finished_blocks, 1) + 1 == block_count();
    if (is_last) *finished_blocks = 0;
    fence_release();
    return block_any(is_last);
}

// Delivers what the FIFOs hold, and goes on for a while if more keeps coming.
DEVICE void deliver(const comm_device_window_t &all) {
    constexpr uint64_t QUIET_NS = 100000, LONGEST_NS = 5000000, NONE = ~0ULL;
    comm_threads threads = comm_threads_of(true);
    uint64_t began_ns = clock_ns(), busy_ns = began_ns;
    for (int peer = 0, idle_peers = 0;;) {
        uint64_t event = NONE, slot;
        while (threads.index == 0 && event == NONE) {
            uint64_t now_ns = clock_ns();
            if (idle_peers >= all.nranks && now_ns - busy_ns > QUIET_NS) break;
            if (busy_ns - began_ns > LONGEST_NS && peer == 0) break;
            if (comm_fifo_take(&all.state.peers[peer].incoming, &slot)) {
                event = slot << COMM_RANK_BITS | uint64_t(peer);
                busy_ns = now_ns;
                idle_peers = 0;
            } else {
                idle_peers++;
            }
            peer = wrap(peer + 1, all.nranks);
            spin_again();
        }
        event = comm_share(threads, event);
        if (event == NONE) return;
        comm_fifo_deliver(threads, &all.state, int(event % MAX_RANKS), event >> COMM_RANK_BITS);
    }
}

DEVICE void run_one_sided(const gpu_one_sided &launch, const Entry *puts) {
    const comm_device_window_t &all = launch.all;
    const int32_t *counts = launch.counts;
    const Entry *signals = puts + counts[ONE_SIDED_PUT],
                *waits = signals + counts[ONE_SIDED_SIGNAL];
    begin_kernel(launch.me, TRANSFER_EXITS);
    run_puts(all, puts, counts[ONE_SIDED_PUT]);
    if (block_count() > 1) await_fifos(all, waits, counts[ONE_SIDED_WAIT]);
    if (block_count() == 1 || is_last_block(launch.finished_blocks)) {
        if (counts[ONE_SIDED_SIGNAL]) run_signals(all, signals, counts[ONE_SIDED_SIGNAL]);
        if (counts[ONE_SIDED_WAIT]) finish_waits(all, waits, counts[ONE_SIDED_WAIT]);
    }
    block_any(false);
    admit_next_kernel();
    if (thread_index() != 0) return;
    tell_proxy(launch.me, TRANSFER_EXITS);
    count_block_done(launch.me);
}

template <int capacity>
struct OneSidedArguments {
    gpu_one_sided launch;
    Entry entries[capacity];
};

COMM_KERNEL(one_sided_latency_uint8, BLOCK_THREADS, OneSidedArguments<FEW_ONE_SIDED>) {
    run_one_sided(arguments.launch, arguments.entries);
}

COMM_KERNEL(one_sided_bandwidth_uint8, BLOCK_THREADS, OneSidedArguments<MAX_ONE_SIDED>) {
    if (arguments.launch.only_delivers)
        deliver(arguments.launch.all);
    else
        run_one_sided(arguments.launch, arguments.entries);
}
