// Work stealing for sends and receives: running blocks take over the shares of blocks that the GPU
// has no room to start. A block's share is one channel of each transfer.
//
// The two ends of a link may fall to different block numbers on the two ranks. So all running
// blocks may be waiting for blocks that cannot start before they end. A block that has waited long
// therefore steals the share of every block that has not started. A block that finds its share
// stolen exits.
//
// Each block has a word in gpu_rank.sequences, which is CLAIMED while the block runs. Otherwise it
// counts the launches of more than one block that the block has finished, and between launches all
// words are equal. So if another block's word still holds the count that a running block found in
// its own, that other block has not started.
#pragma once

#include "launch.cuh"

// The two low bits of a word are flags. FAILED says that the block left its links in an unknown
// state.
constexpr uint64_t FAILED = 1, STOLEN = 2, ONE_LAUNCH = 4;

// A shorter wait usually means that another kernel occupies the GPU. When that ends, all blocks
// start.
constexpr uint64_t STEAL_AFTER_NS = 10000000;

struct WorkStealing {
    uint64_t found; // what the block's word held when the block claimed it
    volatile bool
        has_begun; // One team has stopped waiting in order to steal, so the other must too.
};

DEVICE uint64_t *block_words(const gpu_rank &me) { return &me.sequences[me.channels]; }

DEVICE bool is_free(uint64_t word) { return word % ONE_LAUNCH == 0; }
DEVICE bool is_stolen(uint64_t word) { return word != CLAIMED && word & STOLEN; }

DEVICE bool is_yet_to_start(uint64_t word, const WorkStealing &stealing) {
    return !(word & STOLEN) && word / ONE_LAUNCH == stealing.found / ONE_LAUNCH;
}

// One team of each block calls this at its start. Block 1 counts the launch for the block numbers
// that the launch does not have, so that all words stay equal.
DEVICE void count_for_absent_blocks(const gpu_rank &me, uint32_t block_limit, ThreadGroup group) {
    if (block_index() != 1) return;
    FOR_ROLLED (uint32_t block = block_count() + group.thread; block < block_limit;
                block += group.threads)
        block_words(me)[block] += ONE_LAUNCH;
}

// One thread calls this as its block ends.
DEVICE void release_word(const gpu_rank &me, const WorkStealing &stealing, bool has_failed) {
    block_words(me)[block_index()] =
        ((stealing.found & ~STOLEN) | has_failed) + (block_count() > 1 ? ONE_LAUNCH : 0);
}

// A whole warp calls this while it waits, as it has done since `since_ns`.
DEVICE_CALLED bool should_steal(const uint64_t *words, WorkStealing *stealing, uint64_t since_ns) {
    if (clock_ns() - since_ns >= STEAL_AFTER_NS)
        FOR_ROLLED (uint32_t block = lane_index(); block < block_count(); block += WARP_THREADS)
            if (is_yet_to_start(load_relaxed(&words[block]), *stealing)) stealing->has_begun = true;
    return warp_ballot(stealing->has_begun) != 0;
}

// One thread calls this. It returns false if the block has started, or its share is already stolen.
// The block counts as exited at once: otherwise leave_failed would wait for it, while occupying the
// multiprocessor that it needs.
DEVICE bool steal_share(const gpu_rank &me, const WorkStealing &stealing, int block) {
    uint64_t *word = &block_words(me)[block], seen = load_relaxed(word);
    if (!is_yet_to_start(seen, stealing) || !local_replace(word, seen, seen | STOLEN)) return false;
    local_count_round(&me.status->exits[TRANSFER_EXITS].clean, block_count() - 1);
    return true;
}

// One thread of a block whose share was stolen calls this.
DEVICE void leave_stolen(const gpu_rank &me, const WorkStealing &stealing) {
    release_word(me, stealing, is_aborted(me));
    tell_proxy(me, TRANSFER_EXITS);
    count_block_done(me);
}
