// A one-shot all-reduce and the norm in one kernel, for so few rows that each can have several
// blocks. A block takes a slice of a row, and each thread one line of it, as in tiny_direct.cu. The
// blocks of a row then exchange the totals of their slices through this rank's own memory.
#include "norm.cuh"
#include "tiny.cuh"

constexpr uint32_t SLICE_WARPS = NORM_SLICE_BYTES / NORM_TILE_BYTES;
static_assert(NORM_FUSED_ROW_BYTES / NORM_SLICE_BYTES <= SLICE_WARPS, "a warp for each slice");

// Replaces the own line by its sum over all ranks, in rank order.
template <class Element>
DEVICE bool sum_line(const gpu_direct_single &direct, const Slots *slots, uint64_t &own) {
    uint32_t others = direct.phases[0].to, at = thread_index() * LINE_PAYLOAD_BYTES;
    RankLines lines;
    send_lines(slots[0], others, at, [&](int) { return own; });
    if (!await_lines(direct.me, slots[1], others, at, own, lines)) return false;
    own = fold_lines<Element>(direct.work, direct.me.nranks, lines).rounded();
    return true;
}

// Warp w swaps this block's totals for those of slice w. A magnitude has no sign, so its sign bit
// shows that the word has arrived.
DEVICE bool swap_totals(const gpu_norm &arguments, uint32_t slice, RowTotals &totals) {
    constexpr uint64_t ARRIVED = 1ULL << 63;
    uint32_t other = thread_index() / WARP_THREADS;
    if (other >= arguments.slices) totals = {0, 0};
    if (other >= arguments.slices || other == slice) return true;
    gpu_slice_totals *own = arguments.slice_totals + block_index();
    store_relaxed(&(own - slice + other)->words[slice][lane_index()],
                  same_bits<uint64_t>(totals) | ARRIVED);
    uint64_t *at = &own->words[other][lane_index()], word;
    for (uint32_t passes = 0; !(word = load_relaxed(at));)
        if (!keep_waiting(arguments.direct.me, passes)) return false;
    store_relaxed(at, 0);
    totals = same_bits<RowTotals>(word & ~ARRIVED);
    return true;
}

// The inputs are on their way while the links are being loaded.
template <class Element, bool aligned>
DEVICE bool norm_slice(const gpu_norm &arguments, const Slots *slots, PartialTotals &partials) {
    const gpu_direct_single &direct = arguments.direct;
    const norm_call &call = arguments.call;
    uint32_t row = block_index() / arguments.slices, slice = block_index() % arguments.slices;
    RowTeam team = {partials, 0, SLICE_WARPS, 0};
    RowShare<Element, 1, aligned> share(arguments,
                                        slice * team.warps + thread_index() / WARP_THREADS);
    uint64_t line[1], residual[1], weights[1];
    await_previous_kernel();
    share.load(direct.work.input, row, line);
    share.load_residual(row, residual);
    share.load_weights(weights);
    float fixed_scale = fixed_scale_of(call);
    if (block_any(false)) return false;

    bool going = sum_line<Element>(direct, slots, *line);
    share.add_residual(row, line, residual);
    RowTotals totals = share.totals_of(line, weights);
    auto add_warps = [&](bool is_ready) {
        return team.add_warps(totals, call.per_token,
                              [&] { return norm_team_any(0, team.warps, !is_ready); });
    };
    going = add_warps(going) && add_warps(swap_totals(arguments, slice, totals));
    if (going) share.store_normed(row, line, weights, factors_of(call, totals, fixed_scale));
    return !block_any(!going);
}

template <class Element>
DEVICE bool norm_any_slice(const gpu_norm &arguments, const Slots *slots) {
    BLOCK_SHARED PartialTotals partials;
    return norm_is_aligned(&arguments.call, arguments.direct.work.input)
               ? norm_slice<Element, true>(arguments, slots, partials)
               : norm_slice<Element, false>(arguments, slots, partials);
}

#define SLICED_NORM_KERNEL(type, Element)                                                          \
    COMM_KERNEL(norm_sliced_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_norm) {              \
        run_direct_single<true>(                                                                   \
            arguments.direct,                                                                      \
            [&](const Slots *slots) { return norm_any_slice<Element>(arguments, slots); },         \
            [&] { poison_rows(arguments.call, 0, arguments.call.tokens); });                       \
    }
FOR_EACH_NORM_TYPE(SLICED_NORM_KERNEL)
