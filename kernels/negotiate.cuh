// The kernels' side of zero_copy.h. Lane p of the warp that minds the links speaks with rank p, in
// the latency protocol; the yes or no rides in the header's length.
#pragma once

#include "bulk.cuh"
#include "fifo.cuh"
#include "lines.cuh"
#include "team.cuh"

enum Agreement { ABORTED, USE_FIFOS, USE_BUFFERS };

struct Conversation {
    const gpu_rank &me;
    fifo_header stamp;
    bool speaks;
    gpu_link *stored, from, to;

    DEVICE Conversation(const gpu_rank &rank, int channel, fifo_header operation)
        : me(rank), stamp(operation), speaks(lane_index() < me.nranks && lane_index() != me.rank),
          stored(&me.links[gpu_link_index(me.nranks, channel, lane_index(), false)]),
          from(speaks ? stored[0] : gpu_link()), to(speaks ? stored[1] : gpu_link()) {}

    // Tells every rank `yes` and `count` words, and replaces the words with the lane's rank's if
    // everyone said yes. The headers are acquired.
    template <int count>
    DEVICE Agreement exchange(bool yes, uint64_t *words) {
        int peer = lane_index();
        if (!await_room(me, to, speaks)) return ABORTED;
        Slot sent = slot_of<true>(to), received = slot_of<true>(from);
        FOR_UNROLLED (int i = 0; i < count; i++)
            if (speaks && yes)
                store_words_relaxed(sent.at + i * sizeof(Words), line_of(words[i], sent.flag));
        if (speaks) publish(to, stamp, yes);

        uint32_t answer = yes;
        auto has_heard = [&] {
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
        if (!warp_wait(me, WAIT_COLLECTIVE, [&] { return speaks && !has_heard() ? peer : -1; }))
            return ABORTED;
        if (speaks) {
            release(from);
            stored[0].slot = from.slot;
            stored[1].slot = to.slot;
        }
        return warp_ballot(!answer) ? USE_FIFOS : USE_BUFFERS;
    }
};

// After an abort, for a rank that has let the others at its buffers, whose output must not be
// poisoned until they have let go. A peer's moves wait for nothing, so that is soon unless it has
// died or given up too. False if some lane's peer `is_at_work` even so.
template <class IsAtWork>
DEVICE bool outlast(uint64_t work_bytes, IsAtWork is_at_work) {
    constexpr uint64_t PATIENCE_NS = 500000000; // and a nanosecond for each byte
    uint64_t end_ns = clock_ns() + PATIENCE_NS + work_bytes;
    while (warp_ballot(is_at_work())) {
        spin_again();
        if (warp_ballot(clock_ns() > end_ns)) return false;
    }
    return true;
}

// The farewells are `ahead` slots on. If one does not come, this rank takes back its own last word:
// a peer that reads the poison after all then cannot succeed.
DEVICE_CALLED void wait_out_peers(const gpu_rank &me, gpu_link from, gpu_link to, fifo_header stamp,
                                  bool speaks, int ahead, uint64_t work_bytes) {
    if (outlast(work_bytes,
                [&] { return speaks && !has_arrived<false>(me, link_after(from, ahead), stamp); }))
        return;
    if (speaks) retract(to);
    fence_release();
}

DEVICE char *resolve(const window *table, window_place place) {
    if (!table || !place.id) return nullptr;
    const window *entry = &table[window_index(lane_index(), place.id)];
    if (load_acquire(&entry->id) != place.id) return nullptr;
    uint64_t base = load_relaxed(reinterpret_cast<const uint64_t *>(&entry->base));
    return reinterpret_cast<char *>(base + place.offset);
}

// On agreement, `slots` stand for the other ranks' buffers.
DEVICE Agreement negotiate(const gpu_collectives &arguments, int channel, fifo_header stamp,
                           Slots &slots) {
    const gpu_rank &me = arguments.me;
    Conversation talk(me, channel, stamp);
    const offer &mine = arguments.offer;
    uint64_t words[] = {mine.input.id, mine.input.offset, mine.output.id, mine.output.offset};
    Agreement agreed = talk.exchange<4>(mine.yes, words);
    if (agreed != USE_BUFFERS) return agreed;

    route place = direct_route(me.rank, me.nranks);
    phase phase = direct_own_chunk(arguments.works, &place);
    int rank = lane_index();
    bool reads = talk.speaks && (phase.from & port_bit(rank));
    bool writes = talk.speaks && (phase.to & port_bit(rank));
    char *input = reads ? resolve(arguments.windows, {words[0], words[1]}) : nullptr;
    char *output = writes ? resolve(arguments.windows, {words[2], words[3]}) : nullptr;
    slots.from[rank].at = input;
    slots.to[rank].at = output;
    bool reaches_all = !warp_ballot((reads && !input) || (writes && !output));
    agreed = talk.exchange<0>(reaches_all, nullptr);
    if (agreed == ABORTED && reaches_all)
        wait_out_peers(me, talk.from, talk.to, stamp, talk.speaks, 1, arguments.works->total_bytes);
    return agreed;
}

// No rank may return while another still reads or writes its buffers.
DEVICE bool take_leave(const gpu_rank &me, const work &work, int channel, fifo_header stamp) {
    Conversation talk(me, channel, stamp);
    fence_release();
    if (talk.exchange<0>(true, nullptr) != ABORTED) return true;
    wait_out_peers(me, talk.from, talk.to, stamp, talk.speaks, 0, work.total_bytes);
    return false;
}

// For a whole team, with `slots` standing for the other ranks' buffers. It ends with a barrier.
template <class Element>
DEVICE_CALLED void move_between_buffers(int rank, int nranks, const work &work, int channel,
                                        const Slots &slots) {
    route place = direct_route(rank, nranks);
    FOR_ROLLED (uint64_t piece = zero_copy_first_piece(&work, &place, channel); piece < work.pieces;
                piece += zero_copy_stride(&work, &place)) {
        move move = zero_copy_move(&work, &place, piece);
        Ends ends = ends_of(slots, rank, work, move, move.input_offset, move.output_offset);
        ends.buffers = ~0U;
        move_bulk<Element, USUAL_DIRECT_RANKS>(ends, work, move, {Team::thread(), Team::threads()});
    }
    Team::any(false);
}

// For a whole team. If it gives USE_BUFFERS, the channel's part of the work is done.
template <class Element>
DEVICE Agreement try_zero_copy(const gpu_collectives &arguments, const work &work, int channel,
                               const fifo_header &stamp, Slots &slots) {
    const gpu_rank &me = arguments.me;
    Agreement agreed =
        Team::minds_links() ? negotiate(arguments, channel, stamp, slots) : USE_FIFOS;
    if (Team::any(agreed == ABORTED)) return ABORTED;
    if (!Team::any(agreed == USE_BUFFERS)) return USE_FIFOS;
    move_between_buffers<Element>(me.rank, me.nranks, work, channel, slots);
    return Team::any(Team::minds_links() && !take_leave(me, work, channel, stamp)) ? ABORTED
                                                                                   : USE_BUFFERS;
}
