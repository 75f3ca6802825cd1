// How every kernel begins and ends: it claims its channels, and records whether it succeeded.
#pragma once

#include "wait.cuh"

constexpr uint64_t CLAIMED = ~0ULL;
constexpr uint32_t BLOCK_BARRIER = 0;
constexpr uint32_t UNFENCED_STORES_NS =
    100000; // After this long, even unfenced stores have arrived.

enum Exits { COLLECTIVE_EXITS, TRANSFER_EXITS };

DEVICE bool block_any(bool vote) { return barrier_any(BLOCK_BARRIER, thread_count(), vote); }

// A whole warp calls this. It sets a word of gpu_rank.sequences to CLAIMED, and returns the old
// value in lane 0.
DEVICE uint64_t claim(const gpu_rank &me, int word) {
    return lane_index() == 0 ? local_exchange(&me.sequences[word], CLAIMED) : 0;
}

// A whole warp calls this to learn whether the word that it claimed was free. The word is not free
// while another kernel has the channel, or after a failure has left the channel's links in an
// unknown state. In both cases this waits for the abort, and returns false.
DEVICE bool claim_holds(const gpu_rank &me, uint64_t sequence) {
    if (!warp_ballot(sequence == CLAIMED)) return true;
    if (lane_index() == 0) record_fault(me.status, me.journal, FAULT_OVERLAP);
    while (!is_aborted(me)) spin_again();
    return false;
}

// All threads of a kernel that may wait for other ranks call this, in place of
// await_previous_kernel. The host does not see a graph being launched, so there the kernel itself
// tells the proxy to stay awake.
DEVICE void begin_kernel(const gpu_rank &me, Exits which) {
    await_previous_kernel();
    if (me.has_proxy && !me.eager && block_index() == 0 && thread_index() == 0)
        store_relaxed(&me.journal->kernels[which].begun_in_graphs,
                      load_relaxed(&me.status->ended[which].in_graphs) + 1);
}

// One thread of each block that has succeeded calls this. The last one tells the proxy that the
// kernel has ended, so that it may sleep.
DEVICE void tell_proxy(const gpu_rank &me, Exits which) {
    auto &ended = me.status->ended[which];
    if (!me.has_proxy) return;
    if (block_count() > 1 && local_add(&ended.blocks, 1) + 1 < block_count()) return;
    ended.blocks = 0;
    if (me.eager)
        store_relaxed(&me.journal->kernels[which].ended_outside_graphs, ++ended.outside_graphs);
    else
        store_relaxed(&me.journal->kernels[which].ended_in_graphs, ++ended.in_graphs);
}

DEVICE void count_block_done(const gpu_rank &me) {
    if (!me.eager) return;
    local_fence();
    local_count_round(&me.status->blocks_done, ~0U);
}

// One thread calls this, after a barrier with all threads that wrote the block's state.
DEVICE void leave(const gpu_rank &me, Exits which) {
    if (block_count() > 1) local_count_round(&me.status->exits[which].clean, block_count() - 1);
    count_block_done(me);
}

// Enters the first failed collective in the journal. `sequence` counts the collectives on channel
// 0, of which the last `launched` belong to the failed launch. If channel 0 has failed, the thread
// that claimed it knows the count. Otherwise note_failure_elsewhere reads it once all blocks have
// ended.
DEVICE_CALLED void note_failure(gpu_status *status, journal *journal, uint64_t sequence,
                                int launched) {
    if (sequence != CLAIMED && !local_exchange(&status->failure_noted, 1))
        store_relaxed(&journal->first_failed, sequence - launched + 1);
}

DEVICE void note_failure_elsewhere(const gpu_rank &me, int launched) {
    if (thread_index() == 0)
        note_failure(me.status, me.journal, load_relaxed(me.sequences), launched);
}

DEVICE void poison(char *output, uint64_t bytes) {
    uint64_t head = -reinterpret_cast<uintptr_t>(output) % sizeof(Vector);
    uint64_t vectors = bytes > head ? (bytes - head) / sizeof(Vector) : 0;
    FOR_ROLLED (uint64_t i = thread_index(); i < vectors; i += thread_count())
        store_bulk<true>(output + head + i * sizeof(Vector), {~0U, ~0U, ~0U, ~0U});
    uint64_t tail = head + vectors * sizeof(Vector) + thread_index();
    if (thread_index() < head && thread_index() < bytes) output[thread_index()] = char(0xFF);
    if (tail < bytes) output[tail] = char(0xFF);
}

DEVICE void poison_output(const gpu_rank &me, const work &work) {
    FOR_ROLLED (int part = 0; part < POISONED_PARTS; part++) {
        byte_range range = work_poisoned_range(&work, me.rank, me.nranks, part);
        poison(work.output + range.offset, range.bytes);
    }
}

// All threads of an aborted block call this. Other blocks may have succeeded, or may still be
// writing. So the first block to fail waits for all others, and then poisons the outputs of the
// whole launch.
template <class Poison>
DEVICE void leave_failed(const gpu_rank &me, Exits which, Poison poison_outputs) {
    gpu_exits *exits = &me.status->exits[which];
    local_fence();
    if (block_any(thread_index() == 0 && local_add(&exits->failed, 1) == 0)) {
        if (thread_index() == 0) {
            while (local_add(&exits->clean, 0) + local_add(&exits->failed, 0) < block_count())
                spin_again();
            *exits = {0, 0};
            sleep_ns(UNFENCED_STORES_NS); // Blocks that succeed exit without a fence.
        }
        block_any(false);
        poison_outputs();
        local_fence();
        block_any(false);
    }
    if (thread_index() == 0 && me.eager) local_count_round(&me.status->blocks_done, ~0U);
}
