// What the kernels of dynamic operations share: the functions that run.h asks for, and their ends.
#pragma once

#include "rows.cuh"

#include "engine/dynamic/run.h"
#include "engine/gpu/dynamic_arguments.h"

// ---- What run.h asks for ----

struct Need {
    const uint64_t *word;
    uint64_t target;
    int peer;

    DEVICE bool is_unmet() const { return word && comm_load_acquire(word) < target; }

    // A wait for this rank's own blocks stays out of the journal, where it would hide theirs.
    DEVICE bool may_wait(const comm_wait_state &wait, comm_waiter &waiter) const {
        bool goes_on = comm_keep_waiting(wait, waiter, peer);
        if (peer == NO_PEER) waiter.since_ns = 0;
        return goes_on;
    }
};

constexpr uint64_t NEED_MET = ~0ULL, NEED_ABORTED = ~1ULL;

// One warp polls the need, and the FIFOs with a lane for each. Its first lane gets one of the two
// events above, or a slot that it has taken and that slot's peer.
DEVICE uint64_t poll(const comm_one_sided &state, uint32_t nranks, Need need, comm_waiter &waiter) {
    uint32_t lane = lane_index();
    // Only the first lane counts its passes, and all lanes must start from the same peer.
    uint32_t passes = uint32_t(warp_read(waiter.passes, 0));
    for (uint32_t first = block_index() + passes;; first += WARP_THREADS) {
        uint64_t event = 0, slot = 0;
        if (lane == 0 && !need.is_unmet()) event = NEED_MET;
        if (lane == 0 && !event && !need.may_wait(state.wait, waiter)) event = NEED_ABORTED;
        if (warp_ballot(event)) return event;
        if (lane != 0) spin_again();
        uint32_t peer = (first + lane) % nranks;
        uint32_t arrivals =
            warp_ballot(lane < nranks && comm_fifo_peek(&state.peers[peer].incoming, &slot));
        if (!arrivals) continue;
        peer = (first + lowest_bit(arrivals)) % nranks;
        if (warp_ballot(lane == 0 && comm_fifo_take(&state.peers[peer].incoming, &slot)))
            return lane == 0 ? slot << COMM_RANK_BITS | peer : 0;
    }
}

// The block waits for one thread's need at a time, and delivers what arrives meanwhile.
DEVICE_CALLED bool await_delivering(comm_one_sided state, uint32_t nranks, Need own) {
    BLOCK_SHARED uint32_t chosen;
    BLOCK_SHARED Need need;
    comm_threads threads = comm_threads_of(true);
    comm_waiter waiter = {0, 0};
    for (;;) {
        bool is_unmet = own.is_unmet();
        if (is_unmet) chosen = threads.index;
        if (!block_any(is_unmet)) break;
        if (chosen == threads.index) need = own;
        block_any(false);
        uint64_t event = comm_share(
            threads, threads.index < WARP_THREADS ? poll(state, nranks, need, waiter) : 0);
        if (event == NEED_ABORTED) return false;
        if (event != NEED_MET)
            comm_fifo_deliver(threads, &state, int(event % MAX_RANKS), event >> COMM_RANK_BITS);
    }
    comm_end_wait(state.wait, waiter);
    return true;
}

DEVICE_CALLED bool await_alone(comm_wait_state wait, Need need) {
    comm_waiter waiter = {0, 0};
    while (need.is_unmet())
        if (!need.may_wait(wait, waiter)) return false;
    comm_end_wait(wait, waiter);
    return true;
}

COMM_INLINE bool dynamic_await(dynamic_run *run, const uint64_t *word, uint64_t target, int peer) {
    Need need = {word, target, peer};
    const comm_device_window_t &window = run->launch->window;
    if (window.state.windows) return await_delivering(window.state, window.nranks, need);
    return !block_any(need.is_unmet() && !await_alone(window.state.wait, need));
}

// Nearly all values are zero or one, and for those a vote is enough.
DEVICE uint32_t warp_scan(uint32_t value, uint32_t *total) {
    uint32_t before = 0, lower_lanes = (1U << lane_index()) - 1, bit = 0;
    *total = 0;
    do {
        uint32_t lanes = warp_ballot(value & 1);
        before += count_bits(lanes & lower_lanes) << bit;
        *total += count_bits(lanes) << bit++;
        value >>= 1;
    } while (warp_ballot(value));
    return before;
}

COMM_INLINE uint32_t dynamic_scan(comm_threads team, uint32_t value, uint32_t *total) {
    BLOCK_SHARED uint32_t totals[BLOCK_THREADS / WARP_THREADS];
    uint32_t before = warp_scan(value, total);
    if (!team.is_block) return before;
    if (lane_index() == 0) totals[team.index / WARP_THREADS] = *total;
    block_any(false);
    *total = 0;
    for (uint32_t warp = 0; warp < team.count / WARP_THREADS; warp++) {
        if (warp == team.index / WARP_THREADS) before += *total;
        *total += totals[warp];
    }
    block_any(false);
    return before;
}

COMM_INLINE comm_threads dynamic_team(const dynamic_run *, bool is_short) {
    return comm_threads_of(!is_short);
}

DEVICE_CALLED void record_dynamic_fault(gpu_status *status, journal *journal, int peer,
                                        journal_entry mine, journal_entry theirs) {
    if (local_exchange(&status->fault_claimed, 1)) return;
    store_entry(&journal->fault_mine, mine);
    store_entry(&journal->fault_theirs, theirs);
    store_relaxed(&journal->fault_peer, peer);
    fence_release();
    store_relaxed(&journal->fault, FAULT_DYNAMIC);
}

COMM_INLINE void dynamic_fault(const dynamic_run *run, enum dynamic_fault what, int peer,
                               uint64_t first, uint64_t second, uint64_t third) {
    const gpu_rank &me = static_cast<const gpu_dynamic *>(run->engine)->me;
    record_dynamic_fault(me.status, me.journal, peer, {uint64_t(what), first}, {second, third});
}

// ---- The start and the end of a block ----

DEVICE dynamic_run run_of(const gpu_dynamic &arguments, row_table *table) {
    return {
        comm_threads_of(true), block_count(), &arguments.launch, table, &arguments, 0, 0, 0, false};
}

// After a fault the kernel waits for the abort, so that the error is there before the stream ends.
DEVICE void fail(const gpu_dynamic &arguments) {
    const dynamic_launch &launch = arguments.launch;
    while (thread_index() == 0 && !is_aborted(arguments.me)) spin_again();
    block_any(false);
    leave_failed(arguments.me, TRANSFER_EXITS, [&] {
        FOR_ROLLED (int index = 0; index < DYNAMIC_OUTPUTS; index++) {
            dynamic_output output =
                dynamic_output_at(&launch.call, &launch.layout, launch.window.nranks, index);
            poison(output.at, output.bytes);
        }
    });
}

DEVICE void succeed(const gpu_dynamic &arguments) {
    admit_next_kernel();
    if (thread_index() != 0) return;
    tell_proxy(arguments.me, TRANSFER_EXITS);
    leave(arguments.me, TRANSFER_EXITS);
}
