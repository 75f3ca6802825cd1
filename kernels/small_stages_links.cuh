// The control warp of small_stages.cu. Its first lanes have the links to the host's ranks, by rail,
// and the next those to the rail's ranks, by host. It keeps them in registers.
//
// A network link carries one slot, and a link within the host up to two. The first is that of the
// scatter, and the second that of the gather. But an all-gather has two gathers, first of the own
// host's chunk and then of the others, and a reduce-scatter has two scatters, in the other order.
#pragma once

#include "engine/gpu/small_stages_arguments.h"
#include "launch.cuh"
#include "network_lines.cuh"

enum SlotSet { FIRST_SLOTS, SECOND_SLOTS, NETWORK_SLOTS, SLOT_SETS };

struct StageLinks {
    const gpu_small_stages &arguments;
    const gpu_rank &me;
    const work &operation;
    int index; // the peer's rail, or its host
    bool is_network, only_gathers, only_scatters;
    bool sends_first, sends_second, receives_first, receives_second; // within the host
    bool sends_out, receives_in;                                     // over the network
    gpu_link from = {}, to = {};
    uint64_t sequence = 0;
    fifo_header stamp = {};

    DEVICE explicit StageLinks(const gpu_small_stages &launch)
        : arguments(launch), me(launch.me), operation(launch.work),
          index(lane_index() % SMALL_STAGES_WIDTH), is_network(lane_index() >= SMALL_STAGES_WIDTH),
          only_gathers(operation.kind == KIND_ALL_GATHER),
          only_scatters(operation.kind == KIND_REDUCE_SCATTER) {
        uint32_t rail = port_bit(lane_index()) & ~port_bit(arguments.rail),
                 host = port_bit(lane_index()) >> SMALL_STAGES_WIDTH;
        sends_first = rail & (only_gathers ? arguments.targets : arguments.scatter_to);
        receives_first = rail & (only_gathers ? arguments.gather_from : arguments.sources);
        sends_second = rail & (only_scatters ? arguments.scatter_to : arguments.targets);
        receives_second = rail & (only_scatters ? arguments.sources : arguments.gather_from);
        sends_out = host & arguments.network_to;
        receives_in = host & arguments.network_from;
    }

    DEVICE bool sends() const { return sends_first || sends_second || sends_out; }
    DEVICE bool receives() const { return receives_first || receives_second || receives_in; }

    DEVICE void point_at_slots(Slots *slots) const {
        if (!is_network) {
            slots[FIRST_SLOTS].to[index] = slot_of<true>(to);
            slots[FIRST_SLOTS].from[index] = slot_of<true>(from);
            slots[SECOND_SLOTS].to[index] = slot_of<true>(link_after(to, sends_first));
            slots[SECOND_SLOTS].from[index] = slot_of<true>(link_after(from, receives_first));
        } else if (lane_index() < 2 * SMALL_STAGES_WIDTH) {
            slots[NETWORK_SLOTS].to[index] = slot_of<false>(to);
            slots[NETWORK_SLOTS].from[index] = slot_of<false>(from);
        }
    }

    // Waits until all slots that the block will write are free.
    DEVICE bool prepare(Slots *slots) {
        if (!claim_holds(me, sequence)) return false;
        // The peer may need both slots, and the previous kernel may still owe it a credit.
        if (receives_first && receives_second) give_credit(from);
        auto is_full = [&] {
            return sends() && !knows_of_room(link_after(to, sends_first && sends_second));
        };
        if (is_full()) to.credit = load_credit<true>(to);
        point_at_slots(slots);
        stamp = begin_collective(me, operation, warp_read(sequence, 0) + 1,
                                 block_index() == 0 && lane_index() == 0);
        bool going = warp_wait(me, WAIT_COLLECTIVE, [&] {
            if (is_full()) to.credit = load_credit<true>(to);
            return is_full() ? to.peer : -1;
        });
        if (going && operation.line_class) prepare_slot(to, sends_out, operation.line_class);
        return going;
    }

    template <bool latency = true>
    DEVICE bool await_header(bool expected, const gpu_link &link) const {
        return warp_wait(me, WAIT_COLLECTIVE, [&] {
            if (expected) expected = !has_arrived<latency>(me, link, stamp);
            return expected ? link.peer : -1;
        });
    }

    // Nothing goes to another host before the headers of its sources have matched.
    DEVICE bool exchange_first_headers() {
        if (sends_first) publish(to, stamp, 0);
        if (sends_second && only_scatters) publish(to, stamp, 0);
        if (sends_out) write_label(to, stamp);
        return await_header(receives_first && !only_gathers, from);
    }

    DEVICE void send_out() {
        uint32_t bytes = work_move(&operation, 0, block_index(), 0, 0).bytes;
        bytes = (bytes + LINE_PAYLOAD_BYTES - 1) / LINE_PAYLOAD_BYTES * uint32_t(sizeof(Words));
        if (to.sends_zeros) bytes = wiped_bytes(to, operation.line_class);
        fence_release();
        if (!sends_out) return;
        publish(to, stamp, bytes);
        count_clean_slot(to, operation.line_class);
    }

    // Lets the block go on to the second half of its work, and sends what the first has written. A
    // host that only sends need not keep the block, or its other ranks, waiting for the fence.
    DEVICE bool cross_network(bool polls) {
        if (!arguments.network_from) {
            if (sends_second) publish(to, stamp, 0);
            block_any(false);
        }
        if (arguments.network_to) send_out();
        return !arguments.network_from ||
               !block_any(!await_header<false>(receives_in && !polls, from));
    }

    // The next kernel may start once all blocks that this one depends on are known to run.
    DEVICE bool exchange_last_headers(bool polls) {
        if (operation.has_chunks && !await_header(only_gathers ? receives_first : receives_second,
                                                  link_after(from, only_scatters)))
            return false;
        if (!await_label(me, from, polls, stamp)) return false;
        if (sends_second && !only_scatters && arguments.network_from) publish(to, stamp, 0);
        if (only_scatters || operation.kind == KIND_ALL_REDUCE) admit_next_kernel();
        if (lane_index() == 0) tell_proxy(me, COLLECTIVE_EXITS);
        if (!await_header(receives_second && !only_scatters, link_after(from, receives_first)))
            return false;
        admit_next_kernel();
        return true;
    }

    DEVICE void release_slots() {
        if (receives_first || receives_in) finish_slot(from);
        if (receives_second) finish_slot(from);
        give_credit(from);
        count_clean_slot(from, operation.line_class);
    }

    // Its four barriers pair with those of move_piece. It returns false after an abort.
    DEVICE bool run(Slots *slots) {
        gpu_link *stored = &me.links[gpu_link_index(me.nranks, block_index(),
                                                    arguments.peers[is_network][index], false)];
        await_previous_kernel();
        sequence = claim(me, block_index()); // It comes first, as in direct_single.cuh.
        if (receives()) from = stored[0];
        if (sends()) to = stored[1];
        if (block_any(!prepare(slots)) || block_any(!exchange_first_headers())) return false;

        bool polls = receives_in && is_polled(from, operation.line_class);
        if (!cross_network(polls)) return false;

        // This credit is in host memory. Reading it now spares the next kernel a wait.
        if (sends_out && !knows_of_room(to)) to.credit = load_credit<true>(to);
        bool going = exchange_last_headers(polls);
        if (sends()) store_link(stored[1], to);
        if (block_any(!going)) return false;
        if (receives()) {
            release_slots();
            store_link(stored[0], from);
        }
        if (lane_index() == 0) me.sequences[block_index()] = sequence + 1;
        warp_barrier();
        if (lane_index() == 0) leave(me, COLLECTIVE_EXITS);
        return true;
    }
};
