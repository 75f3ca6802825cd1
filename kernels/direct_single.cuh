// The direct algorithm in the latency protocol, for a launch that holds a single collective. It
// sends the same as direct.cu, so each rank may choose either. It takes as few instructions and
// memory round trips as possible between launch and exit.
//
// A block is one channel. Its last warp is the control warp, which only handles the links and keeps
// them in registers. The other threads go through all phases of a piece with no barrier in between.
// That is safe for a call in place, since the thread that writes an element is the one that read
// it.
#pragma once

#include "fifo.cuh"
#include "launch.cuh"
#include "lines.cuh"

template <class Element, bool tiny>
DEVICE LineMove<Element> share_of(const gpu_direct_single &arguments, int index, uint32_t piece) {
    const gpu_rank &me = arguments.me;
    phase phase = arguments.phases[index];
    route place = direct_route(me.rank, me.nranks);
    ThreadGroup group = {thread_index(), thread_count() - WARP_THREADS};
    int j = 0;
    if (phase.spread != SPREAD_NONE) {
        j = int(group.thread / WARP_THREADS * arguments.spread_reciprocal >> 16);
        group = {group.thread - j * arguments.spread_threads, arguments.spread_threads};
    }
    move move = direct_phase_move(&arguments.work, &place, phase, piece, j);
    if (!phase.from) move.bytes = 0;
    return {arguments.work, me.rank, move, group, tiny ? 1 : lines_for_each(move, group)};
}

// A lane of the control warp, with its two links to one peer. Each link carries up to two slots for
// a piece. A `tiny` work is a one-shot with one piece on each channel.
template <bool tiny>
struct PeerLinks {
    const gpu_direct_single &arguments;
    const gpu_rank &me;
    int peer, channel;
    bool sends_first, sends_second, receives_first, receives_second;
    gpu_link from, to;
    uint64_t sequence;
    uint32_t tag = 0; // see merging.h

    DEVICE explicit PeerLinks(const gpu_direct_single &launch)
        : arguments(launch), me(launch.me), peer(lane_index()), channel(block_index()), from(),
          to() {
        uint32_t bit = port_bit(peer) & ~port_bit(me.rank);
        sends_first = arguments.phases[0].to & bit;
        sends_second = !tiny && (arguments.phases[1].to & bit);
        receives_first = arguments.phases[1].from & bit;
        receives_second = !tiny && (arguments.phases[2].from & bit);
    }

    DEVICE bool is_two_shot() const { return !tiny && direct_is_two_shot(&arguments.work); }

    // In a two-shot all-reduce, the data serves as credits. A peer's first lines show that it has
    // finished with all earlier slots, and its results show that it has read this rank's first.
    DEVICE bool has_implied_credits() const {
        return is_two_shot() && arguments.work.kind == KIND_ALL_REDUCE;
    }

    DEVICE bool sends() const { return sends_first || sends_second; }
    DEVICE bool receives() const { return receives_first || receives_second; }

    DEVICE fifo_header begin() const {
        return fifo_add_tag(begin_collective(me, arguments.work, warp_read(sequence, 0) + 1,
                                             channel == 0 && peer == 0),
                            tag);
    }

    // Points the block at its slots, and waits until all that it will write are free.
    DEVICE bool prepare(Slots *slots) {
        slots[0].to[peer] = slot_of<true>(to);
        slots[1].from[peer] = slot_of<true>(from);
        if (is_two_shot()) {
            slots[1].to[peer] = slot_of<true>(link_after(to, sends_first));
            slots[2].from[peer] = slot_of<true>(link_after(from, receives_first));
        }
        gpu_link last = link_after(to, sends_first && sends_second && !has_implied_credits());
        if (!warp_ballot(sequence == CLAIMED || (sends() && !knows_of_room(last)))) return true;
        if (!claim_holds(me, sequence)) return false;
        begin();
        return await_room(me, last, sends());
    }

    DEVICE bool await_header(bool expected, const gpu_link &link, fifo_header stamp) {
        return warp_wait(me, WAIT_COLLECTIVE, [&] {
            if (sends()) to.credit = load_credit<true>(to); // This spares the next piece a load.
            return expected && !has_arrived<true>(me, link, stamp) ? peer : -1;
        });
    }

    // A second header goes out only after the first ones have matched. The next kernel may start
    // once the peers' blocks are known to run, since it cannot take their multiprocessors then.
    DEVICE bool exchange_headers(bool is_last) {
        fifo_header stamp = begin();
        if (sends_first) publish(to, stamp, 0);
        bool going = await_header(receives_first, from, stamp);
        if (going && is_two_shot()) {
            if (is_last && has_implied_credits()) admit_next_kernel();
            if (sends_second) publish(to, stamp, 0);
            going = await_header(receives_second, link_after(from, receives_first), stamp);
        }
        if (is_last) admit_next_kernel();
        return going;
    }

    DEVICE bool run(Slots *slots) {
        gpu_link *stored = &me.links[gpu_link_index(me.nranks, channel, peer, false)];
        await_previous_kernel();
        // The claim comes first. Otherwise the compiler makes it wait for the loads of the links,
        // which costs a second round trip to memory.
        sequence = claim(me, channel);
        if (receives()) from = stored[0];
        if (sends()) to = stored[1];
        // In a two-shot the peer may need both slots, and the previous kernel may still owe it a
        // credit.
        if (is_two_shot() && !warp_ballot(sequence == CLAIMED) && receives()) give_credit(from);
        FOR_ROLLED (uint32_t left = arguments.work.pieces - channel;;
                    left -= arguments.work.channels) {
            if (block_any(!prepare(slots))) return false;
            bool is_last = tiny || left <= arguments.work.channels;
            bool going = exchange_headers(is_last);
            if (has_implied_credits() && !is_wiped(to.slot - 2) && to.credit < to.slot - 1)
                to.credit = to.slot - 1;
            if (sends()) store_counters(stored[1], to);
            if (block_any(!going)) return false;
            if (receives_first) release(from);
            if (receives_second) release(from);
            if (is_last) break;
        }
        if (receives()) stored[0].slot = from.slot;
        if (peer == 0) me.sequences[channel] = sequence + !arguments.is_gate;
        warp_barrier();
        if (peer == 0) leave(me, COLLECTIVE_EXITS);
        return true;
    }
};

// The two barriers of move_piece(piece) pair with those of PeerLinks.
template <bool tiny, class MovePiece>
DEVICE bool move_each_piece(const work &work, MovePiece move_piece) {
    uint32_t piece = block_index();
    bool going;
    do going = move_piece(piece);
    while (!tiny && going && (piece += work.channels) < uint32_t(work.pieces));
    return going;
}

// The body of a kernel, in which move_pieces(slots) calls move_each_piece.
template <bool tiny, class MovePieces, class Poison>
DEVICE void run_direct_single(const gpu_direct_single &arguments, MovePieces move_pieces,
                              Poison poison_outputs) {
    BLOCK_SHARED Slots slots[MAX_PHASES];
    if (thread_index() >= thread_count() - WARP_THREADS) {
        PeerLinks<tiny> links(arguments);
        if (links.run(slots)) return;
        if (links.channel == 0 && links.peer == 0)
            note_failure(arguments.me.status, arguments.me.journal, links.sequence, 0);
    } else if (move_pieces(slots)) {
        return;
    }
    leave_failed(arguments.me, COLLECTIVE_EXITS, [&] {
        note_failure_elsewhere(arguments.me, 1);
        poison_outputs();
    });
}

// The same for a collective whose only output is the work's.
template <bool tiny, class MovePiece>
DEVICE void run_direct_single(const gpu_direct_single &arguments, MovePiece move_piece) {
    run_direct_single<tiny>(
        arguments,
        [&](const Slots *slots) {
            return move_each_piece<tiny>(arguments.work,
                                         [&](uint32_t piece) { return move_piece(slots, piece); });
        },
        [&] { poison_output(arguments.me, arguments.work); });
}
