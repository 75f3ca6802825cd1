// The direct algorithm: one-shot or two-shot through the FIFOs, or on the ranks' own buffers when
// all are registered.
#include "channel.cuh"

// For the warp that minds the links: a round of zero_copy.h's talk, in which lane p speaks with
// rank p. `offer` comes back as that rank's. False after an abort.
template <class Channel>
DEVICE bool exchange_offers(const Channel &channel, offer &offer) {
    int port = lane_index();
    uint32_t others = direct_everyone(channel.place()) & ~port_bit(channel.me.rank);
    step sending = {0, 0, others, sizeof offer, 0}, receiving = {others, others, 0, 0, 0};
    if (!channel.await(others, 0)) return false;
    if (others & port_bit(port))
        *reinterpret_cast<struct offer *>(slot_of<false>(channel.me, channel.state.to[port]).at) =
            offer;
    channel.hand_on(sending);
    if (!channel.await(0, others)) return false;
    if (others & port_bit(port))
        offer = *reinterpret_cast<struct offer *>(
            slot_of<false>(channel.me, channel.state.from[port]).at);
    channel.hand_on(receiving);
    return true;
}

DEVICE char *resolve(const window *table, int rank, window_place place) {
    if (!table || !place.id) return nullptr;
    const window *entry = &table[window_index(rank, place.id)];
    if (load_acquire(&entry->id) != place.id) return nullptr;
    return reinterpret_cast<char *>(
               load_relaxed(reinterpret_cast<const uint64_t *>(&entry->base))) +
           place.offset;
}

enum Agreement { ABORTED, USE_FIFOS, USE_BUFFERS };

// On agreement the channel's slots stand for the other ranks' buffers.
template <class Channel>
DEVICE Agreement negotiate(const Channel &channel, const work &work,
                           const gpu_collectives &arguments) {
    offer offer = arguments.offer;
    if (!exchange_offers(channel, offer)) return ABORTED;
    if (warp_ballot(!offer.yes)) return USE_FIFOS;

    int rank = lane_index();
    phase phase = direct_own_block(&work, channel.place());
    uint32_t other = port_bit(rank) & ~port_bit(channel.me.rank);
    char *input = phase.from & other ? resolve(arguments.windows, rank, offer.input) : nullptr;
    char *output = phase.to & other ? resolve(arguments.windows, rank, offer.output) : nullptr;
    channel.state.slots.from[rank].at = input;
    channel.state.slots.to[rank].at = output;

    offer.yes = !warp_ballot(((phase.from & other) && !input) || ((phase.to & other) && !output));
    if (!exchange_offers(channel, offer)) return ABORTED;
    return warp_ballot(!offer.yes) ? USE_FIFOS : USE_BUFFERS;
}

// No rank may return while another still reads or writes its buffers, hence the last exchange.
template <class Channel>
DEVICE bool run_on_buffers(const Channel &channel, const work &work) {
    phase phase = direct_own_block(&work, channel.place());
    for (uint64_t piece = channel.index; piece < work.pieces; piece += work.channels) {
        move move = direct_move(&work, channel.place(), phase, piece, 0);
        Ends ends = ends_of(channel.state.slots, channel.me.rank, work, move, move.input_offset,
                            move.output_offset);
        move_bulk<typename Channel::Element>(ends, work, move, {Team::thread(), Team::threads()});
    }
    Team::any(false);
    offer farewell = {};
    return !Team::any(Team::minds_links() && !exchange_offers(channel, farewell));
}

struct Direct {
    static DEVICE bool has_two_lanes(const work &) { return false; }

    static DEVICE route place(const gpu_rank &me, int) {
        return {me.rank, me.nranks, 0, {}, nullptr};
    }

    static DEVICE int peer(const work &, const route *place, int port, bool) {
        return direct_peer(place, port);
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work,
                           const gpu_collectives &arguments) {
        if constexpr (!Channel::latency)
            if (work.negotiates) {
                Agreement agreed =
                    Team::minds_links() ? negotiate(channel, work, arguments) : USE_FIFOS;
                if (Team::any(agreed == ABORTED)) return false;
                if (Team::any(agreed == USE_BUFFERS)) return run_on_buffers(channel, work);
            }
        const route *place = channel.place();
        for (uint64_t piece = channel.index; piece < work.pieces; piece += work.channels)
            for (int index = 0; index < direct_steps(&work); index++) {
                phase phase = direct_phase(&work, place, index);
                auto move_at = [&](int j) { return direct_move(&work, place, phase, piece, j); };
                if (phase.from &&
                    !channel.template take<4>(work, channel.me.rank,
                                              direct_step(&work, place, phase, piece), move_at))
                    return false;
            }
        return true;
    }
};

#define DIRECT_KERNELS(type, Element) COLLECTIVE_KERNELS(direct, Direct, type, Element)
FOR_EACH_TYPE(DIRECT_KERNELS)
