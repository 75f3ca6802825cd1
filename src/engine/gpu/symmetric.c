#include "engine/gpu/symmetric.h"
#include "base/types.h"
#include "collectives/partition.h"
#include <sys/param.h>

enum {
    /* Below this, the latency protocol is quicker. It is four times as much for a collective with
     * chunks, which takes one hop. */
    LEAST_BYTES = 256 << 10,
    MOST_BYTES = 32 << 20, /* Beyond this, the usual path's loops spare the cache. */
    WARP_BYTES = WARP_THREADS * PIECE_ALIGNMENT,
};

/* Elements of 16 and 32 bits are copied by the kernels of the float types. */
static bool suits_short_path(const struct work *work) {
    if (work->total_bytes > MOST_BYTES || type_bytes(work->type) == 1 || work_has_root(work) ||
        work->scaling != SCALE_NONE || algorithm_of(work)->uses_multicast)
        return false;
    return work->kind == KIND_ALL_GATHER ||
           (type_has_own_kernels(work->type) && work->op == COMM_SUM && work->divisor <= 1);
}

/* Whether the short path is worth an offer for a work that is too small for the usual handshake. */
static bool prefers_short_path(const struct buffer_mappings *mappings, const struct work *work) {
    return work->total_bytes >= (uint64_t)LEAST_BYTES * (kind_has_chunks(work->kind) ? 4 : 1) &&
           buffer_mappings_have_windows(mappings) && suits_short_path(work) &&
           algorithm_of(work)->has_direct_single_kernels;
}

static bool is_window_or_unused(const struct buffer_place *place) {
    return place->id == 0 || place->id & WINDOW_ID_BIT;
}

/* Gives zeros unless the work and this rank's buffers allow the short path. */
static struct gpu_symmetric symmetric_part(const struct gpu_rank *me, const struct work *work,
                                           const struct offer *offer) {
    const struct buffer_place *input = &offer->input, *output = &offer->output;
    if (!offer->yes || !is_window_or_unused(input) || !is_window_or_unused(output) ||
        !suits_short_path(work) || me->nranks > FAST_DIRECT_RANKS)
        return (struct gpu_symmetric){0};
    uint64_t part = kind_has_chunks(work->kind)
                        ? work->chunk_bytes
                        : roundup(howmany(work->total_bytes, me->nranks), WARP_BYTES);
    if (((uintptr_t)work->input | (uintptr_t)work->output | work->total_bytes | part) %
        PIECE_ALIGNMENT)
        return (struct gpu_symmetric){0};
    struct route route = direct_route(me->rank, me->nranks);
    struct phase phase = direct_own_chunk(work, &route);
    uint64_t start = MIN(me->rank * part, work->total_bytes);
    return (struct gpu_symmetric){
        .from = phase.from,
        .to = phase.to,
        .bytes = MIN(part, work->total_bytes - start),
        .input = input->id ? input->base + input->offset + start : work->input,
        .output = output->id ? output->base + output->offset + start : work->output,
        .input_stride = input->stride,
        .output_stride = output->stride};
}

struct offer gpu_make_offer(const struct gpu_engine *engine, const struct work *work, bool is_alone,
                            struct gpu_symmetric *part) {
    const struct rank_view *view = &engine->base.view;
    struct offer offer = {0};
    if (work_may_offer(work) || (is_alone && prefers_short_path(view->mappings, work)))
        offer = buffer_mappings_offer(view->mappings, work, !engine->rank.eager);
    *part = symmetric_part(&engine->rank, work, &offer);
    offer.is_symmetric = part->from != 0;
    offer.yes &= offer.is_symmetric || work_may_offer(work);
    if (offer.yes && algorithm_of(work)->uses_multicast)
        offer.yes = windows_use_multicast(view->windows, work->input, &offer.input) &&
                    windows_use_multicast(view->windows, work->output, &offer.output);
    return offer;
}
