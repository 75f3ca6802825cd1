// The direct algorithm in the latency protocol, for a collective that has a launch to itself: the
// same on the wire as in direct.cu, but with as few instructions and trips to memory between launch
// and exit as can be.
//
// A block is one channel. Its last warp does nothing but mind the links, from registers. The other
// threads go through all phases of a piece with no barrier between: where a call is in place, the
// thread that writes an element is the one that has read it.
#pragma once

#include "fifo.cuh"
#include "launch.cuh"
#include "lines.cuh"

template <class Element, bool tiny>
DEVICE LineMove<Element> share_of(const gpu_lone_direct &arguments, int index, uint32_t piece) {
    const gpu_rank &me = arguments.me;
    phase phase = arguments.phases[index];
    route place = direct_route(me.rank, me.nranks);
    Crew crew = {thread_index(), thread_count() - WARP_THREADS};
    int j = 0;
    if (phase.spread != SPREAD_NONE) {
        j = int(crew.thread / WARP_THREADS * arguments.spread_reciprocal >> 16);
        crew = {crew.thread - j * arguments.spread_threads, arguments.spread_threads};
    }
    move move = direct_move(&arguments.work, &place, phase, piece, j);
    if (!phase.from) move.bytes = 0;
    return {arguments.work, me.rank, move, crew, tiny ? 1 : lines_for_each(move, crew)};
}

// A lane of the last warp, and the two links with its peer. Each carries up to two slots a piece.
// A `tiny` work is a one-shot of one piece.
template <bool tiny>
struct PeerLinks {
    const gpu_lone_direct &arguments;
    const gpu_rank &me;
    int peer, channel;
    bool sends_first, sends_second, receives_first, receives_second;
    gpu_link from, to;
    uint64_t sequence;

    DEVICE explicit PeerLinks(const gpu_lone_direct &launch)
        : arguments(launch), me(launch.me), peer(lane_index()), channel(block_index()), from(),
          to() {
        uint32_t bit = port_bit(peer) & ~port_bit(me.rank);
        sends_first = arguments.phases[0].to & bit;
        sends_second = !tiny && (arguments.phases[1].to & bit);
        receives_first = arguments.phases[1].from & bit;
        receives_second = !tiny && (arguments.phases[2].from & bit);
    }

    DEVICE bool is_two_shot() const { return !tiny && arguments.work.pattern == PATTERN_TWO_SHOT; }
    DEVICE bool sends() const { return sends_first || sends_second; }
    DEVICE bool receives() const { return receives_first || receives_second; }

    DEVICE fifo_header begin() const {
        return begin_collective(me, arguments.work, warp_read(sequence, 0) + 1,
                                channel == 0 && peer == 0);
    }

    // Gives the block its slots, once all of them are free.
    DEVICE bool prepare(Slots *slots) {
        slots[0].to[peer] = slot_of<true>(to);
        slots[1].from[peer] = slot_of<true>(from);
        if (is_two_shot()) {
            slots[1].to[peer] = slot_of<true>(link_after(to, sends_first));
            slots[2].from[peer] = slot_of<true>(link_after(from, receives_first));
        }
        gpu_link last = link_after(to, sends_first && sends_second);
        if (!warp_ballot(sequence == CLAIMED || (sends() && !knows_of_room(last)))) return true;
        if (!claim_holds(me, sequence)) return false;
        begin();
        return await_room(me, last, sends());
    }

    DEVICE bool await_header(bool expected, const gpu_link &link, fifo_header stamp) {
        return warp_wait(me, WAIT_COLLECTIVE, [&] {
            if (sends()) to.credit = load_credit<true>(to); // so that the next piece need not ask
            return expected && !has_arrived<true>(me, link, stamp) ? peer : -1;
        });
    }

    // A second header goes out only after the first ones have matched.
    DEVICE bool exchange_headers() {
        fifo_header stamp = begin();
        if (sends_first) publish(to, stamp, 0);
        if (!await_header(receives_first, from, stamp)) return false;
        if (!is_two_shot()) return true;
        if (sends_second) publish(to, stamp, 0);
        return await_header(receives_second, link_after(from, receives_first), stamp);
    }

    DEVICE bool run(Slots *slots) {
        gpu_link *stored = &me.links[gpu_link_index(me.nranks, channel, peer, false)];
        await_previous_kernel();
        // First, or the compiler has it wait for the links: a second trip to memory.
        sequence = claim(me, channel);
        if (receives()) from = stored[0];
        if (sends()) to = stored[1];
        // The peer needs both slots, and the last kernel may still owe it one.
        if (is_two_shot() && !warp_ballot(sequence == CLAIMED) && receives()) give_credit(from);
        FOR_ROLLED (uint32_t left = arguments.work.pieces - channel;;
                    left -= arguments.work.channels) {
            if (block_any(!prepare(slots))) return false;
            bool going = exchange_headers(), is_last = tiny || left <= arguments.work.channels;
            // The peers' blocks are running now, so nothing can crowd them out.
            if (is_last) admit_next_kernel();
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

// The body of a kernel. The two barriers of move_piece(slots, piece) pair with those of PeerLinks.
template <bool tiny, class MovePiece>
DEVICE void run_lone_direct(const gpu_lone_direct &arguments, MovePiece move_piece) {
    BLOCK_SHARED Slots slots[MAX_PHASES];
    const work &work = arguments.work;
    uint32_t piece = block_index();
    if (thread_index() >= thread_count() - WARP_THREADS) {
        PeerLinks<tiny> links(arguments);
        if (links.run(slots)) return;
        if (links.channel == 0 && links.peer == 0)
            note_failure(arguments.me.status, arguments.me.journal, links.sequence, 0);
    } else {
        bool going;
        do going = move_piece(slots, piece);
        while (!tiny && going && (piece += work.channels) < uint32_t(work.pieces));
        if (going) return;
    }
    leave_failed(arguments.me, COLLECTIVE_EXITS, [&] {
        note_failure_elsewhere(arguments.me, 1);
        poison_output(arguments.me, work);
    });
}
