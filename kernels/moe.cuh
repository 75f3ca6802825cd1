// What the kernels of MoE operations share: the functions that run.h asks for, and their ends.
#pragma once

#include "rows.cuh"

#include "engine/gpu/moe_arguments.h"
#include "engine/moe/run.h"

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

constexpr uint64_t NEED_MET = ~0ULL, NEED_ABORTED = ~1ULL, NO_EVENT = ~2ULL;

// A whole warp looks at the FIFOs of the 32 peers from `first` on, and tries to take a slot. It
// gets the slot and its peer, or NO_EVENT.
DEVICE uint64_t take_slot(const comm_one_sided &state, uint32_t nranks, uint32_t first) {
    uint32_t lane = lane_index(), peer = (first + lane) % nranks;
    uint64_t slot = 0;
    comm_fifo *fifo = &state.peers[peer].incoming;
    uint32_t arrivals = warp_ballot(lane < nranks && comm_fifo_peek(fifo, &slot));
    if (!arrivals) return NO_EVENT;
    int taker = lowest_bit(arrivals);
    bool has_taken = int(lane) == taker && comm_atomic_replace(&fifo->next, slot, slot + 1);
    return warp_read(has_taken ? slot << COMM_RANK_BITS | peer : NO_EVENT, taker);
}

// One warp polls the need, and gets one of the two events above or a slot to deliver. The FIFOs'
// headers are in host memory, where each further reader slows all others. So only the block that
// holds `lock` polls them, and it lets go as soon as it has a slot.
DEVICE uint64_t poll(const comm_one_sided &state, uint32_t nranks, uint64_t *lock, Need need,
                     comm_waiter &waiter) {
    bool leads = lane_index() == 0, holds_lock = false;
    uint64_t event = NO_EVENT;
    // Only the first lane counts its passes, and all lanes must start from the same peer.
    for (uint32_t first = block_index() + uint32_t(warp_read(waiter.passes, 0)); event == NO_EVENT;
         first += WARP_THREADS) {
        if (leads && !need.is_unmet()) event = NEED_MET;
        if (leads && event == NO_EVENT && !need.may_wait(state.wait, waiter)) event = NEED_ABORTED;
        event = warp_read(event, 0);
        if (event != NO_EVENT) break;
        if (!leads) spin_again();
        holds_lock = holds_lock ||
                     warp_ballot(leads && !comm_load_relaxed(lock) && local_replace(lock, 0, 1));
        if (holds_lock) event = take_slot(state, nranks, first);
    }
    if (holds_lock && leads) local_exchange(lock, 0);
    return event;
}

// The block waits for one thread's need at a time, and delivers what arrives meanwhile.
DEVICE_CALLED bool await_delivering(comm_one_sided state, uint32_t nranks, uint64_t *lock,
                                    Need own) {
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
            threads, threads.index < WARP_THREADS ? poll(state, nranks, lock, need, waiter) : 0);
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

COMM_INLINE bool moe_await(moe_run *run, const uint64_t *word, uint64_t target, int peer) {
    Need need = {word, target, peer};
    const comm_device_window_t &window = run->launch->window;
    if (window.state.windows)
        return await_delivering(window.state, window.nranks, &progress_of(run)->polling, need);
    return !block_any(need.is_unmet() && !await_alone(window.state.wait, need));
}

DEVICE comm_peer *peer_of(const moe_run *run, const moe_job &job) {
    return &run->launch->window.state.peers[job.peer];
}

// The first thread calls `take` in the job's turn on its link.
template <class Take>
DEVICE bool take_turn(moe_run *run, const moe_job &job, Take take) {
    bool leads = run->threads.index == 0;
    if (!moe_await(run, leads ? job.turn : nullptr, job.number, NO_PEER)) return false;
    if (leads) take();
    if (leads && job.turn) {
        fence_release();
        comm_store_relaxed(job.turn, job.number + 1);
    }
    return true;
}

// A put takes all its slots at once, and so keeps its place among the link's messages.
DEVICE bool take_slots(moe_run *run, moe_job &job) {
    comm_fifo *fifo = &peer_of(run, job)->outgoing;
    uint64_t first = 0;
    if (!take_turn(run, job, [&] {
            uint64_t slots = 0;
            for (uint64_t counted = 0; slots == 0 || counted < job.message.bytes; slots++)
                counted += comm_message_part(fifo, job.message, counted).bytes;
            first = comm_atomic_add(&fifo->next, slots);
        }))
        return false;
    job.slot = comm_share(run->threads, first);
    return true;
}

DEVICE bool await_credit(moe_run *run, const moe_job &job) {
    return moe_await(run, run->threads.index == 0 ? peer_of(run, job)->outgoing.credit : nullptr,
                     comm_fifo_needed_credit(job.slot), job.peer);
}

COMM_INLINE char *moe_open_put(moe_run *run, moe_job *job, char *source) {
    const comm_peer *peer = peer_of(run, *job);
    job->is_in_slot =
        peer->place < 0 &&
        comm_message_part(&peer->outgoing, job->message, 0).bytes == job->message.bytes;
    if (!job->is_in_slot) return source;
    if (!take_slots(run, *job) || !await_credit(run, *job)) return nullptr;
    return comm_fifo_slot(&peer->outgoing, job->slot) + comm_message_data_offset(job->message);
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

COMM_INLINE uint32_t moe_scan(comm_threads team, uint32_t value, uint32_t *total) {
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

COMM_INLINE comm_threads moe_team(const moe_run *, bool is_short) {
    return comm_threads_of(!is_short);
}

DEVICE_CALLED void record_moe_fault(gpu_status *status, journal *journal, int peer,
                                    journal_entry mine, journal_entry theirs) {
    if (local_exchange(&status->fault_claimed, 1)) return;
    store_entry(&journal->fault_mine, mine);
    store_entry(&journal->fault_theirs, theirs);
    store_relaxed(&journal->fault_peer, peer);
    fence_release();
    store_relaxed(&journal->fault, FAULT_MOE);
}

COMM_INLINE void moe_fault(const moe_run *run, enum moe_fault what, int peer, uint64_t first,
                           uint64_t second, uint64_t third) {
    const gpu_rank &me = static_cast<const gpu_moe *>(run->engine)->me;
    record_moe_fault(me.status, me.journal, peer, {uint64_t(what), first}, {second, third});
}

COMM_INLINE void moe_publish_position(const moe_run *run, uint64_t position) {
    const gpu_rank &me = static_cast<const gpu_moe *>(run->engine)->me;
    store_relaxed(&me.journal->moe_position, position);
}

// ---- The start and the end of a block ----

DEVICE moe_run run_of(const gpu_moe &arguments, row_table *table) {
    return {
        comm_threads_of(true), block_count(), &arguments.launch, table, &arguments, 0, 0, 0, false};
}

// After a fault the kernel waits for the abort, so that the error is there before the stream ends.
DEVICE void fail(const gpu_moe &arguments) {
    const moe_launch &launch = arguments.launch;
    while (thread_index() == 0 && !is_aborted(arguments.me)) spin_again();
    block_any(false);
    leave_failed(arguments.me, TRANSFER_EXITS, [&] {
        FOR_ROLLED (int index = 0; index < MOE_OUTPUTS; index++) {
            moe_output output =
                moe_output_at(&launch.call, &launch.layout, launch.window.nranks, index);
            poison(output.at, output.bytes);
        }
    });
}

DEVICE void succeed(const gpu_moe &arguments) {
    admit_next_kernel();
    if (thread_index() != 0) return;
    tell_proxy(arguments.me, TRANSFER_EXITS);
    leave(arguments.me, TRANSFER_EXITS);
}
