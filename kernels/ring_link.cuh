// Passes the ring's moves over a rank's two links, with special code for the latency protocol.
#pragma once

#include "channel.cuh"
#include "collectives/pattern_ring.h"

// In the latency protocol, nearly all of a small message's time goes on its hops. So the threads
// that move data keep both links in their own registers, and poll for data and for room at once,
// while the control warp passes the headers on. They meet at one barrier per hop, before the slot
// is released.
template <class Element>
struct LineRing {
    using Channel = ::Channel<Element, true>;
    using Lines = LineMove<Element>;
    static constexpr int most_in_flight = sizeof(typename Element::Stored) == 1 ? 2 : 4;

    const Channel &channel;
    gpu_link from, to;

    DEVICE explicit LineRing(const Channel &of_team) : channel(of_team) {
        Team::any(false);
        from = channel.state.from[0];
        to = channel.state.to[0];
        Team::any(false);
    }

    template <int count>
    DEVICE bool relay(const Lines &lines) {
        Slot source = slot_of<true>(from), target = slot_of<true>(to);
        bool sends = lines.to & RING_LINK;
        FOR_ROLLED (uint32_t at = lines.first; at < lines.end; at += count * lines.stride) {
            uint64_t payloads[count];
            lines.read_input(at, payloads);
            typename Lines::template Awaited<count> awaited;
            awaited.expect(lines, source, at, lines.from & RING_LINK);
            for (uint32_t passes = 0;;) {
                awaited.poll(lines, at);
                if (sends && !knows_of_room(to)) to.credit = load_credit<true>(to);
                if (!awaited.missing() && (!sends || knows_of_room(to))) break;
                if (!keep_waiting(channel.me, passes)) return false;
            }
            if (lines.folds()) {
                typename Lines::Sums sums[count];
                with_fold<Element>(lines.operation, [&](auto fold_into) {
                    FOR_UNROLLED (int i = 0; i < count; i++) {
                        sums[i] = Lines::Sums::of(payload_of(awaited.lines[i]));
                        fold_into(sums[i], Lines::Sums::of(payloads[i]));
                    }
                });
                lines.finish(sums, payloads);
            } else if (awaited.wanted) {
                FOR_UNROLLED (int i = 0; i < count; i++) payloads[i] = payload_of(awaited.lines[i]);
            }
            lines.send(sends, target, at, payloads);
            lines.write_output(at, payloads);
        }
        return true;
    }

    template <int fast_sources>
    DEVICE bool pass(const work &work, int own_port, const move &move) {
        step step = step_around(move, own_port);
        if (Team::is_control_warp()) {
            bool going = channel.template await<true>(step.send, step.await);
            if (going) channel.publish_slots(step, step.send);
            if (Team::any(!going)) return false;
            channel.finish_step(step, 0);
            return true;
        }
        ThreadGroup group = {Team::thread(), Team::threads() - WARP_THREADS};
        Lines lines(work, own_port, move, group, lines_for_each(move, group));
        bool going = lines.lines_each > 1 ? relay<most_in_flight>(lines) : relay<1>(lines);
        from.slot += step.release != 0;
        to.slot += step.send != 0;
        return !Team::any(!going);
    }
};

// In the bandwidth protocol the ring passes its moves through the channel itself.
template <class Channel>
using RingLink =
    std::conditional_t<Channel::latency, LineRing<typename Channel::Element>, const Channel &>;
