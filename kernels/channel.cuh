// A team's view of one channel: it takes steps, whatever the algorithm and the transport.
#pragma once

#include "bulk.cuh"
#include "fifo.cuh"
#include "lines.cuh"
#include "team.cuh"

// In shared memory, which keeps the registers for data.
struct ChannelState {
    Slots slots;
    gpu_link from[MAX_PORTS], to[MAX_PORTS];
    fifo_header stamp;
    route place;
    uint64_t sequence;
};

template <class ElementType, bool uses_lines>
struct Channel {
    using Element = ElementType;
    static constexpr bool latency = uses_lines;

    const gpu_rank &me;
    ChannelState &state;
    int index, lane;

    DEVICE const route *place() const { return &state.place; }

    // ---- For the warp that minds the links ----

    DEVICE bool await(uint32_t send, uint32_t receive) const {
        int port = lane_index();
        bool needs_room = send & port_bit(port), needs_slot = receive & port_bit(port);
        return warp_wait(me, WAIT_COLLECTIVE, [&] {
            if (needs_slot) needs_slot = !has_arrived<latency>(me, state.from[port], state.stamp);
            if (needs_room) needs_room = !has_room(state.to[port]);
            return needs_slot   ? int(state.from[port].peer)
                   : needs_room ? int(state.to[port].peer)
                                : -1;
        });
    }

    DEVICE void point_at_slots(const step &step) const {
        int port = lane_index();
        if (step.send & port_bit(port)) state.slots.to[port] = slot_of<latency>(me, state.to[port]);
        if (step.await & port_bit(port))
            state.slots.from[port] = slot_of<latency>(me, state.from[port]);
    }

    DEVICE void publish_slots(const step &step) const {
        int port = lane_index();
        if (step.send & port_bit(port)) publish(state.to[port], state.stamp, step.sent_bytes);
    }

    DEVICE void hand_on(const step &step) const {
        if (!latency && (step.send | step.release)) {
            fence_release();
            publish_slots(step);
        }
        int port = lane_index();
        if (step.release & port_bit(port)) release_and_wipe(me, state.from[port]);
    }

    // ---- For the whole team; false after an abort ----

    // With lines, data does not wait for headers. But a header goes out only after those that came
    // in have matched, so no rank downstream of a mismatch finishes.
    template <int width, class MoveAt>
    DEVICE bool take(const work &work, int own_port, const step &step, MoveAt move_at) const {
        bool going = true;
        if (Team::minds_links()) {
            point_at_slots(step);
            going = await(step.send, latency ? 0 : step.await);
        }
        if (Team::any(!going)) return false;
        if (latency && Team::minds_links()) {
            going = await(0, step.await);
            if (going) publish_slots(step);
        }
        Team::share(step.moves, [&](int j, Crew crew) {
            move move = move_at(j);
            if constexpr (latency)
                going = going &&
                        move_lines<Element, width>(me, state.slots, own_port, work, move, crew);
            else
                move_bulk<Element>(
                    ends_of(state.slots, own_port, work, move, move.from_offset, move.to_offset),
                    work, move, crew);
        });
        if (Team::any(!going)) return false;
        if (Team::minds_links()) hand_on(step);
        return true;
    }
};

// Loads the links of a team's ports, and on the first lane claims the channel.
template <class Algorithm>
DEVICE bool open_channel(const gpu_rank &me, const work &work, ChannelState &state, int channel,
                         int lane) {
    uint64_t sequence = lane == 0 ? claim(me, channel) : 0;
    route place = Algorithm::place(me, channel);
    int port = lane_index();
    int from = Algorithm::peer(work, &place, port, false);
    int to = Algorithm::peer(work, &place, port, true);
    gpu_link none = {0, 0, {}, -1};
    gpu_link from_link =
        from < 0 ? none : me.links[gpu_link_index(me.nranks, channel, from, false)];
    gpu_link to_link = to < 0 ? none : me.links[gpu_link_index(me.nranks, channel, to, true)];
    state.from[port] = from_link;
    state.to[port] = to_link;
    if (port == 0) {
        state.place = place;
        state.sequence = sequence;
    }
    return claim_holds(me, sequence);
}

// Two lanes load the same links but use different ones, so only those that moved on are stored.
DEVICE void store_link(const gpu_rank &me, const gpu_link &link, uint64_t first_slot, int channel,
                       bool sending) {
    if (link.slot == first_slot) return;
    gpu_link &stored = me.links[gpu_link_index(me.nranks, channel, int(link.peer), sending)];
    stored.slot = link.slot;
    stored.credit = link.credit;
}

// The body of a collective's kernel. An Algorithm says how many lanes a work has, where a rank
// stands, who is behind each port, and how to run a work on a channel.
template <class Algorithm, class Element, bool latency>
DEVICE void run_collectives(const gpu_collectives &arguments) {
    BLOCK_SHARED ChannelState states[2];
    BLOCK_SHARED uint64_t first_slots[2][2][MAX_PORTS];
    const gpu_rank &me = arguments.me;
    ChannelState &state = states[Team::index()];
    bool paired = Algorithm::has_two_lanes(arguments.works[0]);
    int lane = paired ? Team::index() : 0, port = lane_index();
    int index = block_index() + (paired ? 0 : Team::index() * block_count());
    bool minds = Team::minds_links() && index < arguments.channels, going = true;

    await_previous_kernel();
    if (minds) {
        going = open_channel<Algorithm>(me, arguments.works[0], state, index, lane);
        first_slots[Team::index()][0][port] = state.from[port].slot;
        first_slots[Team::index()][1][port] = state.to[port].slot;
    }
    going = !block_any(!going);

    Channel<Element, latency> channel = {me, state, index, lane};
    int done = 0;
    NOT_UNROLLED for (int i = 0; going && i < arguments.count; i++) {
        const work &work = arguments.works[i];
        if (index >= work.channels) continue;
        done++;
        if (minds) {
            warp_barrier();
            if (port == 0)
                state.stamp =
                    begin_collective(me, work, states[Team::index() - lane].sequence + done,
                                     index == 0 && lane == 0);
            warp_barrier();
        }
        going = Algorithm::run(channel, work, arguments);
    }

    if (block_any(!going))
        return leave_failed(me, COLLECTIVE_EXITS, [&] {
            for (int i = 0; i < arguments.count; i++)
                poison(arguments.works[i].output, work_output_bytes(&arguments.works[i], me.rank));
        });
    admit_next_kernel();
    if (minds) {
        store_link(me, state.from[port], first_slots[Team::index()][0][port], index, false);
        store_link(me, state.to[port], first_slots[Team::index()][1][port], index, true);
        if (port == 0 && lane == 0) me.sequences[index] = state.sequence + done;
    }
    block_any(false);
    if (thread_index() == 0) leave(me, COLLECTIVE_EXITS);
}

// The bandwidth protocol needs all the registers that it can get, for loads in flight.
#define COLLECTIVE_KERNELS(family, Algorithm, type, Element)                                       \
    KERNEL(family##_bandwidth_##type, BLOCK_THREADS, 1, gpu_collectives) {                         \
        run_collectives<Algorithm, Element, false>(arguments);                                     \
    }                                                                                              \
    KERNEL(family##_latency_##type, BLOCK_THREADS, 2, gpu_collectives) {                           \
        run_collectives<Algorithm, Element, true>(arguments);                                      \
    }
