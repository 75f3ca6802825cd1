// Ends a dispatch: copies the tokens that have arrived to the rows of their experts. Each block
// counts all choices for itself, which tells it where those of its own share go; see permute.cuh.
#include "permute.cuh"

#include "engine/moe/dispatch.h"

struct BlockState {
    row_table table;
    ReceivedRows received;
    // By expert. After the count, `next` holds the row for the expert's next choice in the share.
    uint32_t next[MOE_PERMUTED_KEYS], later[MOE_PERMUTED_KEYS], ends[MOE_PERMUTED_KEYS];
    int32_t experts[TABLE_LINKS]; // of the table's links
};

// Counts the choices before the share in `next`, and all others in `later`.
DEVICE void count_choices(const moe_run *run, BlockState &state, span share) {
    constexpr uint32_t IN_FLIGHT = 16;
    uint32_t stride = BLOCK_THREADS / NRANKS, source = thread_index() / stride;
    if (source >= NRANKS) return;
    uint32_t first = state.received.firsts[source];
    uint32_t choices = (state.received.firsts[source + 1] - first) * TOP_K;
    uint32_t earlier = (larger(share.first, first) - first) * TOP_K;
    const int32_t *all = IN_WINDOW(int32_t, experts) + window_row(run, source, 0) * TOP_K;
    FOR_ROLLED (uint32_t at = thread_index() % stride; at < choices; at += IN_FLIGHT * stride) {
        int32_t experts[IN_FLIGHT];
        FOR_UNROLLED (uint32_t i = 0; i < IN_FLIGHT; i++)
            experts[i] = all[smaller(at + i * stride, choices - 1)];
        FOR_UNROLLED (uint32_t i = 0; i < IN_FLIGHT; i++)
            if (at + i * stride < choices && experts[i] >= 0)
                local_add((at + i * stride < earlier ? state.next : state.later) + experts[i], 1);
    }
}

// Gives each expert its rows, and describes all that hold no token. Returns false if they do not
// fit.
DEVICE bool place_experts(const moe_run *run, BlockState &state) {
    uint32_t expert = thread_index(), count = state.next[expert] + state.later[expert], used;
    uint32_t start =
        moe_scan(run->threads, divide_up(count, LAYOUT->alignment) * LAYOUT->alignment, &used);
    if (used > LAYOUT->max_rows) return moe_refuse(run, MOE_TOO_MANY_ROWS, used, LAYOUT->max_rows);
    state.next[expert] += start;
    state.ends[expert] = start + count;
    if (block_index() == 0 && expert < uint32_t(LAYOUT->local_experts)) {
        IN_HANDLE(int32_t, expert_starts)[expert] = int32_t(start);
        IN_HANDLE(int32_t, expert_counts)[expert] = int32_t(count);
        if (CALL->row_counts) CALL->row_counts[expert] = int32_t(count);
    }
    FOR_ROLLED (uint32_t row = used + block_index() * BLOCK_THREADS + thread_index();
                row < LAYOUT->max_rows; row += run->blocks * BLOCK_THREADS)
        describe_choice(run, row, -1, 0);
    return true;
}

// The whole block calls this, each thread for its link of the table. Gives the link's target.
DEVICE int32_t take_target(const moe_run *run, BlockState &state, bool is_used, uint64_t choice) {
    int32_t expert = is_used ? IN_WINDOW(int32_t, experts)[choice] : -1, target = -1;
    float weight = is_used ? IN_WINDOW(float, weights)[choice] : 0;
    state.experts[thread_index()] = expert;
    block_any(false);
    if (expert >= 0) {
        target = int32_t(state.next[expert]);
        for (uint32_t i = 0; i < thread_index(); i++) target += state.experts[i] == expert;
        describe_choice(run, target, expert, weight);
    }
    block_any(false);
    if (expert >= 0) local_add(state.next + expert, 1);
    if (is_used) IN_HANDLE(int32_t, targets)[choice] = target;
    return target;
}

DEVICE void copy_table(const moe_run *run, BlockState &state, span rows) {
    uint32_t index = thread_index() / TOP_K, k = thread_index() % TOP_K;
    uint32_t number = rows.first + smaller(index, rows.count - 1);
    uint32_t source = state.received.source_of(run, number);
    uint64_t row = state.received.row_of(run, source, number);
    int32_t origin = LAYOUT->may_pull ? IN_WINDOW(int32_t, origins)[row] : -1;
    link_to_target(run, thread_index(),
                   CALL->routes ? take_target(run, state, index < rows.count, row * TOP_K + k)
                                : IN_HANDLE(int32_t, targets)[row * TOP_K + k]);
    if (index < rows.count && k == 0)
        take_delivered(run, index, origin < 0 ? LAYOUT->own_place : int(source),
                       int64_t(origin < 0 ? row : window_row(run, NRANKS, origin)));
    block_any(false);
    moe_job job;
    set_copy(run, &job, rows.count, TOP_K);
    copy_rows(state.table, job.rows, job.width, job.row_bytes);
    copy_scales(run, &job);
}

DEVICE bool run_permute(const moe_run *run, const gpu_rank &me, BlockState &state) {
    uint32_t count = count_of_own_source(run, IN_WINDOW(int32_t, counts));
    if (block_any(thread_index() == 0 && load_relaxed(&me.status->aborted))) return false;
    span share = state.received.divide(run, count, run->blocks);
    if (CALL->routes) {
        if (block_index() == 0) describe_counts(run);
        count_choices(run, state, share);
        block_any(false);
        if (!place_experts(run, state)) return false;
    } else {
        FOR_EACH_THREAD (run, expert, padding_items(run))
            state.ends[expert] = end_of_expert(run, expert);
    }
    block_any(false);
    for_each_table(run, share, [&](span rows) { copy_table(run, state, rows); });
    // The last blocks have the fewest rows.
    FOR_ROLLED (uint32_t expert = run->blocks - 1 - block_index(); expert < padding_items(run);
                expert += run->blocks)
        pad_expert(run, state.ends[expert]);
    return true;
}

// With two blocks on a multiprocessor, one copies while the other counts.
KERNEL(ncclKernel_libcomm_permute_bandwidth_uint8, BLOCK_THREADS, 2, gpu_moe) {
    BLOCK_SHARED BlockState state;
    moe_run run = run_of(arguments, &state.table);
    state.next[thread_index()] = state.later[thread_index()] = 0;
    begin_kernel(arguments.me, TRANSFER_EXITS);
    if (!run_permute(&run, arguments.me, state)) return fail(arguments);
    block_any(false);
    succeed(arguments);
}
