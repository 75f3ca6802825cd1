// The one-shots and two-shots of a merged group, in the latency protocol. It sends the same as
// direct.cu, but as in small_direct.cu a whole block works on each channel.
#include "engine/gpu/merged_arguments.h"
#include "small_direct.cuh"

// A whole warp calls this. It gives a bit for each call that has a part on this block's channel.
DEVICE uint32_t calls_on_channel(const gpu_merged_direct &arguments) {
    const auto &place = arguments.places[lane_index() < arguments.count ? lane_index() : 0];
    return warp_ballot(lane_index() < arguments.count &&
                       block_index() - place.first_channel < place.channels);
}

// Calls take(index, piece, is_last) for each piece of the `calls` on this block's channel, until
// that returns false.
template <class Take>
DEVICE bool take_pieces(const gpu_merged_direct &arguments, uint32_t calls, Take take) {
    while (calls) {
        int index = take_port(calls);
        uint32_t pieces = arguments.calls[index].work.pieces,
                 step = arguments.places[index].channels;
        FOR_ROLLED (uint32_t piece = block_index() - arguments.places[index].first_channel;
                    piece < pieces; piece += step)
            if (!take(index, piece, !calls && piece + step >= pieces)) return false;
    }
    return true;
}

// The control warp. Channel 0 counts the calls that it has no part in too.
DEVICE bool run_links(const gpu_merged_direct &arguments, Slots *slots, uint64_t &sequence) {
    const gpu_rank &me = arguments.calls->me;
    int peer = lane_index(), channel = block_index();
    uint32_t calls = calls_on_channel(arguments);
    uint32_t counted = channel == 0 ? port_bit(arguments.count) - 1 : calls;
    bool is_peer = peer < me.nranks && peer != me.rank;
    gpu_link *stored = &me.links[gpu_link_index(me.nranks, channel, peer, false)];
    gpu_link from = {}, to = {};
    await_previous_kernel();
    sequence = claim(me, channel);
    if (is_peer) from = stored[0], to = stored[1];
    sequence = warp_read(sequence, 0);
    if (block_any(!claim_holds(me, sequence))) return false;
    if (from.end.credit) give_credit(from); // The previous kernel may owe it.
    // All calls start now. A mismatch on any channel then finds its call in the journal.
    if (channel == 0 && peer < arguments.count)
        begin_collective(me, arguments.calls[peer].work, sequence + peer + 1, true);

    bool has_ended = take_pieces(arguments, calls, [&](int index, uint32_t, bool is_last) {
        PeerLinks<false> links(arguments.calls[index]);
        links.from = from, links.to = to;
        links.sequence = sequence + count_bits(counted & (port_bit(index) - 1));
        links.tag = arguments.places[index].tag;
        if (block_any(!links.prepare(slots))) return false;
        bool going = links.exchange_headers(is_last);
        if (block_any(!going)) return false;
        if (links.receives_first) release(links.from);
        if (links.receives_second) release(links.from);
        from = links.from, to = links.to;
        return true;
    });
    if (!has_ended) return false;
    if (is_peer) store_counters(stored[0], from), store_counters(stored[1], to);
    if (peer == 0) me.sequences[channel] = sequence + count_bits(counted);
    warp_barrier();
    if (peer == 0) leave(me, COLLECTIVE_EXITS);
    return true;
}

template <class Element>
DEVICE bool move_pieces(const gpu_merged_direct &arguments, const Slots *slots) {
    uint32_t calls = calls_on_channel(arguments);
    return !block_any(false) && take_pieces(arguments, calls, [&](int index, uint32_t piece, bool) {
        return move_piece<Element>(arguments.calls[index], slots, piece);
    });
}

template <class Element>
DEVICE void run_merged_direct(const gpu_merged_direct &arguments) {
    BLOCK_SHARED Slots slots[MAX_PHASES];
    const gpu_rank &me = arguments.calls->me;
    if (thread_index() >= thread_count() - WARP_THREADS) {
        uint64_t sequence;
        if (run_links(arguments, slots, sequence)) return;
        if (block_index() == 0 && lane_index() == 0)
            note_failure(me.status, me.journal, sequence, 0);
    } else if (move_pieces<Element>(arguments, slots)) {
        return;
    }
    leave_failed(me, COLLECTIVE_EXITS, [&] {
        note_failure_elsewhere(me, arguments.count);
        FOR_ROLLED (int i = 0; i < arguments.count; i++) poison_output(me, arguments.calls[i].work);
    });
}

#define MERGED_DIRECT_KERNEL(type, Element)                                                        \
    COMM_KERNEL(merged_direct_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_merged_direct) {   \
        run_merged_direct<Element>(arguments);                                                     \
    }
FOR_EACH_TYPE(MERGED_DIRECT_KERNEL)
