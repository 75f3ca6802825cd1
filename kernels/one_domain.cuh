// What dispatch.cu and combine.cu share. They serve up to 32 ranks that all map each other's
// memory, with a lane for each. They write the same memory and flags as the stages of moe.cu,
// but have no stages: a warp takes one part of a token after another, and no block waits for one
// that may not have started.
#pragma once

#include "moe.cuh"

#include "engine/moe/steps.h"

// The numbers of the parts that a warp takes, which go round the blocks. Multiprocessors differ in
// speed, so in a long call all but the first two come from a counter, two parts ahead.
struct PartNumbers {
    static constexpr uint32_t MOST_FIXED = 32;
    uint32_t *counter;
    uint32_t total, warps, current, next, drawn = 0;

    DEVICE PartNumbers(const moe_run *run, uint32_t parts, uint32_t blocks)
        : counter(progress_of(run)->taken), total(parts), warps(blocks * warp_count()),
          current(warp_index() * blocks + block_index()), next(current + warps) {}

    DEVICE bool has_current() const { return current < total; }
    DEVICE bool are_fixed() const { return total <= MOST_FIXED * warps; }

    // The warp calls this before it works on each part, and `advance` afterwards.
    DEVICE void draw() {
        // If the compiler knew the address to be uniform, it would wait for the result here.
        if (warp_ballot(!are_fixed()) & 1 & port_bit(lane_index()))
            drawn = local_add(counter + lane_index(), 1);
    }

    DEVICE void advance() {
        current = next;
        next += warps;
        if (are_fixed()) return;
        if (lane_index() == 0 && drawn == total - 1) *counter = 0;
        next = 2 * warps + uint32_t(warp_read(drawn, 0));
    }
};

// The assembler would put off the work on these values until after the wait that follows. It cannot
// if a barrier's vote depends on them.
template <class... Values>
DEVICE void work_out_now(Values... values) {
    block_any(((uint64_t)values ^ ...) == 1);
}

// The last warp reads the state and raises the flags, since few tokens leave it idle.
DEVICE bool keeps_flags() { return warp_index() == warp_count() - 1; }

// That warp calls this.
DEVICE bool begin(moe_run *run, const gpu_rank &me) {
    uint64_t aborted = load_relaxed(&me.status->aborted);
    run->threads.index = lane_index();
    bool has_begun = moe_begin(run);
    run->threads.index = thread_index();
    return !warp_ballot(!has_begun || aborted);
}

// One thread of each block calls this after `begin`. That of the last block to do so advances the
// state, and gets true.
DEVICE bool arrive(const moe_run *run) {
    uint32_t *arrivals = &progress_of(run)->exits;
    if (run->blocks > 1 && local_add(arrivals, 1) + 1 < run->blocks) return false;
    *arrivals = 0;
    advance_state(run);
    return true;
}

// The block that has arrived last calls this in one thread, when no fence has to wait for the
// journal.
DEVICE void advance_position(const moe_run *run, uint64_t position) {
    *position_word(run) = position;
    moe_publish_position(run, position);
}

// A whole warp calls this. Each lane waits for a word that its peer writes, unless that is NULL. A
// block that starts late may find the peer two steps past a barrier. A long wait before `arrive`
// shows the position that is to come.
template <bool has_arrived>
DEVICE bool poll_flags(const moe_run *run, const gpu_rank &me, const uint64_t *word, int peer,
                       uint64_t step, uint32_t signature) {
    uint64_t mine = tag_of(step, signature), theirs = mine;
    bool arrived = warp_wait(
        me, WAIT_SIGNAL,
        [&] {
            if (word) theirs = load_acquire(word);
            return theirs < tag_of(step, 0) ? peer : -1;
        },
        [&](uint64_t) {
            if (!has_arrived && lane_index() == 0) moe_publish_position(run, next_position(run));
            return false;
        });
    return !warp_ballot(!arrived ||
                        (theirs < tag_of(step + 1, 0) && is_mismatch(run, peer, mine, theirs)));
}

// The flags of a combine or a barrier, of which a whole warp has those of one peer in each lane.
// Any block may be the only one that runs, so each raises them. They need no fence, since they tell
// only of what earlier kernels have written to this rank's own memory, or have read.
struct Flags {
    uint64_t *raised = nullptr;
    const uint64_t *awaited = nullptr;

    DEVICE Flags(const moe_run *run, uint64_t parity) {
        if (lane_index() >= int(NRANKS)) return;
        raised = flag_at(run, lane_index(), LAYOUT->own_place, parity);
        awaited = flag_at(run, LAYOUT->own_place, lane_index(), parity);
    }

    DEVICE bool exchange(const moe_run *run, const gpu_rank &me, uint64_t step, uint32_t signature,
                         bool raises, bool awaits) const {
        if (raises && raised) store_relaxed(raised, tag_of(step, signature));
        return !awaits || poll_flags<false>(run, me, awaited, lane_index(), step, signature);
    }
};

DEVICE bool pass_barrier(const moe_run *run, const gpu_rank &me) {
    return __builtin_expect(!run->needs_barrier, true) ||
           Flags(run, run->step - 1).exchange(run, me, run->step - 1, 0, true, true);
}
