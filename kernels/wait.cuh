// How kernels wait for other ranks. Every wait checks the abort word, and none times out by itself.
#pragma once

#include "move.cuh"

// The journal is host memory, which a GPU reads at about a word a microsecond. So in each interval
// one thread reads the abort word, and copies it to GPU memory for all others.
DEVICE_CALLED bool is_aborted(gpu_status *status, const journal *journal) {
    constexpr uint64_t CHECK_INTERVAL_NS = 1 << 20;
    uint64_t period = clock_ns() / CHECK_INTERVAL_NS;
    if (load_relaxed(&status->checked_at) != period &&
        local_exchange(&status->checked_at, period) != period && load_relaxed(&journal->abort))
        store_relaxed(&status->aborted, 1);
    return load_relaxed(&status->aborted) != 0;
}

DEVICE bool is_aborted(const gpu_rank &me) { return is_aborted(me.status, me.journal); }

// One pass of a single thread's spin loop. It returns false after an abort. It does not record the
// wait in the journal, which the team's control warp does.
DEVICE bool keep_waiting(const gpu_rank &me, uint32_t &passes) {
    spin_again();
    return ++passes % PASSES_PER_CHECK != 0 || !is_aborted(me);
}

// A whole warp calls this now and then during a wait, to check for an abort and update the journal.
// It takes and returns the time when the wait was first noticed, or returns zero after an abort.
// Like all code that rarely runs, it is not inlined, since a short kernel spends much of its time
// fetching instructions.
DEVICE_CALLED uint64_t note_wait(gpu_status *status, journal *journal, wait_kind kind, int peer,
                                 uint64_t since_ns) {
    if (warp_ballot(is_aborted(status, journal))) return 0;
    uint64_t now_ns = clock_ns();
    if (since_ns == 0) since_ns = now_ns;
    uint64_t waited_ms = (now_ns - since_ns) / 1000000;
    peer = int(warp_read(peer, lowest_bit(warp_ballot(peer >= 0))));
    if (lane_index() != 0 || waited_ms < JOURNAL_WAIT_THRESHOLD_MS) return since_ns;
    store_relaxed(&journal->waits[kind], journal_pack_wait(peer, waited_ms));
    return since_ns;
}

// Many warps wait at once, so each adds only the time since the last of them did.
DEVICE_CALLED void end_wait(gpu_status *status, journal *journal, wait_kind kind,
                            uint64_t since_ns) {
    if (lane_index() != 0) return;
    uint64_t now_ns = clock_ns(), counted_ns = local_exchange(&status->waited_until_ns, now_ns);
    uint64_t from_ns = counted_ns > since_ns ? counted_ns : since_ns;
    uint32_t added_us = from_ns < now_ns ? uint32_t((now_ns - from_ns) / 1000) : 0;
    if (added_us)
        store_relaxed(&journal->waited_us, local_add(&status->waited_us, added_us) + added_us);
    if (now_ns - since_ns >= JOURNAL_WAIT_THRESHOLD_MS * 1000000ULL)
        store_relaxed(&journal->waits[kind], 0);
}

// A whole warp spins until `waiting` returns -1 in every lane. Otherwise that gives the peer that
// the lane waits for. The result is false after an abort. Now and then `breaks_off` is called with
// the time when the wait was first noticed, and may end the wait early.
template <class Waiting, class BreaksOff>
DEVICE bool warp_wait(const gpu_rank &me, wait_kind kind, Waiting waiting, BreaksOff breaks_off) {
    uint64_t since_ns = 0;
    for (uint32_t passes = 1;; passes++) {
        int peer = waiting();
        if (!warp_ballot(peer >= 0)) break;
        spin_again();
        if (passes % PASSES_PER_CHECK) continue;
        since_ns = note_wait(me.status, me.journal, kind, peer, since_ns);
        if (since_ns == 0) return false;
        if (breaks_off(since_ns)) break;
    }
    if (since_ns) end_wait(me.status, me.journal, kind, since_ns);
    return true;
}

template <class Waiting>
DEVICE bool warp_wait(const gpu_rank &me, wait_kind kind, Waiting waiting) {
    return warp_wait(me, kind, waiting, [](uint64_t) { return false; });
}

DEVICE void store_entry(journal_entry *at, journal_entry entry) {
    store_words_relaxed(at, {entry.signature, entry.position});
}

DEVICE_CALLED void record_fault(gpu_status *status, journal *journal, fault what, int peer = 0,
                                fifo_header mine = {}, fifo_header theirs = {}) {
    if (local_exchange(&status->fault_claimed, 1)) return;
    store_entry(&journal->fault_mine, fifo_journal_entry(mine));
    store_entry(&journal->fault_theirs, fifo_journal_entry(theirs));
    store_relaxed(&journal->fault_peer, peer);
    fence_release();
    store_relaxed(&journal->fault, what);
}

// Enters a collective in the journal, and gives the header that its slots will carry.
DEVICE fifo_header begin_collective(const gpu_rank &me, const work &work, uint64_t sequence,
                                    bool keeps_journal) {
    if (keeps_journal)
        store_entry(&me.journal->started[sequence % JOURNAL_DEPTH],
                    journal_pack_entry(work.signature, work.root, sequence));
    return fifo_stamp(work.signature, work.root, sequence);
}
