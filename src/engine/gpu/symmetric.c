#include "engine/gpu/symmetric.h"
#include "base/types.h"
#include "collectives/algorithms.h"
#include <sys/param.h>

enum {
    /* Below this, the latency protocol is quicker. It is four times as much for a collective with
     * chunks, which takes one hop. */
    LEAST_BYTES = 256 << 10,
    MOST_BYTES = 32 << 20, /* Beyond this, the usual path's loops spare the cache. */
    VECTOR_BYTES = 16,
    WARP_BYTES = WARP_THREADS * VECTOR_BYTES,
};

/* Elements of 16 and 32 bits are copied by the kernels of the float types. */
static bool has_symmetric_path(const struct work *work) {
    if (work->total_bytes > MOST_BYTES || type_bytes(work->type) == 1 || work_has_root(work) ||
        work->scaling != SCALE_NONE || algorithm_of(work)->uses_multicast)
        return false;
    return work->kind == KIND_ALL_GATHER ||
           (type_has_own_kernels(work->type) && work->op == COMM_SUM && work->divisor <= 1);
}

bool gpu_prefers_symmetric(const struct buffer_mappings *mappings, const struct work *work) {
    return work->total_bytes >= (uint64_t)LEAST_BYTES * (kind_has_chunks(work->kind) ? 4 : 1) &&
           buffer_mappings_have_windows(mappings) && has_symmetric_path(work) &&
           algorithm_of(work)->has_direct_single_kernels;
}

static bool is_window_or_unused(const struct buffer_place *place) {
    return place->id == 0 || place->id & WINDOW_ID_BIT;
}

struct gpu_symmetric gpu_symmetric_part(const struct gpu_rank *me, const struct work *work,
                                        const struct offer *offer) {
    const struct buffer_place *input = &offer->input, *output = &offer->output;
    if (!offer->yes || !is_window_or_unused(input) || !is_window_or_unused(output) ||
        !has_symmetric_path(work) || me->nranks > FAST_DIRECT_RANKS)
        return (struct gpu_symmetric){0};
    uint64_t part = kind_has_chunks(work->kind)
                        ? work->chunk_bytes
                        : roundup(howmany(work->total_bytes, me->nranks), WARP_BYTES);
    if (((uintptr_t)work->input | (uintptr_t)work->output | work->total_bytes | part) %
        VECTOR_BYTES)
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
