// Sends and receives. One team of each block sends and the other receives, each on its channel of
// every transfer. A team never waits for one link while another is ready, so the transfers of a
// launch progress together in whatever order the peers come.
#include "bulk.cuh"
#include "pull.cuh"
#include "team.cuh"
#include "work_stealing.cuh"

static_assert(int{MAX_TRANSFERS} == WARP_THREADS, "a lane for each transfer");

struct Copy {
    Ends ends;
    uint32_t bytes;
};

struct TransferState {
    gpu_link links[MAX_TRANSFERS]; // indexed by gpu_transfer.first_to_peer
    Copy copies[MAX_TRANSFERS];
    gpu_transfer entries[MAX_TRANSFERS];
    uint32_t copy_count;
};

struct BlockState {
    TransferState teams[2];
    WorkStealing stealing;
};

// Whether `earlier`, which is number `entry` among the sends or the receives, has moved the bytes
// from `start` to `end`. Its partition may differ from the caller's, and its channels run in other
// blocks.
DEVICE_CALLED bool has_passed(const uint64_t *passed, const transfer &earlier, int entry,
                              uint64_t start, uint64_t end) {
    uint64_t first = start / earlier.piece_bytes, last = (end - 1) / earlier.piece_bytes;
    FOR_ROLLED (uint64_t back = 0; back <= last - first && back < transfer_width(&earlier);
                back++) {
        int channel = int((last - back) % transfer_width(&earlier));
        if (load_acquire(&passed[gpu_passed_index(channel, earlier.sending, entry)]) <= last - back)
            return false;
    }
    return true;
}

DEVICE_CALLED void note_passed(uint64_t *passed, const transfer &own, uint64_t start) {
    uint64_t piece = own.piece_bytes ? start / own.piece_bytes : 0;
    if (own.leading && start >= own.bytes) return;
    fence_release();
    store_relaxed(
        &passed[gpu_passed_index(int(piece % transfer_width(&own)), own.sending, lane_index())],
        piece + 1);
}

// A lane of the control warp, which handles one transfer. In a `plain` launch no link leaves the
// host and no transfer waits for another. Leaving out those cases saves a twentieth of the time.
// Without `may_pull`, every transfer is copied in slots.
template <bool plain, bool may_pull>
struct TransferLane {
    const gpu_rank &me;
    const gpu_pulls *pulls;
    const gpu_transfer &entry;
    gpu_link &link;
    bool sending, listed;
    uint64_t *passed;
    const gpu_transfer *opposites; // the receives for a send, and the sends for a receive

    // These describe the share that the lane is working on.
    uint64_t start; // of the next piece
    Phase phase;
    bool unfinished, keeps_link;
    gpu_link *stored;

    // The team's entries must already be in shared memory.
    DEVICE TransferLane(const gpu_transfers &arguments, const gpu_pulls *all_pulls,
                        TransferState *teams)
        : me(arguments.me), pulls(all_pulls), entry(teams[Team::index()].entries[lane_index()]),
          link(teams[Team::index()].links[entry.first_to_peer]), sending(Team::index() == 0),
          listed(Team::is_control_warp() && lane_index() < arguments.counts[sending]),
          passed(arguments.passed), opposites(teams[1 - Team::index()].entries) {
        turn_to(int(block_index()));
    }

    // A block's share is one channel of each transfer, or none.
    DEVICE void turn_to(int share) {
        int channel = wrap(share - entry.first_block, block_count());
        start = plain ? uint64_t(channel) * entry.transfer.piece_bytes
                      : transfer_first_start(&entry.transfer, channel);
        phase = may_pull ? first_phase(*pulls, sending) : Phase::copying;
        unfinished = listed && channel < entry.transfer.channels;
        keeps_link = listed && entry.first_to_peer == lane_index() && !is_local() &&
                     channel < entry.most_channels;
        stored = &me.links[gpu_link_index(me.nranks, me.channels + channel, entry.transfer.peer,
                                          sending)];
    }

    DEVICE wait_kind kind_of_wait() const { return sending ? WAIT_SEND : WAIT_RECEIVE; }
    DEVICE bool is_local() const { return entry.transfer.peer == me.rank; }
    DEVICE bool uses_slots() const { return !may_pull || phase == Phase::copying; }
    DEVICE bool is_pulling() const { return may_pull && phase == Phase::pulling; }
    DEVICE fifo_header stamp() const {
        return fifo_stamp(transfer_signature(&entry.transfer), 0, 0);
    }

    // The caller's buffer is port 0, and the slot port 1.
    DEVICE Copy copy() const {
        const transfer &transfer = entry.transfer;
        Ends ends = {transfer.input + start, transfer.output + start, 1, 1, 0, 1};
        if (!is_local() && sending) ends = {ends.source, payload_of<!plain>(link), 1, 2, 0, 1};
        if (!sending) ends = {payload_of<!plain>(link), ends.target, 2, 1, 0, 1};
        uint32_t piece_bytes = uses_slots() ? transfer.piece_bytes : 0;
        if (is_pulling()) {
            ends.source = pull_source(*pulls, link) + start;
            piece_bytes = pull_piece_bytes(transfer);
        }
        return {ends, piece_length(start, transfer.bytes, piece_bytes)};
    }

    DEVICE bool may_use_buffer() const {
        const transfer &own = entry.transfer;
        return plain || own.after < 0 || start >= own.bytes ||
               has_passed(passed, opposites[own.after].transfer, own.after, start,
                          start + piece_length(start, own.bytes, own.piece_bytes));
    }

    DEVICE bool is_next_on_link(uint32_t unfinished_lanes) const {
        uint32_t earlier_on_link =
            (port_bit(lane_index()) - 1) & ~(port_bit(entry.first_to_peer) - 1);
        return unfinished && !(unfinished_lanes & earlier_on_link);
    }

    // A pull's pieces are so long that each gets the whole team, when nothing else can move.
    DEVICE uint32_t ready_lanes(bool next_on_link) {
        uint32_t ready = warp_ballot(
            next_on_link && may_use_buffer() &&
            (!uses_slots()
                 ? can_step(me, link, stamp(), phase)
                 : is_local() ||
                       (sending ? has_room(link) : has_arrived<false, !plain>(me, link, stamp()))));
        uint32_t pulling = may_pull ? warp_ballot(is_pulling()) : 0;
        return ready & ~pulling ? ready & ~pulling : ready & -ready;
    }

    // Waits until some lanes can move a piece, and puts them in `ready`, which is empty if all have
    // finished. It returns false after an abort, and when it is time to steal work.
    DEVICE bool await_some(uint32_t &ready, WorkStealing &stealing) {
        uint32_t unfinished_lanes = warp_ballot(unfinished);
        bool next_on_link = is_next_on_link(unfinished_lanes);
        warp_wait(
            me, kind_of_wait(),
            [&] {
                ready = ready_lanes(next_on_link);
                return next_on_link && !ready ? entry.transfer.peer : -1;
            },
            [&](uint64_t since_ns) { return should_steal(block_words(me), &stealing, since_ns); });
        return ready || !unfinished_lanes;
    }

    DEVICE void finish_step() {
        const transfer &transfer = entry.transfer;
        if (!uses_slots()) {
            unfinished = finish_pull_step(*pulls, transfer, link, stamp(), phase, start);
            return;
        }
        if (!is_local() && sending)
            publish(link, stamp(), piece_length(start, transfer.bytes, transfer.piece_bytes));
        if (!is_local() && !sending) link.slot++;
        if (!plain && passed) note_passed(passed, transfer, start);
        start +=
            uint64_t(plain ? transfer.channels : transfer_width(&transfer)) * transfer.piece_bytes;
        unfinished = transfer_has_piece(&transfer, start);
    }
};

// Moves pieces until all transfers have finished, or `await_some` returns false. That function
// works like TransferLane::await_some.
template <bool plain, bool may_pull, class AwaitSome>
DEVICE bool run_transfers(TransferLane<plain, may_pull> &control, TransferState &state,
                          AwaitSome await_some) {
    for (;;) {
        uint32_t ready = 0, lane = port_bit(lane_index());
        bool going = true;
        if (Team::is_control_warp()) {
            going = await_some(ready);
            if (ready & lane) state.copies[count_bits(ready & (lane - 1))] = control.copy();
            state.copy_count = count_bits(ready);
        }
        if (Team::any(!going)) return false;
        if (state.copy_count == 0) return true;
        Team::share(state.copy_count, [&](int j, ThreadGroup group) {
            copy_bulk<uint8_t>(state.copies[j].ends, state.copies[j].bytes, group);
        });
        Team::any(false);
        if (Team::is_control_warp()) {
            if (!plain && control.sending && ready & lane && !control.is_local())
                write_label(control.link, control.stamp());
            if (control.sending) fence_release();
            if (ready & lane) control.finish_step();
            // The last credits can wait for the next kernel, and then need no fence.
            if (!control.sending && warp_ballot(control.unfinished)) {
                fence_release();
                if (ready & lane) give_credit(control.link);
            }
            warp_barrier();
        }
    }
}

// ---- Running stolen shares. The block works on one at a time, and parks the others. ----

// A parked transfer is one word: its start and its phase, or FINISHED.
constexpr uint64_t FINISHED = ~0ULL, PARKED_PHASES = 8;

template <class Lane>
DEVICE void park(const Lane &control, gpu_parked_share &parked) {
    parked.starts[control.sending][lane_index()] =
        control.unfinished ? control.start * PARKED_PHASES + uint32_t(control.phase) : FINISHED;
    if (control.keeps_link) *control.stored = control.link;
}

// The whole warp calls this, after it has parked its current share.
template <class Lane>
DEVICE void resume(Lane &control, const gpu_parked_share *parked, int share) {
    control.turn_to(share);
    uint64_t word = parked[share].starts[control.sending][lane_index()];
    control.start = word / PARKED_PHASES;
    control.phase = Phase(word % PARKED_PHASES);
    control.unfinished = word != FINISHED;
    if (control.keeps_link) control.link = *control.stored;
    warp_barrier();
}

// Like TransferLane::await_some, but goes round the block's shares until one can move.
template <class Lane>
DEVICE bool await_any_share(Lane &control, gpu_parked_share *parked, int &share, uint32_t &ready) {
    return warp_wait(control.me, control.kind_of_wait(), [&] {
        int peer = -1, first = share;
        do {
            ready = control.ready_lanes(control.is_next_on_link(warp_ballot(control.unfinished)));
            if (ready) return -1;
            if (control.unfinished) peer = control.entry.transfer.peer;
            warp_barrier();
            park(control, parked[share]);
            share = parked[share].next;
            resume(control, parked, share);
        } while (share != first);
        return peer;
    });
}

// The whole block calls this, with its own share parked. It returns false after an abort.
template <bool may_pull>
DEVICE bool run_with_stolen(const gpu_transfers &arguments, const gpu_pulls *pulls,
                            BlockState &state) {
    gpu_parked_share *parked = arguments.parked;
    int own = int(block_index()), share = own;
    if (thread_index() == 0) {
        int newest = own;
        FOR_ROLLED (int block = 0; block < int(block_count()); block++) {
            if (!steal_share(arguments.me, state.stealing, block)) continue;
            parked[block].next = newest;
            newest = block;
        }
        parked[own].next = newest;
    }
    block_any(false);
    TransferLane<false, may_pull> control(arguments, pulls, state.teams);
    if (Team::is_control_warp()) {
        while ((share = parked[share].next) != own) {
            control.turn_to(share);
            if (control.keeps_link) control.link = *control.stored;
            if (control.keeps_link && !control.sending) give_credit(control.link);
            park(control, parked[share]);
        }
        resume(control, parked, own);
    }
    return !block_any(!run_transfers(control, state.teams[Team::index()], [&](uint32_t &ready) {
        return await_any_share(control, parked, share, ready);
    }));
}

// ---- A block from start to end ----

enum class Outcome { finished, parked, stolen, failed };

template <bool plain, bool may_pull>
DEVICE Outcome run_own_share(const gpu_transfers &arguments, const gpu_pulls *pulls,
                             const gpu_transfer *entries, BlockState &state) {
    const gpu_rank &me = arguments.me;
    bool sending = Team::index() == 0, is_control = Team::is_control_warp();
    TransferState &team = state.teams[Team::index()];
    // Arguments are slow to read where each lane wants a different one.
    bool listed = is_control && lane_index() < arguments.counts[sending];
    if (is_control)
        team.entries[lane_index()] =
            entries[listed ? (sending ? arguments.counts[0] : 0) + lane_index() : 0];
    block_any(false);
    TransferLane<plain, may_pull> control(arguments, pulls, state.teams);

    begin_kernel(me, TRANSFER_EXITS);
    uint64_t word = is_control && sending ? claim(me, me.channels + block_index()) : 0;
    if (control.keeps_link) control.link = *control.stored;
    if (is_control && sending && lane_index() == 0) {
        state.stealing.found = word;
        state.stealing.has_begun = false;
    }
    if (!sending)
        count_for_absent_blocks(me, arguments.block_limit, {Team::thread(), Team::threads()});
    if (block_any(!is_free(word))) {
        if (is_control && sending) claim_holds(me, word);
        return block_any(is_stolen(word)) ? Outcome::stolen : Outcome::failed;
    }
    if (control.keeps_link && !sending) give_credit(control.link);
    bool going = run_transfers(
        control, team, [&](uint32_t &ready) { return control.await_some(ready, state.stealing); });
    if (control.keeps_link) *control.stored = control.link;
    if (!block_any(!going)) return Outcome::finished;
    if (!state.stealing.has_begun) return Outcome::failed;
    if (is_control) park(control, arguments.parked[block_index()]);
    return Outcome::parked;
}

DEVICE void fail(const gpu_transfers &arguments, const gpu_transfer *entries,
                 const WorkStealing &stealing) {
    const gpu_rank &me = arguments.me;
    if (thread_index() == 0) {
        FOR_ROLLED (int block = 0; block < int(block_count()); block++)
            steal_share(me, stealing, block);
        if (stealing.found != CLAIMED) release_word(me, stealing, true);
    }
    leave_failed(me, TRANSFER_EXITS, [&] {
        for (int i = 0; i < arguments.counts[0] + arguments.counts[1]; i++) {
            const transfer &transfer = entries[i].transfer;
            if (transfer_is_poisoned(&transfer)) poison(transfer.output, transfer.bytes);
        }
    });
}

template <bool may_pull>
DEVICE void run_block(const gpu_transfers &arguments, const gpu_pulls *pulls,
                      const gpu_transfer *entries) {
    BLOCK_SHARED BlockState state;
    const gpu_rank &me = arguments.me;
    Outcome outcome = !me.has_proxy && !arguments.passed
                          ? run_own_share<true, may_pull>(arguments, pulls, entries, state)
                          : run_own_share<false, may_pull>(arguments, pulls, entries, state);
    if (__builtin_expect(outcome != Outcome::finished, false)) {
        if (outcome == Outcome::stolen) {
            if (thread_index() == 0) leave_stolen(me, state.stealing);
            return;
        }
        if (outcome == Outcome::failed || !run_with_stolen<may_pull>(arguments, pulls, state))
            return fail(arguments, entries, state.stealing);
    }
    admit_next_kernel();
    if (thread_index() != 0) return;
    release_word(me, state.stealing, false);
    tell_proxy(me, TRANSFER_EXITS);
    leave(me, TRANSFER_EXITS);
}

template <int room>
struct Launch {
    gpu_transfers head;
    gpu_transfer entries[room];
};

struct LongLaunch : Launch<2 * MAX_TRANSFERS> {
    gpu_pulls pulls;
};

// Both kernels use the bandwidth protocol. The second has shorter arguments, and so starts sooner.
COMM_KERNEL(send_recv_bandwidth_uint8, BLOCK_THREADS, LongLaunch) {
    run_block<true>(arguments.head, &arguments.pulls, arguments.entries);
}

COMM_KERNEL(send_recv_latency_uint8, BLOCK_THREADS, Launch<FEW_TRANSFERS>) {
    run_block<false>(arguments.head, nullptr, arguments.entries);
}
