// The kernels' side of the negotiation in zero_copy.h. Lane p of the control warp exchanges
// messages with rank p, in the latency protocol. The length field of a message's header holds its
// yes or no.
#pragma once

#include "bulk.cuh"
#include "fifo.cuh"
#include "lines.cuh"
#include "team.cuh"

enum Agreement { ABORTED, USE_FIFOS, USE_BUFFERS };

struct PeerExchange {
    const gpu_rank &me;
    fifo_header stamp;
    bool has_peer;
    gpu_link *stored, from, to;

    DEVICE PeerExchange(const gpu_rank &rank, int channel, fifo_header operation)
        : me(rank), stamp(operation), has_peer(lane_index() < me.nranks && lane_index() != me.rank),
          stored(&me.links[gpu_link_index(me.nranks, channel, lane_index(), false)]),
          from(has_peer ? stored[0] : gpu_link()), to(has_peer ? stored[1] : gpu_link()) {}

    // Sends `yes` and `count` words to every rank, and waits for theirs. If all said yes, it
    // returns USE_BUFFERS, and lane p's `words` are then those of rank p. Headers are loaded with
    // acquire.
    template <int count>
    DEVICE Agreement exchange(bool yes, uint64_t *words) {
        int peer = lane_index();
        if (!await_room(me, to, has_peer)) return ABORTED;
        Slot sent = slot_of<true>(to), received = slot_of<true>(from);
        FOR_UNROLLED (int i = 0; i < count; i++)
            if (has_peer && yes)
                store_words_relaxed(sent.at + i * sizeof(Words), line_of(words[i], sent.flag));
        if (has_peer) publish(to, stamp, yes);

        uint32_t answer = yes;
        auto has_answer = [&] {
            if (!has_arrived<false>(me, from, stamp, &answer)) return false;
            uint32_t wrong = 0;
            FOR_UNROLLED (int i = 0; i < count; i++)
                if (answer) {
                    Words line = load_words_relaxed(received.at + i * sizeof(Words));
                    wrong |= wrong_flags(line, received.flag);
                    words[i] = payload_of(line);
                }
            return wrong == 0;
        };
        if (!warp_wait(me, WAIT_COLLECTIVE, [&] { return has_peer && !has_answer() ? peer : -1; }))
            return ABORTED;
        if (has_peer) {
            release(from);
            stored[0].slot = from.slot;
            stored[1].slot = to.slot;
        }
        return warp_ballot(!answer) ? USE_FIFOS : USE_BUFFERS;
    }
};

// After an abort, a rank that has offered its buffers must not poison its output while peers still
// use them. A peer's moves wait for nothing, so it finishes soon unless it has died or aborted too.
// This waits until no lane's peer `is_busy`, and returns false if that takes too long.
template <class IsBusy>
DEVICE bool wait_with_timeout(uint64_t work_bytes, IsBusy is_busy) {
    constexpr uint64_t TIMEOUT_NS = 500000000; // A nanosecond is added for each byte.
    uint64_t end_ns = clock_ns() + TIMEOUT_NS + work_bytes;
    while (warp_ballot(is_busy())) {
        spin_again();
        if (warp_ballot(clock_ns() > end_ns)) return false;
    }
    return true;
}

// Waits for the peers' done flags, which are `ahead` slots after the current one. If one does not
// come, this rank retracts its own last message, so that a peer that later reads the poison cannot
// succeed.
DEVICE_CALLED void await_peers_after_abort(const gpu_rank &me, gpu_link from, gpu_link to,
                                           fifo_header stamp, bool has_peer, int ahead,
                                           uint64_t work_bytes) {
    if (wait_with_timeout(work_bytes, [&] {
            return has_peer && !has_arrived<false>(me, link_after(from, ahead), stamp);
        }))
        return;
    if (has_peer) retract(to);
    fence_release();
}

DEVICE char *resolve(const mapped_buffer *table, buffer_place place) {
    if (!table || !place.id) return nullptr;
    const mapped_buffer *entry = &table[mapped_buffer_index(lane_index(), place.id)];
    if (load_acquire(&entry->id) != place.id) return nullptr;
    uint64_t base = load_relaxed(reinterpret_cast<const uint64_t *>(&entry->base));
    return reinterpret_cast<char *>(base + place.offset);
}

// If the ranks agree, `slots` then point at the other ranks' buffers.
DEVICE Agreement negotiate(const gpu_collectives &arguments, int channel, fifo_header stamp,
                           Slots &slots) {
    const gpu_rank &me = arguments.me;
    PeerExchange peers(me, channel, stamp);
    const offer &mine = arguments.offer;
    uint64_t words[] = {mine.input.id, mine.input.offset, mine.output.id, mine.output.offset};
    Agreement agreed = peers.exchange<4>(mine.yes, words);
    if (agreed != USE_BUFFERS) return agreed;

    route place = direct_route(me.rank, me.nranks);
    phase phase = direct_own_chunk(arguments.works, &place);
    int rank = lane_index();
    bool reads = peers.has_peer && (phase.from & port_bit(rank));
    bool writes = peers.has_peer && (phase.to & port_bit(rank));
    char *input = reads ? resolve(arguments.mappings, {words[0], words[1]}) : nullptr;
    char *output = writes ? resolve(arguments.mappings, {words[2], words[3]}) : nullptr;
    slots.from[rank].at = input;
    slots.to[rank].at = output;
    bool reaches_all = !warp_ballot((reads && !input) || (writes && !output));
    agreed = peers.exchange<0>(reaches_all, nullptr);
    if (agreed == ABORTED && reaches_all)
        await_peers_after_abort(me, peers.from, peers.to, stamp, peers.has_peer, 1,
                                arguments.works->total_bytes);
    return agreed;
}

// No rank may return while another still reads or writes its buffers.
DEVICE bool exchange_done_flags(const gpu_rank &me, const work &work, int channel,
                                fifo_header stamp) {
    PeerExchange peers(me, channel, stamp);
    fence_release();
    if (peers.exchange<0>(true, nullptr) != ABORTED) return true;
    await_peers_after_abort(me, peers.from, peers.to, stamp, peers.has_peer, 0, work.total_bytes);
    return false;
}

// A whole team calls this, with `slots` pointing at the other ranks' buffers. It ends with a
// barrier.
template <class Element>
DEVICE_CALLED void move_between_buffers(int rank, int nranks, const work &work, int channel,
                                        const Slots &slots) {
    route place = direct_route(rank, nranks);
    FOR_ROLLED (uint64_t piece = zero_copy_first_piece(&work, &place, channel); piece < work.pieces;
                piece += zero_copy_stride(&work, &place)) {
        move move = zero_copy_move(&work, &place, piece);
        Ends ends = ends_of(slots, rank, work, move, move.input_offset, move.output_offset);
        ends.buffers = ~0U;
        move_bulk<Element, FAST_DIRECT_RANKS>(ends, work, move, {Team::thread(), Team::threads()});
    }
    Team::any(false);
}

// A whole team calls this. If it returns USE_BUFFERS, the channel's part of the work is done.
template <class Element>
DEVICE Agreement try_zero_copy(const gpu_collectives &arguments, const work &work, int channel,
                               const fifo_header &stamp, Slots &slots) {
    const gpu_rank &me = arguments.me;
    Agreement agreed =
        Team::is_control_warp() ? negotiate(arguments, channel, stamp, slots) : USE_FIFOS;
    if (Team::any(agreed == ABORTED)) return ABORTED;
    if (!Team::any(agreed == USE_BUFFERS)) return USE_FIFOS;
    move_between_buffers<Element>(me.rank, me.nranks, work, channel, slots);
    return Team::any(Team::is_control_warp() && !exchange_done_flags(me, work, channel, stamp))
               ? ABORTED
               : USE_BUFFERS;
}
