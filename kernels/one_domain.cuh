// What dispatch.cu and combine.cu share. They serve up to 32 ranks that all map each other's
// memory, with a lane for each. They write the same memory and flags as the stages of dynamic.cu,
// but each block works on a fixed share of the tokens, and none ever waits for another.
#pragma once

#include "dynamic.cuh"

#include "engine/dynamic/moe_steps.h"

// Gives the block's share of the tokens. The last block's ends at the last token.
DEVICE span share_of(uint32_t tokens, uint32_t blocks) {
    uint32_t each = tokens / blocks, longer = tokens % blocks, block = block_index();
    return {block * each + smaller(block, longer), block < blocks ? each + (block < longer) : 0};
}

// The first warp sets the flags and waits for them, and the last thread reads the state.
DEVICE bool keeps_flags() { return thread_index() < WARP_THREADS; }
DEVICE bool keeps_state() { return thread_index() == thread_count() - 1; }

// All threads call `read`, and then pass `has_failed` to a barrier, and then call `share`.
struct Beginning {
    bool has_failed = false;

    static DEVICE dynamic_run &begun() {
        BLOCK_SHARED dynamic_run run;
        return run;
    }

    static DEVICE void copy_step(dynamic_run &to, const dynamic_run &from) {
        to.step = from.step;
        to.earlier_calls = from.earlier_calls;
        to.signature = from.signature;
        to.needs_barrier = from.needs_barrier;
    }

    DEVICE void read(const dynamic_run *run, const gpu_rank &me) {
        if (!keeps_state()) return;
        uint64_t aborted = load_relaxed(&me.status->aborted);
        dynamic_run alone = *run;
        alone.threads.index = 0;
        has_failed = !moe_begin(&alone) || aborted;
        copy_step(begun(), alone);
    }

    DEVICE void share(dynamic_run *run) const { copy_step(*run, begun()); }
};

// One thread of each block calls this, and that of the last block to do so gets true.
DEVICE bool arrives_last(const dynamic_run *run) {
    uint32_t *arrivals = &progress_of(run)->exits;
    if (run->blocks == 1) return true;
    if (local_add(arrivals, 1) + 1 < run->blocks) return false;
    *arrivals = 0;
    return true;
}

// A whole warp calls each of these two, the first after a fence.
DEVICE void raise_flags(const dynamic_run *run, uint64_t step, uint32_t signature) {
    if (lane_index() < int(NRANKS))
        store_relaxed(flag_at(run, lane_index(), LAYOUT->own_place, step), tag_of(step, signature));
}

DEVICE bool poll_flags(const dynamic_run *run, const gpu_rank &me, uint64_t step,
                       uint32_t signature) {
    int peer = lane_index();
    uint64_t mine = tag_of(step, signature), theirs = mine;
    bool arrived = warp_wait(me, WAIT_SIGNAL, [&] {
        if (peer < int(NRANKS)) theirs = load_acquire(flag_at(run, LAYOUT->own_place, peer, step));
        return theirs < tag_of(step, 0) ? peer : -1;
    });
    return arrived && !is_mismatch(run, peer, mine, theirs);
}

// Any block may be the only one that runs, so each raises the flags.
DEVICE bool pass_barrier(const dynamic_run *run, const gpu_rank &me) {
    if (keeps_flags()) {
        fence_release();
        raise_flags(run, run->step - 1, 0);
    }
    return !block_any(keeps_flags() && !poll_flags(run, me, run->step - 1, 0));
}
