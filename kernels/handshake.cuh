// The handshake of zero_copy.h. Lane p of the control warp exchanges an offer and a done flag with
// rank p. Both have their own words in fifo_control, so they take no slot.
#pragma once

#include "channel.cuh"

enum Agreement { ABORTED, USE_FIFOS, USE_BUFFERS };

// Gives where this lane's rank counts the offsets of `place` from, or NULL if that is not mapped.
DEVICE char *resolve(const mapped_buffer *table, const buffer_place &place) {
    if (place.base) return place.base + lane_index() * place.stride;
    if (!table || !place.id) return nullptr;
    const mapped_buffer *entry = &table[mapped_buffer_index(lane_index(), place.id)];
    if (load_acquire(&entry->id) != place.id) return nullptr;
    return reinterpret_cast<char *>(load_relaxed(reinterpret_cast<const uint64_t *>(&entry->base)));
}

// A whole team calls this. It points `slots` at the peers' memory that has the same ids as this
// rank's, or at NULL. No kernel writes the table of mappings, so this need not wait for the
// previous one.
DEVICE void find_matching_mappings(const gpu_collectives &arguments, Slots &slots) {
    int rank = lane_index(), warp = Team::thread() / WARP_THREADS;
    if (rank >= arguments.me.nranks) return;
    if (warp == 0) slots.from[rank].at = resolve(arguments.mappings, arguments.offer.input);
    if (warp == 1) slots.to[rank].at = resolve(arguments.mappings, arguments.offer.output);
}

struct Handshake {
    // A done flag holds the operation's sequence number, with this bit if the rank has given up.
    static constexpr uint64_t WITHDRAWN = 1ULL << 63;
    // The id of the input travels with this bit if the offer `is_symmetric`.
    static constexpr uint64_t SYMMETRIC = 1ULL << 62;

    const gpu_rank &me;
    const gpu_link &from;
    int peer;
    bool has_peer;
    uint64_t sequence;
    fifo_header stamp;
    fifo_control *inbox, *outbox;

    // Each lane passes its own two links. The channel has `finished` so many collectives.
    DEVICE Handshake(const gpu_rank &rank, const gpu_link &from_peer, const gpu_link &to_peer,
                     uint64_t finished, fifo_header of_work)
        : me(rank), from(from_peer), peer(lane_index()),
          has_peer(peer < me.nranks && peer != me.rank), sequence(finished + 1), stamp(of_work),
          inbox(from.end.control), outbox(to_peer.end.control) {}

    DEVICE Handshake(const gpu_rank &rank, const ChannelState &state)
        : Handshake(rank, state.from[lane_index()], state.to[lane_index()], state.sequence,
                    state.stamp) {}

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

    static DEVICE uint64_t input_word(const offer &mine) {
        return mine.input.id | (mine.is_symmetric ? SYMMETRIC : 0);
    }

    DEVICE void send(const offer &mine, bool is_empty) const {
        uint64_t words[] = {is_empty ? 0 : offer_signature(stamp), input_word(mine), mine.output.id,
                            mine.input.offset, mine.output.offset};
        FOR_UNROLLED (int i = 0; i < FIFO_OFFER_LINES; i++)
            store_words_relaxed_if(has_peer, &outbox->offer[i], line_of(words[i], flag()));
    }

    // Waits for every peer's offer, and leaves it in `words`. A different offer, or a slot on the
    // FIFO, means that all use the FIFOs. Offsets may differ unless the match must be `exact`.
    template <bool exact>
    DEVICE Agreement receive(const offer &mine, uint64_t (&words)[FIFO_OFFER_LINES]) const {
        bool declined = false;
        bool going = warp_wait(me, WAIT_COLLECTIVE, [&] {
            bool received = true, differs = false;
            if (has_peer) {
                Words header = load_words_relaxed(fifo_header_at(inbox, from.slot));
                uint64_t done_flag = load_relaxed(&inbox->done_flag);
                received = has_offer(words);
                uint64_t bits =
                    (words[OFFER_SIGNATURE] ^ offer_signature(stamp)) |
                    (words[OFFER_OUTPUT_ID] ^ mine.output.id) |
                    ((words[OFFER_INPUT_ID] ^ input_word(mine)) & (exact ? ~0ULL : ~SYMMETRIC));
                if (exact)
                    bits |= (words[OFFER_INPUT] ^ mine.input.offset) |
                            (words[OFFER_OUTPUT] ^ mine.output.offset);
                differs = received && bits;
                if (fifo_has_arrived({header.low, header.high}, from.slot))
                    differs |= has_arrived<true>(me, from, stamp);
                received &= done_flag != (sequence | WITHDRAWN);
            }
            declined = warp_ballot(differs);
            return received || declined ? -1 : peer;
        });
        return !going ? ABORTED : declined ? USE_FIFOS : USE_BUFFERS;
    }

    // If the ranks agree, `slots` then point at the other ranks' buffers.
    DEVICE Agreement agree(const offer &mine, bool must_answer, Slots &slots) const {
        Slot &input = slots.from[peer], &output = slots.to[peer];
        bool is_empty = warp_ballot(!mine.yes || (has_peer && ((mine.input.id && !input.at) ||
                                                               (mine.output.id && !output.at))));
        if (is_empty && !must_answer) return USE_FIFOS;
        send(mine, is_empty);
        uint64_t words[FIFO_OFFER_LINES];
        Agreement agreed = is_empty ? USE_FIFOS : receive<false>(mine, words);
        if (agreed == USE_BUFFERS && has_peer) {
            input.at += words[OFFER_INPUT];
            output.at += words[OFFER_OUTPUT];
        }
        return agreed;
    }

    // Like `agree`, for windows that all ranks must pass with the same offsets. All see all offers,
    // and so come to the same answer.
    DEVICE Agreement agree_on_offsets(const offer &mine) const {
        send(mine, false);
        uint64_t words[FIFO_OFFER_LINES];
        return receive<true>(mine, words);
    }

    // A peer that has declined may have gone on to later handshakes.
    DEVICE bool is_done(uint64_t done_flag) const {
        return done_flag == sequence || (done_flag & ~WITHDRAWN) > sequence;
    }

    // No rank may go on while another still reads its offer, or reads or writes its buffers.
    DEVICE bool exchange_done_flags() const {
        fence_release();
        if (has_peer) store_relaxed(&outbox->done_flag, sequence);
        return warp_wait(me, WAIT_COLLECTIVE, [&] {
            return has_peer && !is_done(load_acquire(&inbox->done_flag)) ? peer : -1;
        });
    }

    // Withdraws the offer after an abort. From then on no peer starts its moves, and none that has
    // read the poison can succeed. If all ranks have offered, peers may already be moving data, and
    // the poison has to wait for them. Their moves wait for nothing, so they finish soon unless
    // they have died.
    DEVICE void withdraw(const work &work) const {
        if (has_peer) store_relaxed(&outbox->done_flag, sequence | WITHDRAWN);
        fence_release();
        sleep_ns(UNFENCED_STORES_NS);
        uint64_t words[FIFO_OFFER_LINES];
        if (warp_ballot(has_peer && !has_offer(words))) return;
        constexpr uint64_t TIMEOUT_NS = 500000000; // A nanosecond is added for each byte.
        uint64_t end_ns = clock_ns() + TIMEOUT_NS + work.total_bytes;
        while (warp_ballot(has_peer && (load_acquire(&inbox->done_flag) & ~WITHDRAWN) < sequence) &&
               !warp_ballot(clock_ns() > end_ns))
            spin_again();
    }
};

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

// A whole team calls this, with its links to all ranks loaded. If it returns USE_BUFFERS, the
// channel's part of the work is done.
template <class Element>
DEVICE Agreement try_handshake(const gpu_collectives &arguments, const work &work, int channel,
                               ChannelState &state) {
    const gpu_rank &me = arguments.me;
    bool is_control = Team::is_control_warp();
    Agreement agreed =
        is_control ? Handshake(me, state).agree(arguments.offer, work.must_answer, state.slots)
                   : USE_FIFOS;
    if (Team::any(agreed == USE_BUFFERS)) {
        // The peers' blocks are running now, so the next kernel cannot take their multiprocessors.
        admit_next_kernel();
        move_between_buffers<Element>(me.rank, me.nranks, work, channel, state.slots);
        agreed = !is_control || Handshake(me, state).exchange_done_flags() ? USE_BUFFERS : ABORTED;
    }
    if (agreed == ABORTED) Handshake(me, state).withdraw(work);
    if (is_control && agreed == USE_FIFOS && work_has_root(&work) &&
        !Handshake(me, state).exchange_done_flags())
        agreed = ABORTED;
    return Team::any(agreed == ABORTED) ? ABORTED : agreed;
}
