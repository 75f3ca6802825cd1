// The all-reduce and the norm in one kernel. It sends the same as small_direct.cu does for a work
// whose chunks and pieces are whole rows, so a rank with misaligned buffers may run that instead.
//
// The control warp is that of direct_single.cuh. The others form one team or two, which take the
// rows of a piece in turn. In a two-shot, a row's owner sends its sum on before it adds the
// residual, and every rank norms every row.
#pragma once

#include "direct_single.cuh"
#include "norm.cuh"

// A thread holds `count` lines of a row.
template <class Element, int count>
struct FusedRows {
    using Share = RowShare<Element, count, true>;
    using Sums = typename Share::Sums;
    using Lines = typename Share::Lines;

    const gpu_norm &arguments;
    const gpu_rank &me;
    const Slots *slots;
    uint32_t team_index;
    Share share;

    // Row `index` of the piece that belongs to the rank `distance` after this one.
    struct Place {
        int distance;
        uint32_t index;
    };

    DEVICE Place settled(Place place) const {
        FOR_ROLLED (; place.index >= arguments.piece_rows; place.distance++)
            place.index -= arguments.piece_rows;
        return place;
    }

    DEVICE Place after(Place place) const {
        return settled({place.distance, place.index + arguments.teams});
    }

    DEVICE bool is_two_shot() const { return direct_is_two_shot(&arguments.direct.work); }
    DEVICE int chunks() const { return is_two_shot() ? me.nranks : 1; }
    DEVICE int owner_of(Place place) const { return wrap(me.rank + place.distance, me.nranks); }

    // Moves on to the first place that has a row, and returns false if there is none.
    DEVICE bool find_row(uint32_t piece, Place &place, uint32_t &row) const {
        FOR_ROLLED (; place.distance < chunks(); place = after(place)) {
            uint32_t in_chunk = piece * arguments.piece_rows + place.index;
            row = (is_two_shot() ? owner_of(place) * arguments.chunk_rows : 0) + in_chunk;
            if (in_chunk < arguments.chunk_rows && row < uint32_t(share.call.tokens)) return true;
        }
        return false;
    }

    DEVICE uint32_t slot_offset(Place place) const {
        return 2 * (place.index * share.call.row_bytes + share.offset);
    }

    // Sends to the ranks from `distance` after this one, up to but without `end` after it.
    DEVICE void send(const Slots &targets, int distance, int end, uint32_t at,
                     const Lines &lines) const {
        FOR_ROLLED (; distance < end; distance++) {
            Slot slot = load_slot(targets.to[wrap(me.rank + distance, me.nranks)]);
            FOR_UNROLLED (int k = 0; k < count; k++)
                store_words_relaxed_if(share.has(k), slot.at + at + 2 * k * NORM_TILE_BYTES,
                                       line_of(lines[k], slot.flag));
        }
    }

    // Waits for the thread's lines from `line` on, from `peers` of the peers that start at `first`.
    // Peers are numbered like ranks, but without this one. The slots stay in shared memory, which
    // leaves the registers to the lines.
    template <int width, int part>
    DEVICE bool gather(const Slots &sources, uint32_t at, int line, int first, int peers,
                       Words (&lines)[width][part]) const {
        auto slot_at = [&](int s) {
            return load_slot(sources.from[first + s + (first + s >= me.rank)]);
        };
        for (uint32_t passes = 0;;) {
            uint32_t wrong = 0;
            FOR_UNROLLED (int s = 0; s < width; s++) {
                Slot slot = slot_at(s);
                FOR_UNROLLED (int k = 0; k < part; k++) {
                    lines[s][k] = line_of(0, slot.flag);
                    load_words_relaxed_if(s < peers && share.has(line + k),
                                          slot.at + at + 2 * (line + k) * NORM_TILE_BYTES,
                                          lines[s][k]);
                }
            }
            FOR_UNROLLED (int s = 0; s < width; s++)
                FOR_UNROLLED (auto &words : lines[s]) wrong |= wrong_flags(words, slot_at(s).flag);
            if (!wrong) return true;
            if (!keep_waiting(me, passes)) return false;
        }
    }

    DEVICE bool receive(const Slots &sources, uint32_t at, int rank, Lines &result) const {
        Words lines[1][count];
        bool going = gather(sources, at, 0, rank - (rank > me.rank), 1, lines);
        FOR_UNROLLED (int k = 0; k < count; k++) result[k] = payload_of(lines[0][k]);
        return going;
    }

    // Replaces `part` of the own lines by their sums over all ranks, in rank order. It polls
    // `width` peers at a time, and there are no more than `most`.
    template <int part, int width, int most>
    DEVICE bool fold(uint32_t at, int line, Lines &own) const {
        Sums sums[part];
        FOR_UNROLLED (auto &sum : sums)
            FOR_UNROLLED (float &value : sum.at) value = -0.0F;
        auto add_own = [&] {
            FOR_UNROLLED (int k = 0; k < part; k++)
                sums[k].template fold<COMM_SUM>(Sums::of(own[line + k]));
        };
        int peers = me.nranks - 1, first = 0;
        do {
            Words lines[width][part];
            if (!gather(slots[1], at, line, first, peers - first, lines)) return false;
            FOR_UNROLLED (int s = 0; s < width; s++) {
                if (first + s == peers) break;
                if (first + s == me.rank) add_own();
                FOR_UNROLLED (int k = 0; k < part; k++)
                    sums[k].template fold<COMM_SUM>(Sums::of(payload_of(lines[s][k])));
            }
        } while (most > width && (first += width) < peers);
        if (me.rank == peers) add_own();
        FOR_UNROLLED (int k = 0; k < part; k++) own[line + k] = sums[k].rounded();
        return true;
    }

    // As many lines are in flight as the registers hold. Between two ranks the sum is one addition,
    // whose order does not matter.
    DEVICE bool sum(uint32_t at, Lines &own) const {
        constexpr int PEERS = NORM_FUSED_RANKS - 1;
        if (me.nranks == 2) {
            Lines other;
            bool going = receive(slots[1], at, 1 - me.rank, other);
            FOR_UNROLLED (int k = 0; k < count; k++)
                own[k] = fold_two<Element, COMM_SUM>(own[k], other[k]);
            return going;
        }
        if constexpr (count == 2)
            return me.nranks <= 4 ? fold<2, 3, 3>(at, 0, own) : fold<2, 4, PEERS>(at, 0, own);
        else if constexpr (count == 4)
            return me.nranks <= 4 ? fold<4, 3, 3>(at, 0, own) : fold<4, 2, PEERS>(at, 0, own);
        else
            return fold<4, 1, PEERS>(at, 0, own) && fold<4, 1, PEERS>(at, 4, own);
    }

    // The first row is on its way while the links are being loaded.
    DEVICE bool scatter(uint32_t piece) const {
        Place place = settled({is_two_shot(), team_index});
        uint32_t row = 0;
        Lines lines = {};
        bool has_row = find_row(piece, place, row);
        await_previous_kernel();
        if (has_row) share.load(arguments.direct.work.input, row, lines);
        if (block_any(false)) return false;
        while (has_row) {
            send(slots[0], is_two_shot() ? place.distance : 1,
                 is_two_shot() ? place.distance + 1 : me.nranks, slot_offset(place), lines);
            place = after(place);
            has_row = find_row(piece, place, row);
            if (has_row) share.load(arguments.direct.work.input, row, lines);
        }
        return true;
    }

    // The barriers' numbers must be constants; see Team::any.
    DEVICE bool team_any(bool vote) const {
        uint32_t threads = arguments.team_warps * WARP_THREADS;
        return team_index ? barrier_any(2, threads, vote) : barrier_any(1, threads, vote);
    }

    DEVICE bool finish_row(Place place, uint32_t row, RowTeam &team) const {
        // With eight lines, the registers have no room for these while a sum is made.
        constexpr bool loads_early = count < 8;
        const norm_call &call = share.call;
        uint32_t at = slot_offset(place);
        Lines lines, residual, weights;
        if (place.distance == 0) share.load(arguments.direct.work.input, row, lines);
        share.load_residual(row, residual);
        if (loads_early) share.load(call.weight, 0, weights);
        float fixed_scale = fixed_scale_of(call);
        bool going =
            place.distance == 0 ? sum(at, lines) : receive(slots[2], at, owner_of(place), lines);
        if (going && place.distance == 0 && is_two_shot()) send(slots[1], 1, me.nranks, at, lines);
        if (!loads_early) share.load(call.weight, 0, weights);
        share.add_residual(row, lines, residual);
        RowTotals totals = share.totals_of(lines, weights);
        if (!team.total(totals, call.per_token, [&] { return team_any(!going); })) return false;
        share.store_normed(row, lines, weights,
                           norm_factors_of(&call, totals.squares, totals.largest, fixed_scale));
        return true;
    }

    DEVICE bool move_piece(uint32_t piece, RowTeam &team) const {
        if (!scatter(piece)) return false;
        bool going = true;
        uint32_t row = 0;
        FOR_ROLLED (Place place = settled({0, team_index}); going && find_row(piece, place, row);
                    place = after(place))
            going = finish_row(place, row, team);
        return !block_any(!going);
    }

    static DEVICE bool run(const gpu_norm &arguments, const Slots *slots, PartialTotals &partials) {
        uint32_t warp = thread_index() / WARP_THREADS, index = warp >= arguments.team_warps;
        uint32_t first_warp = index * arguments.team_warps;
        FusedRows rows = {arguments, arguments.direct.me, slots, index,
                          Share(arguments.call, (warp - first_warp) * count)};
        RowTeam team = {partials, first_warp, arguments.team_warps, 0};
        return move_each_piece<false>(arguments.direct.work,
                                      [&](uint32_t piece) { return rows.move_piece(piece, team); });
    }
};

template <class Element>
DEVICE void run_fused_norm(const gpu_norm &arguments) {
    BLOCK_SHARED PartialTotals partials;
    run_direct_single<false>(
        arguments.direct,
        [&](const Slots *slots) {
            if (arguments.tiles_each == 2)
                return FusedRows<Element, 2>::run(arguments, slots, partials);
            if (arguments.tiles_each == 4)
                return FusedRows<Element, 4>::run(arguments, slots, partials);
            return FusedRows<Element, 8>::run(arguments, slots, partials);
        },
        [&] { poison_rows(arguments.call, 0, arguments.call.tokens); });
}
