// Sends and receives. One team of each block sends and the other receives, each on its channel of
// every transfer. A team never waits for one link while another is ready, so the transfers of a
// launch progress together in whatever order the peers come.
#include "adoption.cuh"
#include "bulk.cuh"
#include "fifo.cuh"
#include "team.cuh"

static_assert(int{MAX_TRANSFERS} == WARP_THREADS, "a lane for each transfer");

struct Copy {
    Ends ends;
    uint32_t bytes;
};

struct TransferState {
    gpu_link links[MAX_TRANSFERS]; // by first_alike
    Copy copies[MAX_TRANSFERS];
    gpu_transfer entries[MAX_TRANSFERS];
    uint32_t copy_count;
};

struct BlockState {
    TransferState teams[2];
    Adoption adoption;
};

// Whether the transfer that is `entry` in its direction has moved the bytes from `start` to `end`.
// Its cut may be another than the caller's, and its channels run in other blocks.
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

// A lane of the warp that minds the links, and its transfer. In a `plain` launch no link leaves the
// host and no transfer waits for another; code without those cases takes a twentieth less time.
template <bool plain>
struct Minder {
    const gpu_rank &me;
    const gpu_transfer &entry;
    gpu_link &link;
    bool sending, listed;
    uint64_t *passed;
    const gpu_transfer *opposites; // the entries of the other direction

    // In the share that the lane has turned to.
    uint64_t start; // of the next piece
    bool unfinished, keeps_link;
    gpu_link *stored;

    // Once the team's entries are in shared memory.
    DEVICE Minder(const gpu_transfers &arguments, TransferState *teams)
        : me(arguments.me), entry(teams[Team::index()].entries[lane_index()]),
          link(teams[Team::index()].links[entry.first_alike]), sending(Team::index() == 0),
          listed(Team::minds_links() && lane_index() < arguments.counts[sending]),
          passed(arguments.passed), opposites(teams[1 - Team::index()].entries) {
        turn_to(int(block_index()));
    }

    // A block's share is one channel of each transfer, or none.
    DEVICE void turn_to(int share) {
        int channel = wrap(share - entry.first_block, block_count());
        start = plain ? uint64_t(channel) * entry.transfer.piece_bytes
                      : transfer_first_start(&entry.transfer, channel);
        unfinished = listed && channel < entry.transfer.channels;
        keeps_link = listed && entry.first_alike == lane_index() && !is_local() &&
                     channel < entry.widest_alike;
        stored = &me.links[gpu_link_index(me.nranks, me.channels + channel, entry.transfer.peer,
                                          sending)];
    }

    DEVICE wait_kind kind_of_wait() const { return sending ? WAIT_SEND : WAIT_RECEIVE; }
    DEVICE bool is_local() const { return entry.transfer.peer == me.rank; }
    DEVICE fifo_header stamp() const {
        return fifo_stamp(transfer_signature(&entry.transfer), 0, 0);
    }

    // The caller's buffer is port 0, and the slot port 1.
    DEVICE Copy copy() const {
        const transfer &transfer = entry.transfer;
        Ends ends = {transfer.input + start, transfer.output + start, 1, 1, 0, 1};
        if (!is_local() && sending) ends = {ends.source, payload_of<!plain>(link), 1, 2, 0, 1};
        if (!sending) ends = {payload_of<!plain>(link), ends.target, 2, 1, 0, 1};
        return {ends, piece_length(start, transfer.bytes, transfer.piece_bytes)};
    }

    DEVICE bool may_use_buffer() const {
        const transfer &own = entry.transfer;
        return plain || own.after < 0 || start >= own.bytes ||
               has_passed(passed, opposites[own.after].transfer, own.after, start,
                          start + piece_length(start, own.bytes, own.piece_bytes));
    }

    DEVICE bool is_next_on_link(uint32_t unfinished_lanes) const {
        uint32_t alike_before = (port_bit(lane_index()) - 1) & ~(port_bit(entry.first_alike) - 1);
        return unfinished && !(unfinished_lanes & alike_before);
    }

    DEVICE uint32_t ready_lanes(bool next_on_link) const {
        return warp_ballot(
            next_on_link && may_use_buffer() &&
            (is_local() ||
             (sending ? has_room(link) : has_arrived<false, !plain>(me, link, stamp()))));
    }

    // Finds the lanes that can move a piece: none if all are finished. False after an abort, and
    // when it is time to adopt.
    DEVICE bool await_some(uint32_t &ready, Adoption &adoption) const {
        uint32_t unfinished_lanes = warp_ballot(unfinished);
        bool next_on_link = is_next_on_link(unfinished_lanes);
        warp_wait(
            me, kind_of_wait(),
            [&] {
                ready = ready_lanes(next_on_link);
                return next_on_link && !ready ? entry.transfer.peer : -1;
            },
            [&](uint64_t since_ns) { return should_adopt(block_words(me), &adoption, since_ns); });
        return ready || !unfinished_lanes;
    }

    DEVICE void hand_on() {
        const transfer &transfer = entry.transfer;
        if (!is_local() && sending)
            publish(link, stamp(), piece_length(start, transfer.bytes, transfer.piece_bytes));
        if (!is_local() && !sending) link.slot++;
        if (!plain && passed) note_passed(passed, transfer, start);
        start +=
            uint64_t(plain ? transfer.channels : transfer_width(&transfer)) * transfer.piece_bytes;
        unfinished = transfer_has_piece(&transfer, start);
    }
};

// False if `await_some` is, which works as the minder's does.
template <bool plain, class AwaitSome>
DEVICE bool run_transfers(Minder<plain> &minder, TransferState &state, AwaitSome await_some) {
    for (;;) {
        uint32_t ready = 0, lane = port_bit(lane_index());
        bool going = true;
        if (Team::minds_links()) {
            going = await_some(ready);
            if (ready & lane) state.copies[count_bits(ready & (lane - 1))] = minder.copy();
            state.copy_count = count_bits(ready);
        }
        if (Team::any(!going)) return false;
        if (state.copy_count == 0) return true;
        Team::share(state.copy_count, [&](int j, Crew crew) {
            copy_bulk<uint8_t>(state.copies[j].ends, state.copies[j].bytes, crew);
        });
        Team::any(false);
        if (Team::minds_links()) {
            if (!plain && minder.sending && ready & lane && !minder.is_local())
                write_label(minder.link, minder.stamp());
            if (minder.sending) fence_release();
            if (ready & lane) minder.hand_on();
            // The last credits can wait for the next kernel, and then need no fence.
            if (!minder.sending && warp_ballot(minder.unfinished)) {
                fence_release();
                if (ready & lane) give_credit(minder.link);
            }
            warp_barrier();
        }
    }
}

// ---- The shares of several blocks in one ----

constexpr uint64_t FINISHED = ~0ULL;

template <bool plain>
DEVICE void park(const Minder<plain> &minder, gpu_parked_share &parked) {
    parked.starts[minder.sending][lane_index()] = minder.unfinished ? minder.start : FINISHED;
    if (minder.keeps_link) *minder.stored = minder.link;
}

// For the whole warp, once it has parked the share in hand.
DEVICE void resume(Minder<false> &minder, const gpu_parked_share *parked, int share) {
    minder.turn_to(share);
    minder.start = parked[share].starts[minder.sending][lane_index()];
    minder.unfinished = minder.start != FINISHED;
    if (minder.keeps_link) minder.link = *minder.stored;
    warp_barrier();
}

// As Minder::await_some, but goes round the block's shares for one that can move.
DEVICE bool await_any_share(Minder<false> &minder, gpu_parked_share *parked, int &share,
                            uint32_t &ready) {
    return warp_wait(minder.me, minder.kind_of_wait(), [&] {
        int peer = -1, first = share;
        do {
            ready = minder.ready_lanes(minder.is_next_on_link(warp_ballot(minder.unfinished)));
            if (ready) return -1;
            if (minder.unfinished) peer = minder.entry.transfer.peer;
            warp_barrier();
            park(minder, parked[share]);
            share = parked[share].next;
            resume(minder, parked, share);
        } while (share != first);
        return peer;
    });
}

// For the whole block, whose own share is parked. False after an abort.
DEVICE bool run_with_adopted(const gpu_transfers &arguments, BlockState &state) {
    gpu_parked_share *parked = arguments.parked;
    int own = int(block_index()), share = own;
    if (thread_index() == 0) {
        int newest = own;
        FOR_ROLLED (int block = 0; block < int(block_count()); block++) {
            if (!adopt(arguments.me, state.adoption, block)) continue;
            parked[block].next = newest;
            newest = block;
        }
        parked[own].next = newest;
    }
    block_any(false);
    Minder<false> minder(arguments, state.teams);
    if (Team::minds_links()) {
        while ((share = parked[share].next) != own) {
            minder.turn_to(share);
            if (minder.keeps_link) minder.link = *minder.stored;
            if (minder.keeps_link && !minder.sending) give_credit(minder.link);
            park(minder, parked[share]);
        }
        resume(minder, parked, own);
    }
    return !block_any(!run_transfers(minder, state.teams[Team::index()], [&](uint32_t &ready) {
        return await_any_share(minder, parked, share, ready);
    }));
}

// ---- A block from start to end ----

enum class Outcome { finished, parked, adopted, failed };

template <bool plain>
DEVICE Outcome run_own_share(const gpu_transfers &arguments, const gpu_transfer *entries,
                             BlockState &state) {
    const gpu_rank &me = arguments.me;
    bool sending = Team::index() == 0, minds = Team::minds_links();
    TransferState &team = state.teams[Team::index()];
    // Arguments are slow to read where each lane wants a different one.
    bool listed = minds && lane_index() < arguments.counts[sending];
    if (minds)
        team.entries[lane_index()] =
            entries[listed ? (sending ? arguments.counts[0] : 0) + lane_index() : 0];
    block_any(false);
    Minder<plain> minder(arguments, state.teams);

    await_previous_kernel();
    uint64_t word = minds && sending ? claim(me, me.channels + block_index()) : 0;
    if (minder.keeps_link) minder.link = *minder.stored;
    if (minds && sending && lane_index() == 0) {
        state.adoption.found = word;
        state.adoption.is_begun = false;
    }
    if (!sending)
        count_for_absent_blocks(me, arguments.block_limit, {Team::thread(), Team::threads()});
    if (block_any(!is_free(word))) {
        if (minds && sending) claim_holds(me, word);
        return block_any(is_adopted(word)) ? Outcome::adopted : Outcome::failed;
    }
    if (minder.keeps_link && !sending) give_credit(minder.link);
    bool going = run_transfers(
        minder, team, [&](uint32_t &ready) { return minder.await_some(ready, state.adoption); });
    if (minder.keeps_link) *minder.stored = minder.link;
    if (!block_any(!going)) return Outcome::finished;
    if (!state.adoption.is_begun) return Outcome::failed;
    if (minds) park(minder, arguments.parked[block_index()]);
    return Outcome::parked;
}

DEVICE void fail(const gpu_transfers &arguments, const gpu_transfer *entries,
                 const Adoption &adoption) {
    const gpu_rank &me = arguments.me;
    if (thread_index() == 0) {
        FOR_ROLLED (int block = 0; block < int(block_count()); block++) adopt(me, adoption, block);
        if (adoption.found != CLAIMED) release_word(me, adoption, true);
    }
    leave_failed(me, TRANSFER_EXITS, [&] {
        for (int i = 0; i < arguments.counts[0] + arguments.counts[1]; i++) {
            const transfer &transfer = entries[i].transfer;
            if (transfer_is_poisoned(&transfer)) poison(transfer.output, transfer.bytes);
        }
    });
}

DEVICE void run_block(const gpu_transfers &arguments, const gpu_transfer *entries) {
    BLOCK_SHARED BlockState state;
    const gpu_rank &me = arguments.me;
    Outcome outcome = !me.has_proxy && !arguments.passed
                          ? run_own_share<true>(arguments, entries, state)
                          : run_own_share<false>(arguments, entries, state);
    if (__builtin_expect(outcome != Outcome::finished, false)) {
        if (outcome == Outcome::adopted) {
            if (thread_index() == 0) leave_adopted(me, state.adoption);
            return;
        }
        if (outcome == Outcome::failed || !run_with_adopted(arguments, state))
            return fail(arguments, entries, state.adoption);
    }
    admit_next_kernel();
    if (thread_index() != 0) return;
    release_word(me, state.adoption, false);
    tell_proxy(me, TRANSFER_EXITS);
    leave(me, TRANSFER_EXITS);
}

template <int room>
struct Launch {
    gpu_transfers head;
    gpu_transfer entries[room];
};

// Both use the bandwidth protocol. The second starts sooner.
COMM_KERNEL(send_recv_bandwidth_uint8, BLOCK_THREADS, Launch<2 * MAX_TRANSFERS>) {
    run_block(arguments.head, arguments.entries);
}

COMM_KERNEL(send_recv_latency_uint8, BLOCK_THREADS, Launch<FEW_TRANSFERS>) {
    run_block(arguments.head, arguments.entries);
}
