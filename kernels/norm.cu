// The kernels of comm_all_reduce_norm. In the latency protocol's place is the fused kernel, and in
// the bandwidth protocol's a separate one, which follows an ordinary all-reduce.
#include "norm_fused.cuh"

// A block takes one row at a time. A warp takes its tiles in up to four batches, and reads the new
// residual back for the second pass.
template <class Element, bool aligned>
DEVICE void norm_rows(const gpu_norm &arguments, PartialTotals &partials) {
    using Share = RowShare<Element, NORM_BATCH_TILES, aligned>;
    const norm_call &call = arguments.call;
    uint32_t first_tile = thread_index() / WARP_THREADS * arguments.tiles_each;
    RowTeam team = {partials, 0, arguments.team_warps, 0};
    typename Share::Lines lines, residual, weights;
    float fixed_scale = fixed_scale_of(call);
    FOR_ROLLED (uint64_t row = block_index(); row < call.tokens; row += block_count()) {
        RowTotals totals = {0, 0};
        float pair = 0;
        FOR_ROLLED (uint32_t tile = 0; tile < arguments.tiles_each; tile += NORM_BATCH_TILES) {
            Share share(call, first_tile + tile);
            share.load(arguments.direct.work.output, row, lines);
            share.load_residual(row, residual);
            share.load(call.weight, 0, weights);
            share.add_residual(row, lines, residual);
            RowTotals batch = share.totals_of(lines, weights);
            totals.largest = fmaxf(totals.largest, batch.largest);
            pair += batch.squares;
            if (tile & NORM_BATCH_TILES) totals.squares += pair, pair = 0;
        }
        totals.squares += pair;
        team.total(totals, call.per_token, [] { return block_any(false); });
        norm_factors factors = norm_factors_of(&call, totals.squares, totals.largest, fixed_scale);
        FOR_ROLLED (uint32_t tile = 0; tile < arguments.tiles_each; tile += NORM_BATCH_TILES) {
            Share share(call, first_tile + tile);
            if (arguments.tiles_each > NORM_BATCH_TILES) {
                share.load(call.new_residual, row, lines);
                share.load(call.weight, 0, weights);
            }
            share.store_normed(row, lines, weights, factors);
        }
    }
}

template <class Element>
DEVICE void run_separate_norm(const gpu_norm &arguments) {
    BLOCK_SHARED PartialTotals partials;
    const gpu_rank &me = arguments.direct.me;
    await_previous_kernel();
    admit_next_kernel();
    if (load_relaxed(&me.status->failure_noted)) {
        FOR_ROLLED (uint64_t row = block_index(); row < arguments.call.tokens; row += block_count())
            poison_rows(arguments.call, row, 1);
    } else if (norm_is_aligned(&arguments.call, arguments.direct.work.output)) {
        norm_rows<Element, true>(arguments, partials);
    } else {
        norm_rows<Element, false>(arguments, partials);
    }
    block_any(false);
    if (thread_index() != 0) return;
    tell_proxy(me, COLLECTIVE_EXITS);
    count_block_done(me);
}

#define NORM_KERNELS(type, Element)                                                                \
    COMM_KERNEL(norm_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_norm) {                     \
        run_fused_norm<Element>(arguments);                                                        \
    }                                                                                              \
    COMM_KERNEL(norm_bandwidth_##type, BLOCK_THREADS, gpu_norm) {                                  \
        run_separate_norm<Element>(arguments);                                                     \
    }
NORM_KERNELS(float16, Float16)
NORM_KERNELS(bfloat16, BFloat16)
NORM_KERNELS(float32, Plain<float>)
