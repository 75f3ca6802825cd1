// The kernels' side of the shortcut in zero_copy.h. Lane p of the warp that minds the links speaks
// with rank p, through the words beside the credit.
#pragma once

#include "channel.cuh"
#include "negotiate.cuh"

// For a whole team: points `slots` at the start of the peers' windows that have this rank's own
// ids, or at nothing. No kernel writes the table, so this need not await the previous one.
DEVICE void find_twin_windows(const gpu_collectives &arguments, Slots &slots) {
    int rank = lane_index(), warp = Team::thread() / WARP_THREADS;
    if (rank >= arguments.me.nranks) return;
    if (warp == 0) slots.from[rank].at = resolve(arguments.windows, {arguments.offer.input.id, 0});
    if (warp == 1) slots.to[rank].at = resolve(arguments.windows, {arguments.offer.output.id, 0});
}

struct Handshake {
    enum Line { SIGNATURE, INPUT_ID, OUTPUT_ID, INPUT_OFFSET, OUTPUT_OFFSET };
    // A farewell holds the operation's sequence number, with this bit if the rank has given up.
    static constexpr uint64_t WITHDRAWN = 1ULL << 63;

    const gpu_rank &me;
    ChannelState &state;
    int peer;
    bool speaks;
    uint64_t sequence;
    fifo_control *inbox, *outbox;

    DEVICE Handshake(const gpu_rank &rank, ChannelState &channel)
        : me(rank), state(channel), peer(lane_index()), speaks(peer < me.nranks && peer != me.rank),
          sequence(state.sequence + 1), inbox(state.from[peer].end.control),
          outbox(state.to[peer].end.control) {}

    DEVICE uint32_t flag() const { return uint32_t(sequence) | FLAG_BIT; }

    // Loads that follow an acquire wait for it, so it comes last.
    DEVICE bool has_offer(uint64_t (&words)[FIFO_OFFER_LINES]) const {
        Words lines[FIFO_OFFER_LINES];
        FOR_UNROLLED (int i = 1; i < FIFO_OFFER_LINES; i++)
            lines[i] = load_words_relaxed(&inbox->offer[i]);
        lines[0] = load_words_acquire(inbox->offer);
        uint32_t wrong = 0;
        FOR_UNROLLED (int i = 0; i < FIFO_OFFER_LINES; i++) {
            wrong |= wrong_flags(lines[i], flag());
            words[i] = payload_of(lines[i]);
        }
        return wrong == 0;
    }

    // On agreement, the slots stand for the other ranks' buffers.
    DEVICE Agreement agree(const offer &mine) const {
        Slot &input = state.slots.from[peer], &output = state.slots.to[peer];
        if (warp_ballot(speaks && ((mine.input.id && !input.at) || (mine.output.id && !output.at))))
            return USE_FIFOS;
        uint64_t words[] = {state.stamp.signature, mine.input.id, mine.output.id, mine.input.offset,
                            mine.output.offset};
        FOR_UNROLLED (int i = 0; i < FIFO_OFFER_LINES; i++)
            store_words_relaxed_if(speaks, &outbox->offer[i], line_of(words[i], flag()));

        bool declined = false;
        bool going = warp_wait(me, WAIT_COLLECTIVE, [&] {
            bool heard = true, unlike = false;
            if (speaks) {
                const gpu_link &link = state.from[peer];
                Words header = load_words_relaxed(fifo_header_at(inbox, link.slot));
                uint64_t farewell = load_relaxed(&inbox->farewell);
                heard = has_offer(words);
                unlike = heard &&
                         (words[SIGNATURE] != state.stamp.signature ||
                          words[INPUT_ID] != mine.input.id || words[OUTPUT_ID] != mine.output.id);
                if (fifo_has_arrived({header.low, header.high}, link.slot))
                    unlike |= has_arrived<true>(me, link, state.stamp);
                heard &= farewell != (sequence | WITHDRAWN);
            }
            declined = warp_ballot(unlike);
            return heard || declined ? -1 : peer;
        });
        if (!going) return ABORTED;
        if (declined) return USE_FIFOS;
        if (speaks) {
            input.at += words[INPUT_OFFSET];
            output.at += words[OUTPUT_OFFSET];
        }
        return USE_BUFFERS;
    }

    // No rank may return while another still reads or writes its buffers.
    DEVICE bool take_leave() const {
        fence_release();
        if (speaks) store_relaxed(&outbox->farewell, sequence);
        return warp_wait(me, WAIT_COLLECTIVE, [&] {
            return speaks && load_acquire(&inbox->farewell) != sequence ? peer : -1;
        });
    }

    // After an abort. From here on no peer starts, and none that has read the poison can succeed.
    // Peers can be at work only if all have offered, and then the poison has to wait for them.
    DEVICE void withdraw(const work &work) const {
        if (speaks) store_relaxed(&outbox->farewell, sequence | WITHDRAWN);
        fence_release();
        sleep_ns(STRAGGLING_STORES_NS);
        uint64_t words[FIFO_OFFER_LINES];
        if (warp_ballot(speaks && !has_offer(words))) return;
        outlast(work.total_bytes, [&] {
            return speaks && (load_acquire(&inbox->farewell) & ~WITHDRAWN) != sequence;
        });
    }
};

// For a whole team, whose links are those of the direct algorithm. If it gives USE_BUFFERS, the
// channel's part of the work is done.
template <class Element>
DEVICE Agreement try_shortcut(const gpu_collectives &arguments, const work &work, int channel,
                              ChannelState &state) {
    const gpu_rank &me = arguments.me;
    bool minds = Team::minds_links();
    Agreement agreed = minds ? Handshake(me, state).agree(arguments.offer) : USE_FIFOS;
    if (Team::any(agreed == USE_BUFFERS)) {
        admit_next_kernel(); // the peers' blocks are running, so nothing can crowd them out
        move_between_buffers<Element>(me.rank, me.nranks, work, channel, state.slots);
        agreed = !minds || Handshake(me, state).take_leave() ? USE_BUFFERS : ABORTED;
    }
    if (agreed == ABORTED) Handshake(me, state).withdraw(work);
    return Team::any(agreed == ABORTED) ? ABORTED : agreed;
}
