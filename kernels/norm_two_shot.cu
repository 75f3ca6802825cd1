// A two-shot all-reduce and the norm in one kernel, for 4 or 8 ranks. A piece is a number of whole
// rows, and every rank owns a share of the columns. So a single row keeps a block busy, and the
// thread that sends a line to its owner is also the one that gets its sum back.
//
// The control warp is that of direct_single.cuh. The others form up to four teams, which take the
// rows of a piece in turn.
#include "direct_single.cuh"
#include "norm.cuh"
#include <prefetch.cuh>

constexpr int TILES = NORM_TWO_SHOT_TILES;

// The weights would not fit the registers. Their padding is against bank conflicts.
struct SharedRows {
    PartialTotals partials;
    struct alignas(16) {
        uint64_t lines[TILES], padding[2];
    } weights[NORM_FUSED_ROW_BYTES / NORM_LINE_BYTES / TILES]; // for each thread of a team
};

// Of a thread's lines, rank r owns the `owned` that start at r * owned.
template <class Element, int ranks, bool aligned>
struct TwoShotRows {
    static constexpr int owned = TILES / ranks, peers = ranks - 1;
    using Share = RowShare<Element, TILES, aligned>;
    using OwnShare = RowShare<Element, owned, aligned>;
    using Sums = typename Share::Sums;
    using Lines = typename Share::Lines;
    using OwnLines = typename OwnShare::Lines;
    using PeerLines = OwnLines[peers];

    const gpu_norm &arguments;
    const gpu_rank &me;
    const Slots *slots;
    SharedRows &shared;
    uint32_t team_index, warp; // The warp is counted within its team.
    Share share;
    RowTeam team;

    DEVICE TwoShotRows(const gpu_norm &launch, const Slots *phases, SharedRows &memory)
        : arguments(launch), me(launch.direct.me), slots(phases), shared(memory),
          team_index(thread_index() / WARP_THREADS >> lowest_bit(launch.team_warps)),
          warp(thread_index() / WARP_THREADS & (launch.team_warps - 1)),
          share(launch, warp * TILES), team{memory.partials, team_index * launch.team_warps,
                                            launch.team_warps, 0} {}

    DEVICE Lines &weights() const {
        return shared.weights[warp * WARP_THREADS + lane_index()].lines;
    }

    // ---- Slots. A thread that has any line of the row moves all of its lines. ----

    DEVICE uint32_t slot_offset(uint32_t index) const {
        return 2 * (index * (norm_two_shot_row_bytes(share.call.row_bytes) / ranks) +
                    warp * owned * NORM_TILE_BYTES + lane_index() * NORM_LINE_BYTES);
    }

    // Peers are numbered like ranks, but without this one.
    DEVICE int rank_of(int peer) const { return peer + (peer >= me.rank); }

    // line_for(peer, j) gives a payload.
    template <class LineFor>
    DEVICE void send(const Slots &targets, uint32_t index, LineFor line_for) const {
        if (!share.has(0)) return;
        FOR_UNROLLED (int peer = 0; peer < peers; peer++) {
            Slot slot = load_slot(targets.to[rank_of(peer)]);
            char *at = slot.at + slot_offset(index);
            FOR_UNROLLED (int j = 0; j < owned; j++)
                store_words_relaxed(at + 2 * j * NORM_TILE_BYTES,
                                    line_of(line_for(peer, j), slot.flag));
        }
    }

    DEVICE bool receive(const Slots &sources, uint32_t index, PeerLines &lines) const {
        for (uint32_t passes = 0;;) {
            uint32_t wrong = 0;
            FOR_UNROLLED (int peer = 0; peer < peers; peer++) {
                Slot slot = load_slot(sources.from[rank_of(peer)]);
                const char *at = slot.at + slot_offset(index);
                FOR_UNROLLED (int j = 0; j < owned; j++) {
                    Words line = load_words_relaxed(at + 2 * j * NORM_TILE_BYTES);
                    wrong |= wrong_flags(line, slot.flag);
                    lines[peer][j] = payload_of(line);
                }
            }
            if (!wrong) return true;
            if (!keep_waiting(me, passes)) return false;
        }
    }

    // Line j of the share of `rank`.
    DEVICE uint64_t line_from(int rank, int j, const PeerLines &others, const OwnLines &own) const {
        if (rank < peers && rank < me.rank) return others[rank < peers ? rank : 0][j];
        return rank > 0 && rank > me.rank ? others[rank > 0 ? rank - 1 : 0][j] : own[j];
    }

    // ---- The phases ----

    // The first row and the weights are on their way while the links are being loaded.
    DEVICE bool scatter(uint32_t first_row, uint32_t rows, bool is_first_piece) const {
        const char *input = arguments.direct.work.input;
        Lines lines;
        await_previous_kernel();
        share.load(input, first_row + (team_index < rows ? team_index : 0), lines);
        if (is_first_piece && team_index == 0) {
            Lines loaded;
            share.load_weights(loaded);
            FOR_UNROLLED (int k = 0; k < TILES; k++) weights()[k] = loaded[k];
        }
        if (block_any(false)) return false;
        FOR_ROLLED (uint32_t index = team_index; index < rows;) {
            send(slots[0], index, [&](int peer, int j) {
                return peer < me.rank ? lines[peer * owned + j] : lines[(peer + 1) * owned + j];
            });
            if ((index += arguments.teams) < rows) share.load(input, first_row + index, lines);
        }
        return true;
    }

    // The registers have no room for a row's residual until its sums are due, so it waits in L2.
    DEVICE void prefetch_residual(uint64_t row) const {
        const norm_call &call = share.call;
        uint32_t at = (warp * WARP_THREADS + lane_index()) * sizeof(Lines);
        if (call.residual && at < call.row_bytes)
            prefetch(call.residual + row * call.row_bytes + at);
    }

    // Adds the lines that this rank owns in rank order, and sends their sums to all others.
    DEVICE bool fold(uint32_t first_row, uint32_t index, OwnLines &own) const {
        if constexpr (ranks == 4) prefetch_residual(first_row + index); // It slows 8 ranks.
        if (!share.has(0)) return true;
        PeerLines others;
        OwnShare(arguments, warp * TILES + me.rank * owned)
            .load(arguments.direct.work.input, first_row + index, own);
        if (!receive(slots[1], index, others)) return false;
        FOR_UNROLLED (int j = 0; j < owned; j++) {
            Sums sums = Sums::of(line_from(0, j, others, own));
            FOR_UNROLLED (int rank = 1; rank < ranks; rank++)
                sums.template fold<COMM_SUM>(Sums::of(line_from(rank, j, others, own)));
            own[j] = sums.rounded();
        }
        send(slots[1], index, [&](int, int j) { return own[j]; });
        return true;
    }

    // The whole team calls this, and learns whether any of it has stopped `going`.
    DEVICE bool finish(uint32_t first_row, uint32_t index, const OwnLines &own, bool going) {
        const norm_call &call = share.call;
        Lines lines, residual;
        PeerLines others = {};
        share.load_residual(first_row + index, residual);
        float fixed_scale = fixed_scale_of(call);
        if (share.has(0)) going &= receive(slots[2], index, others);
        FOR_UNROLLED (int k = 0; k < TILES; k++)
            lines[k] = line_from(k / owned, k % owned, others, own);
        share.add_residual(first_row + index, lines, residual);
        RowTotals totals = share.totals_of(lines, weights());
        if (!team.add_warps(totals, call.per_token,
                            [&] { return norm_team_any(team_index, team.warps, !going); }))
            return false;
        share.store_normed(first_row + index, lines, weights(),
                           factors_of(call, totals, fixed_scale));
        return true;
    }

    // A team folds its next row while the sums of the last one are on their way.
    DEVICE bool move_piece(uint32_t piece) {
        uint32_t first_row = piece * arguments.piece_rows, rows = rows_from(arguments, first_row);
        if (!scatter(first_row, rows, piece == block_index())) return false;
        OwnLines last = {}, own = {};
        bool going = true;
        FOR_ROLLED (uint32_t index = team_index; index < rows + arguments.teams;
                    index += arguments.teams) {
            if (index < rows) going = going && fold(first_row, index, own);
            if (index >= arguments.teams &&
                !(going = finish(first_row, index - arguments.teams, last, going)))
                break;
            FOR_UNROLLED (int j = 0; j < owned; j++) last[j] = own[j];
        }
        return !block_any(!going);
    }

    DEVICE bool run() {
        return move_each_piece<false>(arguments.direct.work,
                                      [&](uint32_t piece) { return move_piece(piece); });
    }
};

template <class Element, int ranks>
DEVICE bool norm_rows_of(const gpu_norm &arguments, const Slots *slots, SharedRows &shared) {
    return norm_is_aligned(&arguments.call, arguments.direct.work.input)
               ? TwoShotRows<Element, ranks, true>(arguments, slots, shared).run()
               : TwoShotRows<Element, ranks, false>(arguments, slots, shared).run();
}

template <class Element>
DEVICE void run_two_shot_norm(const gpu_norm &arguments) {
    BLOCK_SHARED SharedRows shared;
    run_direct_single<false>(
        arguments.direct,
        [&](const Slots *slots) {
            return arguments.direct.me.nranks == 4
                       ? norm_rows_of<Element, 4>(arguments, slots, shared)
                       : norm_rows_of<Element, 8>(arguments, slots, shared);
        },
        [&] { poison_rows(arguments.call, 0, arguments.call.tokens); });
}

#define TWO_SHOT_NORM_KERNEL(type, Element)                                                        \
    COMM_KERNEL(norm_two_shot_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_norm) {            \
        run_two_shot_norm<Element>(arguments);                                                     \
    }
FOR_EACH_NORM_TYPE(TWO_SHOT_NORM_KERNEL)
