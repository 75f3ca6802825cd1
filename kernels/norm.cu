// Two kernels of comm_all_reduce_norm. In the latency protocol's place is the fused one-shot, and
// in the bandwidth protocol's a separate norm, which follows an ordinary all-reduce.
#include "norm_one_shot.cuh"

// A block takes one row at a time. A warp takes its tiles in one batch if `is_short`. Otherwise it
// takes up to four, and reads the new residual back for the second pass. The result is false if the
// all-reduce has failed, which is read along with the row to spare a round trip to memory.
template <class Element, bool aligned, bool is_short>
DEVICE bool norm_rows(const gpu_norm &arguments, PartialTotals &partials) {
    using Share = RowShare<Element, NORM_BATCH_TILES, aligned>;
    const norm_call &call = arguments.call;
    const uint64_t *failure = &arguments.direct.me.status->failure_noted;
    uint32_t tiles_each = is_short ? uint32_t(NORM_BATCH_TILES) : arguments.tiles_each;
    uint32_t first_tile = thread_index() / WARP_THREADS * tiles_each;
    RowTeam team = {partials, 0, arguments.team_warps, 0};
    typename Share::Lines lines, residual, weights;
    await_previous_kernel();
    admit_next_kernel();
    float fixed_scale = fixed_scale_of(call);
    FOR_ROLLED (uint64_t row = block_index(); row < call.tokens; row += block_count()) {
        uint64_t has_failed = thread_index() == 0 ? load_relaxed(failure) : 0;
        RowTotals totals = {0, 0};
        float pair = 0;
        FOR_ROLLED (uint32_t tile = 0; tile < tiles_each; tile += NORM_BATCH_TILES) {
            Share share(arguments, first_tile + tile);
            share.load(arguments.direct.work.output, row, lines);
            share.load_residual(row, residual);
            share.load_weights(weights);
            share.add_residual(row, lines, residual);
            RowTotals batch = share.totals_of(lines, weights);
            totals.largest = fmaxf(totals.largest, batch.largest);
            pair += batch.squares;
            if (tile & NORM_BATCH_TILES) totals.squares += pair, pair = 0;
        }
        totals.squares += pair;
        if (!team.add_warps(totals, call.per_token, [&] { return block_any(has_failed); }))
            return false;
        norm_factors factors = factors_of(call, totals, fixed_scale);
        FOR_ROLLED (uint32_t tile = 0; tile < tiles_each; tile += NORM_BATCH_TILES) {
            Share share(arguments, first_tile + tile);
            if (tiles_each > NORM_BATCH_TILES) {
                share.load(call.new_residual, row, lines);
                share.load_weights(weights);
            }
            share.store_normed(row, lines, weights, factors);
        }
    }
    return true;
}

template <class Element>
DEVICE bool norm_any_rows(const gpu_norm &arguments) {
    BLOCK_SHARED PartialTotals partials;
    if (!norm_is_aligned(&arguments.call, arguments.direct.work.output))
        return norm_rows<Element, false, false>(arguments, partials);
    return arguments.tiles_each == NORM_BATCH_TILES
               ? norm_rows<Element, true, true>(arguments, partials)
               : norm_rows<Element, true, false>(arguments, partials);
}

template <class Element>
DEVICE void run_separate_norm(const gpu_norm &arguments) {
    const gpu_rank &me = arguments.direct.me;
    if (!norm_any_rows<Element>(arguments))
        FOR_ROLLED (uint64_t row = block_index(); row < arguments.call.tokens; row += block_count())
            poison_rows(arguments.call, row, 1);
    block_any(false);
    if (thread_index() != 0) return;
    tell_proxy(me, COLLECTIVE_EXITS);
    count_block_done(me);
}

// Two blocks of the separate kernel share a multiprocessor, so that one loads while the other
// stores.
#define NORM_KERNELS(type, Element)                                                                \
    COMM_KERNEL(norm_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_norm) {                     \
        run_one_shot_norm<Element>(arguments);                                                     \
    }                                                                                              \
    KERNEL(ncclKernel_libcomm_norm_bandwidth_##type, BLOCK_THREADS, 2, gpu_norm) {                 \
        run_separate_norm<Element>(arguments);                                                     \
    }
FOR_EACH_NORM_TYPE(NORM_KERNELS)
