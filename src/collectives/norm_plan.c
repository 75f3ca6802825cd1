#include "collectives/norm_plan.h"
#include <sys/param.h>

/* These were measured with ranks that share an H100 or an H200. A fused kernel takes a fixed time
 * beyond its hops, and any block in the latency protocol a time for the bytes that it sends. */
static const float FUSED_US[] = {[NORM_SLICED] = 0.6F, [NORM_TWO_SHOT] = 1.6F};
static const float LINES_BLOCK_GIGABYTES_S = 14.5F;
/* The separate kernel starts, and then reads two arrays and writes two. */
static const float SEPARATE_START_US = 3, SEPARATE_GIGABYTES_S = 500;

/* With more rows than this in the two-shots of all blocks, their slots outgrow a GPU's cache. */
enum { SHARED_GPU_ROWS_BYTES = 4 << 20 };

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

/* Gives each row's slices a channel of their own. */
static bool partition_by_slices(struct work *work, const struct norm_call *norm, int channels) {
    uint64_t pieces = norm->tokens * howmany(norm->row_bytes, NORM_SLICE_BYTES);
    if (pieces > (uint64_t)channels) return false;
    work->piece_bytes = NORM_SLICE_BYTES;
    work->pieces = work->channels = pieces;
    return true;
}

/* Makes pieces of whole rows, each of which takes `row_bytes` of a slot. */
static bool partition_by_rows(struct work *work, const struct plan *plan, uint64_t rows,
                              uint32_t row_bytes, int channels) {
    uint64_t room =
        partition_piece_limit(plan, (struct variant){work->algorithm, true}) / row_bytes;
    if (work->has_chunks && plan->worst_path == PATH_SAME_GPU)
        room = MIN(room, howmany(SHARED_GPU_ROWS_BYTES / plan->nranks / channels,
                                 plan->nranks * row_bytes));
    if (room == 0) return false;
    uint64_t rounds = howmany(rows, channels * room), piece_rows = howmany(rows, channels * rounds);
    work->piece_bytes = piece_rows * row_bytes;
    work->pieces = howmany(rows, piece_rows);
    work->channels = MIN(work->pieces, (uint64_t)channels);
    return true;
}

/* Partitions a work again for a fused kernel, and returns false if that cannot take it. */
static bool partition_for(enum norm_form form, struct work *work, const struct plan *plan,
                          const struct norm_call *norm, int channels) {
    if (!algorithm_of(work)->has_direct_single_kernels || !work->latency || plan->networked ||
        plan->nranks > NORM_FUSED_RANKS || norm->tokens == 0 || norm->tokens > INT32_MAX ||
        norm->row_bytes > NORM_FUSED_ROW_BYTES || work->has_chunks != (form == NORM_TWO_SHOT))
        return false;
    if (form == NORM_SLICED) return partition_by_slices(work, norm, channels);
    if (form == NORM_ONE_SHOT)
        return norm->row_bytes % PIECE_ALIGNMENT == 0 &&
               partition_by_rows(work, plan, norm->tokens, norm->row_bytes, channels);
    return NORM_TWO_SHOT_TILES % plan->nranks == 0 && plan->nranks > 2 &&
           partition_by_rows(work, plan, norm->tokens,
                             norm_two_shot_row_bytes(norm->row_bytes) / plan->nranks, channels);
}

/* In the latency protocol a work may have so few blocks that they, and not the links, set its pace.
 */
static float sum_us(enum norm_form form, const struct work *work, const struct plan *plan) {
    if (!work->latency) return cost_time_us(plan, work);
    struct work hops = *work;
    hops.total_bytes = 0;
    uint64_t block_bytes =
        howmany(work->pieces, work->channels) * work->piece_bytes * (plan->nranks - 1);
    float block_us = FUSED_US[form] + (float)block_bytes / (1000 * LINES_BLOCK_GIGABYTES_S);
    return fmaxf(cost_time_us(plan, work), cost_time_us(plan, &hops) + block_us);
}

static float time_us(enum norm_form form, const struct work *work, const struct plan *plan) {
    float sharers = plan->worst_path == PATH_SAME_GPU ? (float)plan->nranks : 1;
    float separate_us =
        SEPARATE_START_US + sharers * (float)work->total_bytes / (1000 * SEPARATE_GIGABYTES_S);
    return sum_us(form, work, plan) + (form == NORM_SEPARATE ? separate_us : 0);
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
        struct work sum = call;
        partition_work(&sum, plan, variant, channels);
        sum.must_answer = sum.tries_handshake = sum.gated = false;
        for (enum norm_form form = NORM_SEPARATE; form <= NORM_TWO_SHOT; form++) {
            struct work candidate = sum;
            if (form != NORM_SEPARATE && !partition_for(form, &candidate, plan, norm, channels))
                continue;
            float candidate_us = time_us(form, &candidate, plan);
            if (candidate_us >= best_us) continue;
            best_us = candidate_us;
            *work = candidate;
            norm->form = form;
        }
    }
    /* The other fused kernels take misaligned buffers themselves. */
    if (norm->form == NORM_ONE_SHOT && !norm_is_aligned(norm, work->input))
        norm->form = NORM_SEPARATE;
    return work->stages ? link_plan_use_spare_chain(link_plan) : COMM_SUCCESS;
}
