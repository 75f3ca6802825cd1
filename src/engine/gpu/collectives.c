#include "engine/gpu/collectives.h"
#include "base/types.h"
#include "engine/gpu/launch.h"
#include "engine/gpu/merged_arguments.h"
#include "engine/gpu/nan_check.h"
#include "engine/gpu/norm.h"
#include "engine/gpu/pack.h"
#include "engine/gpu/small_stages.h"
#include "engine/gpu/symmetric.h"
#include "engine/task_buffers.h"
#include <sys/param.h>

_Static_assert((int)MERGED_CALLS == (int)MAX_BATCH, "a merged batch fills a launch");

/* A copy needs no arithmetic, so it never takes a generic kernel. */
static int copied_as(int type) {
    if (type_has_own_kernels(type)) return type;
    return type_bytes(type) < sizeof(float) ? COMM_UINT8 : COMM_FLOAT32;
}

static cuda_function_t kernel_for(const struct kernel_file *file, const struct work *work) {
    int type = kind_reduces(work->kind) ? work->type : copied_as(work->type);
    return file->functions[work->latency][type];
}

/* The kernels of direct_single.cuh poll every link's lines, have a warp for each peer, and count
 * pieces in 32 bits. */
static bool fits_direct_single(const struct work *work, const struct plan *plan) {
    return algorithm_of(work)->has_direct_single_kernels && work->latency && !plan->networked &&
           work->pieces <= INT32_MAX &&
           (!work->has_chunks || plan->nranks - 1 <= BLOCK_THREADS / 2 / WARP_THREADS);
}

/* Each move of a phase that has one for each peer gets `warps`. */
static void spread_moves(struct gpu_direct_single *arguments, int warps) {
    arguments->spread_threads = warps * WARP_THREADS;
    arguments->spread_reciprocal = howmany(1 << 16, warps);
}

static comm_result_t launch_direct_single(struct gpu_engine *engine, const struct work *work) {
    const struct route *route = engine->base.view.link_plan->routes;
    struct gpu_direct_single arguments = gpu_direct_arguments(engine, work);
    int moves = work->has_chunks ? MAX(route->size - 1, 1) : 1;
    /* Each line gets a thread of its own, if the block has enough. */
    int warps = MAX((int)howmany(work->piece_bytes, WARP_THREADS * LINE_PAYLOAD_BYTES), 1);
    int block_warps = sharing_block_threads(&engine->sharing, work->channels) / WARP_THREADS;
    bool is_plain = work->pieces == work->channels && route->size <= FAST_DIRECT_RANKS &&
                    work->scaling == SCALE_NONE;
    uint64_t bits = (uintptr_t)work->input | (uintptr_t)work->output | work->total_bytes;
    if (is_plain && direct_is_two_shot(work) && work->kind == KIND_ALL_REDUCE &&
        warps <= block_warps && bits % LINE_PAYLOAD_BYTES == 0)
        return gpu_launch(engine, QUEUE_COLLECTIVES, kernel_for(engine->tiny_two_shot, work),
                          work->channels, (warps + 1) * WARP_THREADS, &arguments);
    int most_warps = block_warps / moves;
    bool tiny = is_plain && !direct_is_two_shot(work) && warps <= most_warps;
    warps = MIN(warps, most_warps);
    spread_moves(&arguments, warps);
    return gpu_launch(engine, QUEUE_COLLECTIVES,
                      kernel_for(tiny ? engine->tiny_direct : engine->small_direct, work),
                      work->channels, (moves * warps + 1) * WARP_THREADS, &arguments);
}

/* A gate is a one-shot without data: every rank sends the work's header to those that are held. */
static comm_result_t launch_gate(struct gpu_engine *engine, const struct work *work) {
    const struct rank_view *view = &engine->base.view;
    uint32_t held = sharing_ranks_held_at_gate(work, view->plan), own = port_bit(view->rank);
    struct gpu_direct_single arguments = {
        .me = engine->rank,
        .work = {.signature = work->signature, .root = work->root, .latency = true},
        .phases = {{.to = held},
                   {.from = held & own ? direct_everyone(view->link_plan->routes) : 0}},
        .is_gate = true};
    return gpu_launch(engine, QUEUE_COLLECTIVES, engine->tiny_direct->functions[true][COMM_UINT8],
                      1, 2 * WARP_THREADS, &arguments);
}

/* A work that only copies runs in the kernel of any type whose alignment it has. This gives the
 * type for a whole batch, or -1 if there is none. */
static int common_type(const struct task *tasks, int count) {
    int reduced = -1, narrowest = tasks->work.type;
    for (const struct task *task = tasks; task < tasks + count; task++) {
        const struct work *work = &task->work;
        if (type_bytes(work->type) < type_bytes(narrowest)) narrowest = work->type;
        if (!kind_reduces(work->kind)) continue;
        if (reduced >= 0 && reduced != work->type) return -1;
        reduced = work->type;
    }
    if (reduced < 0) return copied_as(narrowest);
    return type_bytes(reduced) == type_bytes(narrowest) ? reduced : -1;
}

static int channels_of(const struct task *tasks, int count) {
    int channels = 0;
    for (const struct task *task = tasks; task < tasks + count; task++)
        channels = MAX(channels, task->place.first_channel + task->work.channels);
    return channels;
}

static bool fits_merged_direct(const struct task *tasks, int count, const struct plan *plan) {
    for (const struct task *task = tasks; task < tasks + count; task++)
        if (!task->place.tag || !fits_direct_single(&task->work, plan)) return false;
    return plan->nranks <= FAST_DIRECT_RANKS && channels_of(tasks, count) <= plan->waiting_blocks;
}

static comm_result_t launch_merged_direct(struct gpu_engine *engine, const struct task *tasks,
                                          int count) {
    int blocks = channels_of(tasks, count), moves = MAX(engine->rank.nranks - 1, 1);
    int warps = sharing_block_threads(&engine->sharing, blocks) / WARP_THREADS / moves;
    struct gpu_merged_direct arguments = {.count = count};
    for (int i = 0; i < count; i++) {
        arguments.places[i] = (struct gpu_merged_place){tasks[i].place.first_channel,
                                                        tasks[i].work.channels, tasks[i].place.tag};
        arguments.calls[i] = gpu_direct_arguments(engine, &tasks[i].work);
        spread_moves(&arguments.calls[i], warps);
    }
    return gpu_launch(engine, QUEUE_COLLECTIVES,
                      engine->merged_direct->functions[true][common_type(tasks, count)], blocks,
                      (moves * warps + 1) * WARP_THREADS, &arguments);
}

static comm_result_t launch_works(struct gpu_engine *engine, const struct task *tasks, int count) {
    const struct work *first = &tasks->work;
    const struct rank_view *view = &engine->base.view;
    bool is_alone = count == 1 && !tasks->place.tag;
    struct gpu_symmetric symmetric;
    struct offer offer = gpu_make_offer(engine, first, is_alone && !tasks->norm.hidden, &symmetric);
    if (is_alone && !offer.yes && fits_direct_single(first, view->plan))
        return launch_direct_single(engine, first);
    if (is_alone && gpu_fits_small_stages(first, view->plan))
        return gpu_launch_small_stages(engine, first, kernel_for(engine->small_stages, first));
    if (fits_merged_direct(tasks, count, view->plan))
        return launch_merged_direct(engine, tasks, count);
    if (first->gated) COMM_TRY(launch_gate(engine, first));
    struct gpu_collectives arguments = {.me = engine->rank,
                                        .count = count,
                                        .channels = channels_of(tasks, count),
                                        .tries_handshake = first->must_answer || offer.yes,
                                        .mappings = buffer_mappings_table(view->mappings),
                                        .offer = offer,
                                        .symmetric = symmetric};
    int blocks = 0;
    for (int i = 0; i < count; i++) {
        blocks = MAX(blocks, partition_blocks(&tasks[i].work, view->plan));
        arguments.works[i] = tasks[i].work;
        arguments.first_channels[i] = tasks[i].place.first_channel;
        arguments.tags[i] = tasks[i].place.tag;
        arguments.is_merged |= tasks[i].place.tag != 0;
    }
    blocks = MIN(arguments.channels, MAX(blocks, howmany(arguments.channels, 2)));
    return gpu_launch(
        engine, QUEUE_COLLECTIVES,
        engine->kernels[first->algorithm]->functions[first->latency][common_type(tasks, count)],
        blocks, sharing_block_threads(&engine->sharing, blocks), &arguments);
}

/* The call after the pack enters the journal early. If it has ended the pack on only some ranks
 * because it does not match, the error can then name it. */
static comm_result_t launch_packed(struct gpu_engine *engine, const struct task *tasks,
                                   const struct task *end) {
    struct pack pack;
    packing_lay_out(&pack, tasks, tasks->place.packed);
    struct task combined = {.work = pack.combined};
    size_t own_chunk = engine->rank.rank * combined.work.chunk_bytes;
    combined.work.input =
        engine->pack_buffer + (combined.work.kind == KIND_ALL_GATHER ? own_chunk : 0);
    combined.work.output =
        engine->pack_buffer + (combined.work.kind == KIND_REDUCE_SCATTER ? own_chunk : 0);
    int started = (int)MIN(tasks->place.packed + 1, end - tasks);
    journal_note_launch(engine->rank.journal, started);
    COMM_TRY(gpu_launch_pack(engine, &pack, tasks, started));
    COMM_TRY(launch_works(engine, &combined, 1));
    return gpu_launch_unpack(engine, &pack, tasks);
}

static comm_result_t launch_batch(struct gpu_engine *engine, const struct task *tasks, int count,
                                  const struct task *end) {
    if (tasks->place.packed) return launch_packed(engine, tasks, end);
    if (!tasks->norm.hidden) return launch_works(engine, tasks, count);
    if (tasks->norm.form == NORM_SEPARATE) COMM_TRY(launch_works(engine, tasks, 1));
    return gpu_launch_norm(engine, tasks);
}

static comm_result_t launch_traced(struct gpu_engine *engine, const struct task *tasks, int count,
                                   const struct task *end) {
    struct trace_subject subjects[PACKED_CALLS];
    for (int i = 0; i < count; i++) subjects[i] = task_trace_collective(&tasks[i].work);
    COMM_TRY(gpu_launch_trace_marker(engine, QUEUE_COLLECTIVES, subjects, count));
    COMM_TRY(launch_batch(engine, tasks, count, end));
    return gpu_launch_trace_marker(engine, QUEUE_COLLECTIVES, NULL, 0);
}

static bool writes_buffers_of(const struct work *writer, const struct work *other, int rank) {
    uint64_t bytes = work_output_bytes(writer, rank);
    return ranges_overlap(writer->output, bytes, other->output, work_output_bytes(other, rank)) ||
           ranges_overlap(writer->output, bytes, other->input, work_input_bytes(other, rank));
}

static bool shares_launches(const struct task *task) {
    return !work_may_offer(&task->work) && !task->work.gated && !task->norm.hidden &&
           !task->place.packed;
}

/* A kernel loads its links once, for its first work. */
static bool has_same_links(const struct gpu_engine *engine, const struct work *a,
                           const struct work *b) {
    return engine->kernels[a->algorithm] == engine->kernels[b->algorithm] &&
           a->latency == b->latency && a->route == b->route && a->rail_pattern == b->rail_pattern &&
           a->has_two_directions == b->has_two_directions && a->has_stash == b->has_stash;
}

/* Channels drift apart within a launch, so works that touch each other's buffers do not
 * share one. */
static bool joins_batch(const struct gpu_engine *engine, const struct task *batch, int count) {
    const struct work *work = &batch[count].work;
    int rank = engine->rank.rank;
    if (count == MAX_BATCH || !shares_launches(batch) || !shares_launches(&batch[count]) ||
        !has_same_links(engine, &batch->work, work) || common_type(batch, count + 1) < 0)
        return false;
    for (int i = 0; i < count; i++)
        if (writes_buffers_of(work, &batch[i].work, rank) ||
            writes_buffers_of(&batch[i].work, work, rank))
            return false;
    return true;
}

comm_result_t gpu_launch_collectives(struct gpu_engine *engine, const struct task_list *list) {
    const struct task *batch = list->collectives, *end = batch + list->collective_count;
    while (batch < end) {
        int count = MAX(batch->place.packed, 1);
        while (batch + count < end && joins_batch(engine, batch, count)) count++;
        journal_note_launch(engine->rank.journal, count);
        if (engine->rank.journal->checks_nan) COMM_TRY(gpu_launch_nan_checks(engine, batch, count));
        COMM_TRY(
            (engine->base.view.trace ? launch_traced : launch_batch)(engine, batch, count, end));
        batch += count;
    }
    return COMM_SUCCESS;
}
