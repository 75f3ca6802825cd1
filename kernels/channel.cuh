// A team's view of one channel. It takes the steps of any algorithm, over any transport.
#pragma once

#include "bulk.cuh"
#include "collectives/stages.h"
#include "lines.cuh"
#include "network_lines.cuh"
#include "team.cuh"

// This lives in shared memory, which leaves the registers for data.
struct ChannelState {
    Slots slots;
    gpu_link from[MAX_PORTS], to[MAX_PORTS];
    fifo_header stamp;
    route rank_route;
    uint64_t sequence;
    uint32_t owed[WARP_THREADS]; // Each lane has a copy of the ports that are still owed a credit.
};

template <class ElementType, bool uses_lines>
struct Channel {
    using Element = ElementType;
    static constexpr bool latency = uses_lines;

    const gpu_rank &me;
    ChannelState &state;
    int index, direction;
    uint32_t first_piece; // It is the index, unless the work starts at a later channel.

    DEVICE const route *own_route() const { return &state.rank_route; }

    DEVICE cursor start(const work &work) const {
        return {&work, own_route(), index, direction, first_piece, 0, 0, 0, false};
    }

    // ---- For the control warp, in which lane p handles the links of port p ----

    // Whether a link's header must follow its data. That holds in the bandwidth protocol, and on a
    // network link, whose proxy sends the slot once it sees the header.
    static DEVICE bool is_fenced(const gpu_link &link) { return !latency || !link.lines_shift; }

    // The subset of `ports` whose links are fenced.
    static DEVICE uint32_t fenced(const gpu_link *links, uint32_t ports) {
        return latency ? warp_ballot(is_fenced(links[lane_index()])) & ports : ports;
    }

    // Waits for room on the `fill` ports, and for a slot on the `receive` ports.
    template <bool relaxed>
    DEVICE bool await(uint32_t fill, uint32_t receive) const {
        int port = lane_index();
        gpu_link &to = state.to[port];
        bool needs_slot = receive & port_bit(port);
        bool needs_room = (fill & port_bit(port)) && !knows_of_room(to);
        return warp_wait(me, WAIT_COLLECTIVE, [&] {
            uint64_t credit = needs_room ? load_credit<relaxed>(to) : 0;
            if (needs_slot) needs_slot = !has_arrived<relaxed>(me, state.from[port], state.stamp);
            if (needs_room) to.credit = credit;
            needs_room = needs_room && !knows_of_room(to);
            return needs_slot ? state.from[port].peer : needs_room ? to.peer : -1;
        });
    }

    static DEVICE Slot slot_for(const gpu_link &link, const step &step) {
        Slot slot = is_fenced(link) ? slot_of<false>(link) : slot_of<true>(link);
        if (lane_index() < HOST_PORTS) slot.at -= step.host_offset << latency;
        return slot;
    }

    DEVICE void point_at_slots(const step &step) const {
        int port = lane_index();
        if (step.fill & port_bit(port)) state.slots.to[port] = slot_for(state.to[port], step);
        if (step.await & port_bit(port)) state.slots.from[port] = slot_for(state.from[port], step);
    }

    DEVICE uint32_t sent_bytes(const step &step) const {
        uint32_t lines = (step.sent_bytes + LINE_PAYLOAD_BYTES - 1) / LINE_PAYLOAD_BYTES;
        return latency ? lines * uint32_t(sizeof(Words)) : step.sent_bytes;
    }

    DEVICE void publish_slots(const step &step, uint32_t ports) const {
        gpu_link &link = state.to[lane_index()];
        if (!(ports & port_bit(lane_index()))) return;
        publish(link, state.stamp, sent_bytes(step));
        link.used = true;
    }

    DEVICE void publish_fenced_slots(const step &step, uint32_t ports, int line_class) const {
        gpu_link &link = state.to[lane_index()];
        bool sends = ports & port_bit(lane_index());
        if (sends) write_label(link, state.stamp);
        fence_release();
        if (!sends) return;
        uint32_t bytes =
            latency && link.sends_zeros ? wiped_bytes(link, line_class) : sent_bytes(step);
        publish(link, state.stamp, bytes);
        link.used = true;
        count_clean_slot(link, line_class);
    }

    // Sends and releases the step's slots. A step that sends nothing would need a fence only for
    // its credits, so it leaves them to the next step or the next kernel. The end of a kernel
    // orders memory as a fence does.
    DEVICE void finish_step(const step &step, uint32_t fenced_sends, int line_class = 0) const {
        bool defers = !latency && !step.send;
        if (fenced_sends) publish_fenced_slots(step, fenced_sends, line_class);
        gpu_link &link = state.from[lane_index()];
        if (step.release & port_bit(lane_index())) {
            finish_slot(link);
            if (!defers) give_credit(link);
            link.used = true;
            count_clean_slot(link, line_class);
        }
        if (defers) state.owed[lane_index()] = step.release;
    }

    DEVICE void give_owed_credits() const {
        uint32_t owed = state.owed[lane_index()];
        if (latency || !owed) return;
        fence_release();
        if (owed & port_bit(lane_index())) give_credit(state.from[lane_index()]);
        state.owed[lane_index()] = 0;
    }

    // ---- For the whole team. These return false after an abort. ----

    // Takes one step, whose move j is move_at(j). Moves of up to `fast_sources` sources get the
    // fastest loops. In the latency protocol, data does not wait for headers. But a header goes out
    // only after the incoming ones have matched, so no rank downstream of a mismatch finishes.
    template <int fast_sources, class Mover = DefaultMover<Element, fast_sources>, class MoveAt>
    DEVICE bool take(const work &work, int own_port, const step &step, MoveAt move_at) const {
        bool going = true;
        int line_class = latency ? work.line_class : 0;
        int port = lane_index();
        uint32_t polled = 0;
        if (Team::is_control_warp()) {
            give_owed_credits();
            point_at_slots(step);
            if (line_class)
                polled = step.await & warp_ballot(is_polled(state.from[port], line_class));
            uint32_t early = fenced(state.from, step.await) & ~polled;
            going = latency && !early ? await<true>(step.fill, 0) : await<false>(step.fill, early);
            if (line_class && going)
                prepare_slot(state.to[port], step.fill & port_bit(port), line_class);
        }
        if (Team::any(!going)) return false;
        if (latency && Team::is_control_warp()) {
            going = await<true>(0, step.await & ~fenced(state.from, step.await));
            if (polled && going)
                going = await_label(me, state.from[port], polled & port_bit(port), state.stamp);
            uint32_t flagged = step.send & ~fenced(state.to, step.send);
            if (going) publish_slots(step, flagged);
        }
        Team::share(step.moves, [&](int j, ThreadGroup group) {
            move move = move_at(j);
            if constexpr (latency) {
                LineMove<Element> lines(work, own_port, move, group, lines_for_each(move, group));
                going = going &&
                        (lines.folds()
                             ? lines.template fold<(fast_sources > 4 ? 8 : 4), 1>(me, state.slots)
                         : lines.lines_each > 1 ? lines.template copy<4>(me, state.slots)
                                                : lines.template copy<1>(me, state.slots));
            } else {
                Mover::make(
                    ends_of(state.slots, own_port, work, move, move.from_offset, move.to_offset),
                    work, move, group);
            }
        });
        if (Team::any(!going)) return false;
        if (Team::is_control_warp()) finish_step(step, fenced(state.to, step.send), line_class);
        return true;
    }

    // Takes the step that consists of one move.
    template <int fast_sources>
    DEVICE bool pass(const work &work, int own_port, const move &move) const {
        return take<fast_sources>(work, own_port, step_around(move, own_port),
                                  [&](int) { return move; });
    }
};
