// The direct algorithm's one-shot in the latency protocol, for one collective that has one piece
// for each channel: the same on the wire as in direct.cu, but with as few instructions and trips to
// memory between launch and exit as can be.
//
// A block is one channel. Its last warp does nothing but mind the links, from registers. Each other
// thread has a share in one send and one receive, with no barrier between: where a call is in
// place, the thread that writes an element is the one that has read it.
#include "fifo.cuh"
#include "launch.cuh"
#include "lines.cuh"

template <class Element>
DEVICE LineMove<Element> share_of(const gpu_one_shot &arguments, phase phase) {
    const gpu_rank &me = arguments.me;
    route place = direct_route(me.rank, me.nranks);
    Crew crew = {thread_index(), thread_count() - WARP_THREADS};
    int j = 0;
    if (phase.spread != SPREAD_NONE) {
        j = int(crew.thread >> arguments.spread_shift);
        crew.threads = 1 << arguments.spread_shift;
        crew.thread &= crew.threads - 1;
    }
    move move = direct_move(&arguments.work, &place, phase, block_index(), j);
    if (!phase.from) move.bytes = 0;
    return {arguments.work, me.rank, move, crew};
}

// The input is on its way while the links are being loaded. Its barriers pair with mind_links'.
template <class Element>
DEVICE bool move_data(const gpu_one_shot &arguments, const Slots &slots) {
    const gpu_rank &me = arguments.me;
    auto send = share_of<Element>(arguments, arguments.phases[0]);
    auto receive = share_of<Element>(arguments, arguments.phases[1]);
    await_previous_kernel();
    uint64_t to_send = send.first_input(), to_fold = receive.first_input();
    if (block_any(false)) return false;
    if (send.is_long_copy())
        send.template copy<4>(me, slots);
    else
        send.template make<0>(me, slots, to_send);
    if (receive.is_long_copy()) return !block_any(!receive.template copy<4>(me, slots));
    int sources = count_bits(receive.from);
    return !block_any(!(sources <= 2   ? receive.template make<2>(me, slots, to_fold)
                        : sources <= 4 ? receive.template make<4>(me, slots, to_fold)
                                       : receive.template make<8>(me, slots, to_fold)));
}

DEVICE bool mind_links(const gpu_one_shot &arguments, Slots &slots) {
    const gpu_rank &me = arguments.me;
    int peer = lane_index(), channel = block_index();
    uint32_t bit = port_bit(peer) & ~port_bit(me.rank);
    bool sends = arguments.phases[0].to & bit, receives = arguments.phases[1].from & bit;
    gpu_link *stored = &me.links[gpu_link_index(me.nranks, channel, peer, false)];
    gpu_link from = {}, to = {};
    await_previous_kernel();
    if (receives) from = stored[0];
    if (sends) to = stored[1];
    uint64_t sequence = claim(me, channel);
    slots.from[peer] = slot_of<true>(me, from);
    slots.to[peer] = slot_of<true>(me, to);
    bool going = true;
    if (warp_ballot(sequence == CLAIMED ||
                    (sends && !fifo_has_room(to.credit, to.slot, me.depth)))) {
        going = claim_holds(me, sequence);
        begin_collective(me, arguments.work, sequence + 1, going && channel == 0 && peer == 0);
        going = going && await_room(me, to, sends);
    }
    if (block_any(!going)) return false;

    sequence = warp_read(sequence, 0) + 1;
    fifo_header stamp = begin_collective(me, arguments.work, sequence, channel == 0 && peer == 0);
    if (sends) publish(to, stamp, 0);
    going = warp_wait(me, WAIT_COLLECTIVE, [&] {
        if (sends) to.credit = load_relaxed(to.end.credit); // so that the next launch need not ask
        return receives && !has_arrived<true>(me, from, stamp) ? peer : -1;
    });
    admit_next_kernel(); // the peers' blocks are running now, so nothing can crowd them out
    if (sends) store_counters(stored[1], to);
    if (block_any(!going)) return false;

    if (receives) {
        release(me, from);
        stored[0].slot = from.slot;
    }
    if (peer == 0) me.sequences[channel] = sequence;
    warp_barrier();
    if (peer == 0) leave(me, COLLECTIVE_EXITS);
    return true;
}

template <class Element>
DEVICE void run_one_shot(const gpu_one_shot &arguments) {
    BLOCK_SHARED Slots slots;
    bool minds = thread_index() >= thread_count() - WARP_THREADS;
    if (minds ? mind_links(arguments, slots) : move_data<Element>(arguments, slots)) return;
    leave_failed(arguments.me, COLLECTIVE_EXITS, [&] {
        poison(arguments.work.output, work_output_bytes(&arguments.work, arguments.me.rank));
    });
}

#define ONE_SHOT_KERNEL(type, Element)                                                             \
    KERNEL(one_shot_latency_##type, BLOCK_THREADS + WARP_THREADS, 1, gpu_one_shot) {               \
        run_one_shot<Element>(arguments);                                                          \
    }
FOR_EACH_TYPE(ONE_SHOT_KERNEL)
