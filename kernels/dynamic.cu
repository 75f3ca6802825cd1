// Runs a dispatch, a combine or an all-to-all-v, by the stages of src/engine/dynamic/.
#include "rows.cuh"

#include "engine/dynamic/stages.h"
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
    for (uint32_t first = block_index() + waiter.passes;; first += WARP_THREADS) {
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

COMM_INLINE void dynamic_fault(const dynamic_run *run, enum dynamic_fault what, int peer,
                               uint64_t first, uint64_t second, uint64_t third) {
    const gpu_rank &me = static_cast<const gpu_dynamic *>(run->engine)->me;
    if (local_exchange(&me.status->fault_claimed, 1)) return;
    store_entry(&me.journal->fault_mine, {uint64_t(what), first});
    store_entry(&me.journal->fault_theirs, {second, third});
    store_relaxed(&me.journal->fault_peer, peer);
    fence_release();
    store_relaxed(&me.journal->fault, FAULT_DYNAMIC);
}

// ---- Jobs ----

// A put takes all its slots at once, and so keeps its place among the link's messages.
DEVICE bool run_put(dynamic_run &run, const dynamic_job &job) {
    const comm_device_window_t &window = run.launch->window;
    comm_peer *peer = &window.state.peers[job.peer];
    bool is_mapped = peer->place >= 0, leads = run.threads.index == 0;
    if (is_mapped)
        comm_copy(run.threads, window.base + peer->place * window.stride + job.message.offset,
                  job.source, job.message.bytes);
    if (is_mapped && !job.message.signal) return true;
    if (!dynamic_await(&run, leads ? job.turn : nullptr, job.number, NO_PEER)) return false;
    uint64_t slot = 0, slots = 0, done = 0;
    if (leads && is_mapped) {
        comm_fence();
        comm_signal_mapped(&window.state, window.rank, job.peer, peer->place,
                           int(job.message.signal) - 1);
    } else if (leads) {
        for (uint64_t counted = 0; slots == 0 || counted < job.message.bytes; slots++)
            counted += comm_message_part(&peer->outgoing, job.message, counted).bytes;
        slot = comm_atomic_add(&peer->outgoing.next, slots);
    }
    if (leads && job.turn) {
        fence_release();
        comm_store_relaxed(job.turn, job.number + 1);
    }
    if (is_mapped) return true;
    slot = comm_share(run.threads, slot);
    do {
        if (!dynamic_await(&run, leads ? peer->outgoing.credit : nullptr,
                           comm_fifo_needed_credit(slot), job.peer))
            return false;
        comm_message part = comm_message_part(&peer->outgoing, job.message, done);
        comm_fifo_send(run.threads, &peer->outgoing, slot++, part, job.source + done);
        done += part.bytes;
    } while (done < job.message.bytes);
    return true;
}

DEVICE bool run_item(dynamic_run &run, int index, const dynamic_stage &stage, uint32_t item) {
    const dynamic_launch &launch = *run.launch;
    dynamic_job job = {};
    job.peer = NO_PEER;
    if (!stage_item(&run, launch.call.kind, index, &stage, item, &job)) return false;
    block_any(false);
    if (job.move != MOVE_NOTHING) {
        move_rows(*run.table, job, launch.layout.type, launch.call.moe.float8);
        copy_scales(&run, &job);
        block_any(false);
    }
    return job.peer == NO_PEER || run_put(run, job);
}

// ---- Stages ----

// Gives all threads the counter's old value.
DEVICE uint32_t take_number(const dynamic_run &run, uint32_t *counter) {
    return uint32_t(comm_share(run.threads, run.threads.index ? 0 : local_add(counter, 1)));
}

// Adds the block's share to a counter, and tells whether that has completed `total`.
DEVICE bool completes(uint32_t *counter, uint32_t share, uint32_t total) {
    block_any(false);
    if (share == total) return true;
    if (thread_index() != 0) return block_any(false);
    fence_release();
    bool is_last = local_add(counter, share) + share == total;
    if (is_last) fence_release();
    return block_any(is_last);
}

DEVICE bool run_stage(dynamic_run &run, int index) {
    int kind = run.launch->call.kind;
    dynamic_progress *progress = progress_of(&run);
    dynamic_stage stage = {};
    if (!stage_open(&run, kind, index, &stage)) return false;
    if (stage.items == 0) return true;
    bool is_alone = run.blocks == 1 || stage.is_repeated;
    // The first blocks to come do this work, so some that are resident always do.
    if (stage.uses_network && !is_alone &&
        take_number(run, &progress->entered[index]) >= (run.blocks + 1) / 2)
        return true;
    uint32_t done = 0;
    for (uint32_t item = 0; item + (done > 0) < stage.items; done++) {
        item = is_alone ? done : take_number(run, &progress->taken[index]);
        if (item >= stage.items) break;
        if (!run_item(run, index, stage, item)) return false;
    }
    if (!stage.closes || done == 0 || !completes(&progress->done[index], done, stage.items))
        return true;
    if (!stage_close(&run, kind, index)) return false;
    block_any(false);
    if (is_alone || thread_index() != 0) return true;
    fence_release();
    comm_store_relaxed(&progress->closed[index], 1);
    return true;
}

DEVICE bool run_stages(dynamic_run &run) {
    int kind = run.launch->call.kind;
    if (comm_has_failed(run.threads, run.launch->window.state.wait) || !stages_begin(&run, kind))
        return false;
    FOR_ROLLED (int index = 0; index < stage_count(kind); index++)
        if (!run_stage(run, index)) return false;
    dynamic_progress *progress = progress_of(&run);
    if (!completes(&progress->exits, 1, run.blocks)) return true;
    stages_end(&run, kind);
    FOR_EACH_THREAD (&run, i, run.blocks > 1 ? sizeof *progress / sizeof(uint32_t) : 0)
        reinterpret_cast<uint32_t *>(progress)[i] = 0;
    block_any(false);
    return true;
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

COMM_KERNEL(dynamic_bandwidth_uint8, BLOCK_THREADS, gpu_dynamic) {
    BLOCK_SHARED row_table table;
    dynamic_run run = {
        comm_threads_of(true), block_count(), &arguments.launch, &table, &arguments, 0, 0, false};
    begin_kernel(arguments.me, TRANSFER_EXITS);
    if (!run_stages(run)) return fail(arguments);
    admit_next_kernel();
    if (thread_index() != 0) return;
    tell_proxy(arguments.me, TRANSFER_EXITS);
    leave(arguments.me, TRANSFER_EXITS);
}
