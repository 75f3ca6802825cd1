// A team's view of one channel: it takes steps, whatever the algorithm and the transport.
#pragma once

#include "bulk.cuh"
#include "collectives/stages.h"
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
    uint32_t owed[WARP_THREADS]; // ports whose credit has yet to be given; each lane has a copy
};

template <class ElementType, bool uses_lines>
struct Channel {
    using Element = ElementType;
    static constexpr bool latency = uses_lines;

    const gpu_rank &me;
    ChannelState &state;
    int index, strand;

    DEVICE const route *place() const { return &state.place; }

    // ---- For the warp that minds the links ----

    // Whether a header vouches for the data on a link, as it must where the link has no lines.
    static DEVICE bool is_fenced(const gpu_link &link) { return !latency || !link.lines_shift; }

    // Which of `ports` are so, among the links of one direction.
    static DEVICE uint32_t fenced(const gpu_link *links, uint32_t ports) {
        return latency ? warp_ballot(is_fenced(links[lane_index()])) & ports : ports;
    }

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

    DEVICE void publish_slots(const step &step, uint32_t ports) const {
        gpu_link &link = state.to[lane_index()];
        if (!(ports & port_bit(lane_index()))) return;
        uint32_t lines = (step.sent_bytes + LINE_PAYLOAD_BYTES - 1) / LINE_PAYLOAD_BYTES;
        publish(link, state.stamp, latency ? lines * uint32_t(sizeof(Words)) : step.sent_bytes);
        link.used = true;
    }

    // A step that sends nothing needs a fence only for its credits. Those can wait for the next
    // step or, since the end of a kernel orders as much, for the next kernel.
    DEVICE void hand_on(const step &step, uint32_t fenced_sends) const {
        bool defers = !latency && !step.send;
        if (fenced_sends) {
            if (fenced_sends & port_bit(lane_index()))
                write_label(state.to[lane_index()], state.stamp);
            fence_release();
            publish_slots(step, fenced_sends);
        }
        gpu_link &link = state.from[lane_index()];
        if (step.release & port_bit(lane_index())) {
            finish_slot(link);
            link.used = true;
            if (!defers) give_credit(link);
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

    // ---- For the whole team; false after an abort ----

    // With lines, data does not wait for headers. But a header goes out only after those that came
    // in have matched, so no rank downstream of a mismatch finishes.
    template <int usual_sources, class Mover = UsualMover<Element, usual_sources>, class MoveAt>
    DEVICE bool take(const work &work, int own_port, const step &step, MoveAt move_at) const {
        bool going = true;
        if (Team::minds_links()) {
            give_owed_credits();
            point_at_slots(step);
            uint32_t early = fenced(state.from, step.await);
            going = latency && !early ? await<true>(step.fill, 0) : await<false>(step.fill, early);
        }
        if (Team::any(!going)) return false;
        if (latency && Team::minds_links()) {
            going = await<true>(0, step.await & ~fenced(state.from, step.await));
            uint32_t flagged = step.send & ~fenced(state.to, step.send);
            if (going) publish_slots(step, flagged);
        }
        Team::share(step.moves, [&](int j, Crew crew) {
            move move = move_at(j);
            if constexpr (latency) {
                LineMove<Element> lines(work, own_port, move, crew, lines_for_each(move, crew));
                going = going &&
                        (lines.folds()
                             ? lines.template fold<(usual_sources > 4 ? 8 : 4), 1>(me, state.slots)
                         : lines.lines_each > 1 ? lines.template copy<4>(me, state.slots)
                                                : lines.template copy<1>(me, state.slots));
            } else {
                Mover::make(
                    ends_of(state.slots, own_port, work, move, move.from_offset, move.to_offset),
                    work, move, crew);
            }
        });
        if (Team::any(!going)) return false;
        if (Team::minds_links()) hand_on(step, fenced(state.to, step.send));
        return true;
    }

    // The step that consists of one move.
    template <int usual_sources>
    DEVICE bool pass(const work &work, int own_port, const move &move) const {
        return take<usual_sources>(work, own_port, step_around(move, own_port),
                                   [&](int) { return move; });
    }
};
