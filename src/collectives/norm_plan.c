#include "collectives/norm_plan.h"
#include <sys/param.h>

/* These are estimates from the kernels' instructions and round trips to memory. A block of the
 * fused kernel takes a fixed time for each row, and more for its bytes. It takes two short
 * rows at once. */
static const float FUSED_ROW_US = 0.3F, FUSED_ROW_GIGABYTES_S = 30;
/* The separate kernel starts, and then reads two arrays and writes two. */
static const float SEPARATE_START_US = 2, SEPARATE_GIGABYTES_S = 500;

enum { PIECE_ALIGNMENT = 16 };

/* One-shot and two-shot use the same links, for all kinds. */
static int direct_channels(const struct choices *choices, bool latency) {
    int most = 0;
    for (int index = 0; index < algorithm_count; index++)
        for (int kind = 0; kind < COLLECTIVE_KINDS && algorithms[index].has_direct_single_kernels;
             kind++)
            most = MAX(most, choices->channels[kind][index][latency]);
    return most;
}

/* The channels on which the variant has links. Blocks beyond plan.waiting_blocks need a gate. */
static int channels_of(const struct link_plan *link_plan, struct variant variant) {
    const struct plan *plan = link_plan->plan;
    const struct algorithm *row = &algorithms[variant.algorithm];
    if (!row->folds_in_rank_order || !row->can_run(plan)) return 0;
    int channels = link_plan->choices.channels[KIND_ALL_REDUCE][variant.algorithm][variant.latency];
    if (row->stages == STAGES_IN_RANK_ORDER && !variant.latency)
        channels = MAX(channels, link_plan->spare_chain_channels);
    if (row->has_direct_single_kernels && channels > 0 && plan->on_gpu)
        channels = direct_channels(&link_plan->choices, variant.latency);
    return MIN(channels, plan->waiting_blocks * (variant.latency ? 1 : 2));
}

static bool can_fuse(const struct plan *plan, struct variant variant,
                     const struct norm_call *norm) {
    return algorithms[variant.algorithm].has_direct_single_kernels && variant.latency &&
           !plan->networked && plan->nranks <= NORM_FUSED_RANKS && norm->tokens > 0 &&
           norm->tokens <= INT32_MAX && norm->row_bytes % PIECE_ALIGNMENT == 0 &&
           norm->row_bytes <= MIN(NORM_FUSED_ROW_BYTES, partition_piece_limit(plan, variant));
}

/* Makes chunks and pieces of whole rows, and gives the time. The fullest chunk sets the pace. */
static float partition_by_rows(struct work *work, const struct plan *plan,
                               const struct norm_call *norm, int channels) {
    uint64_t chunks = work->has_chunks ? plan->nranks : 1, rows = howmany(norm->tokens, chunks);
    uint64_t room =
        partition_piece_limit(plan, (struct variant){work->algorithm, true}) / norm->row_bytes;
    uint64_t rounds = howmany(rows, channels * room), piece_rows = howmany(rows, channels * rounds);
    work->chunk_bytes = work->input_stride = work->output_stride = rows * norm->row_bytes;
    work->piece_bytes = piece_rows * norm->row_bytes;
    work->pieces = howmany(rows, piece_rows);
    work->channels = MIN(work->pieces, (uint64_t)channels);

    struct work padded = *work;
    padded.total_bytes = chunks * work->chunk_bytes;
    float row_us = FUSED_ROW_US + (float)norm->row_bytes / (1000 * FUSED_ROW_GIGABYTES_S);
    uint64_t teams = 2 * norm->row_bytes <= NORM_FUSED_ROW_BYTES ? 2 : 1;
    return cost_time_us(plan, &padded) +
           (float)(rounds * howmany(piece_rows * chunks, teams)) * row_us;
}

static float separate_us(const struct work *work, const struct plan *plan) {
    float sharers = plan->worst_path == PATH_SAME_GPU ? (float)plan->nranks : 1;
    return cost_time_us(plan, work) + SEPARATE_START_US +
           sharers * (float)work->total_bytes / (1000 * SEPARATE_GIGABYTES_S);
}

comm_result_t norm_plan_prepare(struct link_plan *link_plan, struct work *work,
                                struct norm_call *norm) {
    const struct plan *plan = link_plan->plan;
    const struct work call = *work;
    float best_us = INFINITY;
    for (int i = 0; i < 2 * algorithm_count; i++) {
        struct variant variant = {i / 2, i % 2 == 0};
        int channels = channels_of(link_plan, variant);
        if (channels == 0) continue;
        struct work candidate = call;
        partition_work(&candidate, plan, variant, channels);
        candidate.must_answer = candidate.tries_handshake = candidate.gated = false;
        bool by_rows = can_fuse(plan, variant, norm);
        float time_us = by_rows ? partition_by_rows(&candidate, plan, norm, channels)
                                : separate_us(&candidate, plan);
        if (time_us >= best_us) continue;
        best_us = time_us;
        *work = candidate;
        norm->is_fused = by_rows && norm_is_aligned(norm, work->input);
    }
    return work->stages ? link_plan_use_spare_chain(link_plan) : COMM_SUCCESS;
}
