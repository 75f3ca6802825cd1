// The direct algorithm's one-shot in the latency protocol, for one small collective: the same on
// the wire as in direct.cu, with as few instructions between launch and exit as can be.
//
// A block is one channel. Its last warp does nothing but mind the links, from registers. The other
// threads send and then receive with no barrier between: where a call is in place, the thread that
// writes an element is the one that has read it.
#include "fifo.cuh"
#include "launch.cuh"
#include "lines.cuh"

template <class Element, int width>
DEVICE bool make_moves(const gpu_one_shot &arguments, const Slots &slots, phase phase,
                       uint64_t piece) {
    if (!phase.from) return true;
    const gpu_rank &me = arguments.me;
    route place = {me.rank, me.nranks, 0, {}, nullptr};
    Crew crew = {thread_index(), thread_count() - WARP_THREADS};
    uint32_t j = 0, moves = 1, crews = 1;
    if (phase.spread != SPREAD_NONE) {
        moves = me.nranks - 1;
        crews = crew.threads >> arguments.spread_shift;
        j = crew.thread >> arguments.spread_shift;
        crew.threads = 1 << arguments.spread_shift;
        crew.thread &= crew.threads - 1;
    }
    NOT_UNROLLED for (; j < moves; j += crews) {
        move move = direct_move(&arguments.work, &place, phase, piece, int(j));
        if (!move_lines<Element, width>(me, slots, me.rank, arguments.work, move, crew))
            return false;
    }
    return true;
}

// Each pass has the same two barriers as mind_links.
template <class Element>
DEVICE bool move_data(const gpu_one_shot &arguments, const Slots &slots) {
    const work &work = arguments.work;
    prefetch(work.input + block_index() * work.piece_bytes + thread_index() * LINE_PAYLOAD_BYTES);
    NOT_UNROLLED for (uint64_t piece = block_index(); piece < work.pieces; piece += work.channels) {
        if (block_any(false)) return false;
        make_moves<Element, 0>(arguments, slots, arguments.phases[0], piece);
        if (piece + work.channels >= work.pieces) admit_next_kernel();
        if (block_any(!make_moves<Element, 4>(arguments, slots, arguments.phases[1], piece)))
            return false;
    }
    return true;
}

DEVICE bool mind_links(const gpu_one_shot &arguments, Slots &slots) {
    const gpu_rank &me = arguments.me;
    const work &work = arguments.work;
    int peer = lane_index(), channel = block_index();
    uint32_t bit = port_bit(peer) & ~port_bit(me.rank);
    bool sends = arguments.phases[0].to & bit, receives = arguments.phases[1].from & bit;
    gpu_link *stored_from = &me.links[gpu_link_index(me.nranks, channel, peer, false)];
    gpu_link *stored_to = &me.links[gpu_link_index(me.nranks, channel, peer, true)];
    gpu_link from = {}, to = {};
    if (receives) from = *stored_from;
    if (sends) to = *stored_to;
    uint64_t sequence = warp_read(claim(me, channel), 0);
    if (!claim_holds(me, sequence)) return !block_any(true);
    fifo_header stamp = begin_collective(me, work, ++sequence, channel == 0 && peer == 0);

    NOT_UNROLLED for (uint64_t piece = channel; piece < work.pieces; piece += work.channels) {
        slots.from[peer] = slot_of<true>(me, from);
        slots.to[peer] = slot_of<true>(me, to);
        bool going =
            warp_wait(me, WAIT_COLLECTIVE, [&] { return sends && !has_room(to) ? peer : -1; });
        if (block_any(!going)) return false;
        if (sends) {
            publish(to, stamp, 0);
            to.credit = load_relaxed(to.end.credit); // so that the next send need not ask
        }
        bool awaits = receives;
        going = warp_wait(me, WAIT_COLLECTIVE, [&] {
            awaits = awaits && !has_arrived<true>(me, from, stamp);
            return awaits ? peer : -1;
        });
        if (piece + work.channels >= work.pieces) admit_next_kernel();
        if (block_any(!going)) return false;
        if (receives) release_and_wipe(me, from);
    }

    if (receives) stored_from->slot = from.slot;
    if (sends) {
        stored_to->slot = to.slot;
        stored_to->credit = to.credit;
    }
    if (peer == 0) me.sequences[channel] = sequence;
    warp_barrier();
    if (peer == 0) leave(me, COLLECTIVE_EXITS);
    return true;
}

template <class Element>
DEVICE void run_one_shot(const gpu_one_shot &arguments) {
    BLOCK_SHARED Slots slots;
    await_previous_kernel();
    bool minds = thread_index() >= thread_count() - WARP_THREADS;
    if (minds ? mind_links(arguments, slots) : move_data<Element>(arguments, slots)) return;
    leave_failed(arguments.me, COLLECTIVE_EXITS, [&] {
        poison(arguments.work.output, work_output_bytes(&arguments.work, arguments.me.rank));
    });
}

#define ONE_SHOT_KERNEL(type, Element)                                                             \
    KERNEL(one_shot_latency_##type, BLOCK_THREADS + WARP_THREADS, 2, gpu_one_shot) {               \
        run_one_shot<Element>(arguments);                                                          \
    }
FOR_EACH_TYPE(ONE_SHOT_KERNEL)
