// A one-shot all-reduce and the norm in one kernel. It sends the same as small_direct.cu does for a
// work whose pieces are whole rows, so a rank with misaligned buffers runs that instead.
//
// The control warp is that of direct_single.cuh. The others form one team or two, which take the
// rows of a piece in turn.
#pragma once

#include "direct_single.cuh"
#include "norm.cuh"

// A thread holds `count` lines of a row.
template <class Element, int count>
struct OneShotRows {
    using Share = RowShare<Element, count, true>;
    using Sums = typename Share::Sums;
    using Lines = typename Share::Lines;

    const gpu_norm &arguments;
    const gpu_rank &me;
    const Slots *slots;
    uint32_t team_index;
    Share share;

    DEVICE uint32_t slot_offset(uint32_t index) const {
        return 2 * (index * share.call.row_bytes + share.offset);
    }

    // Ranks take their peers in different orders, so that they do not all write to one at a time.
    DEVICE void send(uint32_t at, const Lines &lines) const {
        FOR_ROLLED (int distance = 1; distance < me.nranks; distance++) {
            Slot slot = load_slot(slots[0].to[wrap(me.rank + distance, me.nranks)]);
            FOR_UNROLLED (int k = 0; k < count; k++)
                store_words_relaxed_if(share.has(k), slot.at + at + 2 * k * NORM_TILE_BYTES,
                                       line_of(lines[k], slot.flag));
        }
    }

    // Waits for the thread's lines from `line` on, from `peers` of the peers that start at `first`.
    // Peers are numbered like ranks, but without this one. The slots stay in shared memory, which
    // leaves the registers to the lines.
    template <int width, int part>
    DEVICE bool gather(uint32_t at, int line, int first, int peers,
                       Words (&lines)[width][part]) const {
        auto slot_at = [&](int s) {
            return load_slot(slots[1].from[first + s + (first + s >= me.rank)]);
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
            if (!gather(at, line, first, peers - first, lines)) return false;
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
            Words other[1][count];
            bool going = gather(at, 0, 0, 1, other);
            FOR_UNROLLED (int k = 0; k < count; k++)
                own[k] = fold_two<Element, COMM_SUM>(own[k], payload_of(other[0][k]));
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
    DEVICE bool send_rows(uint32_t first_row, uint32_t rows) const {
        const char *input = arguments.direct.work.input;
        Lines lines = {};
        await_previous_kernel();
        if (team_index < rows) share.load(input, first_row + team_index, lines);
        if (block_any(false)) return false;
        FOR_ROLLED (uint32_t index = team_index; index < rows;) {
            send(slot_offset(index), lines);
            if ((index += arguments.teams) < rows) share.load(input, first_row + index, lines);
        }
        return true;
    }

    DEVICE bool finish_row(uint32_t index, uint32_t row, RowTeam &team) const {
        // With eight lines, the registers have no room for the weights while a sum is made.
        constexpr bool loads_early = count < 8;
        const norm_call &call = share.call;
        Lines lines, residual, weights;
        share.load(arguments.direct.work.input, row, lines);
        share.load_residual(row, residual);
        if (loads_early) share.load_weights(weights);
        float fixed_scale = fixed_scale_of(call);
        bool going = sum(slot_offset(index), lines);
        if (!loads_early) share.load_weights(weights);
        share.add_residual(row, lines, residual);
        RowTotals totals = share.totals_of(lines, weights);
        if (!team.add_warps(totals, call.per_token,
                            [&] { return norm_team_any(team_index != 0, team.warps, !going); }))
            return false;
        share.store_normed(row, lines, weights, factors_of(call, totals, fixed_scale));
        return true;
    }

    DEVICE bool move_piece(uint32_t piece, RowTeam &team) const {
        uint32_t first_row = piece * arguments.piece_rows, rows = rows_from(arguments, first_row);
        if (!send_rows(first_row, rows)) return false;
        bool going = true;
        FOR_ROLLED (uint32_t index = team_index; going && index < rows; index += arguments.teams)
            going = finish_row(index, first_row + index, team);
        return !block_any(!going);
    }

    static DEVICE bool run(const gpu_norm &arguments, const Slots *slots, PartialTotals &partials) {
        uint32_t warp = thread_index() / WARP_THREADS, index = warp >= arguments.team_warps;
        uint32_t first_warp = index * arguments.team_warps;
        OneShotRows rows = {arguments, arguments.direct.me, slots, index,
                            Share(arguments, (warp - first_warp) * count)};
        RowTeam team = {partials, first_warp, arguments.team_warps, 0};
        return move_each_piece<false>(arguments.direct.work,
                                      [&](uint32_t piece) { return rows.move_piece(piece, team); });
    }
};

template <class Element>
DEVICE void run_one_shot_norm(const gpu_norm &arguments) {
    BLOCK_SHARED PartialTotals partials;
    run_direct_single<false>(
        arguments.direct,
        [&](const Slots *slots) {
            if (arguments.tiles_each == 2)
                return OneShotRows<Element, 2>::run(arguments, slots, partials);
            if (arguments.tiles_each == 4)
                return OneShotRows<Element, 4>::run(arguments, slots, partials);
            return OneShotRows<Element, 8>::run(arguments, slots, partials);
        },
        [&] { poison_rows(arguments.call, 0, arguments.call.tokens); });
}
