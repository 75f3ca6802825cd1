#include "engine/gpu/pack.h"
#include "engine/gpu/launch.h"
#include "engine/task_buffers.h"
#include <sys/param.h>

enum { MOST_BLOCKS_EACH = 4 };

static comm_result_t launch_copies(struct gpu_engine *engine, struct gpu_pack *arguments,
                                   int count) {
    uint32_t most_units = 1;
    for (struct gpu_pack_copy *copy = arguments->copies; copy < arguments->copies + count; copy++) {
        uint64_t bits = (uintptr_t)copy->from | (uintptr_t)copy->to | copy->chunk_bytes;
        copy->unit_bytes =
            bits % PIECE_ALIGNMENT ? 1U << __builtin_ctzll(bits | 4) : PIECE_ALIGNMENT;
        most_units = MAX(most_units, copy->chunks * copy->chunk_bytes / copy->unit_bytes);
    }
    uint32_t warps = howmany(most_units, PACK_LOADS_A_THREAD * WARP_THREADS);
    arguments->blocks_each = MIN(howmany(warps * WARP_THREADS, BLOCK_THREADS), MOST_BLOCKS_EACH);
    return gpu_launch_local(engine, QUEUE_COLLECTIVES, engine->pack->functions[false][COMM_UINT8],
                            count * (int)arguments->blocks_each,
                            (int)MIN(warps * WARP_THREADS, BLOCK_THREADS), arguments);
}

/* The shape of a copy of `bytes`, which are the call's whole array or only this rank's chunk. The
 * chunks are adjacent at both ends so far. */
static struct gpu_pack_copy shape_of(const struct work *work, uint64_t bytes) {
    uint32_t chunk_bytes = kind_has_chunks(work->kind) ? work->chunk_bytes : work->total_bytes;
    return (struct gpu_pack_copy){.chunks = bytes ? bytes / chunk_bytes : 0,
                                  .chunk_bytes = chunk_bytes,
                                  .from_stride = chunk_bytes,
                                  .to_stride = chunk_bytes,
                                  .kept_chunk = -1};
}

comm_result_t gpu_launch_pack(struct gpu_engine *engine, const struct pack *pack,
                              const struct task *tasks, int started) {
    struct gpu_pack arguments = {.me = engine->rank, .started = started};
    int rank = engine->rank.rank;
    for (int i = 0; i < started; i++) {
        arguments.signatures[i] = tasks[i].work.signature;
        arguments.roots[i] = tasks[i].work.root;
    }
    for (int i = 0; i < tasks->place.packed; i++) {
        const struct work *work = &tasks[i].work;
        struct packed_place place = pack->places[i];
        struct gpu_pack_copy *copy = &arguments.copies[i];
        *copy = shape_of(work, work_input_bytes(work, rank));
        if (work->kind == KIND_ALL_GATHER) place.offset += rank * place.stride;
        copy->from = work->input;
        copy->to = engine->pack_buffer + place.offset;
        copy->to_stride = place.stride;
    }
    return launch_copies(engine, &arguments, tasks->place.packed);
}

static bool writes_over_earlier(const struct task *first, const struct task *task, int rank) {
    for (const struct task *earlier = first; earlier < task; earlier++)
        if (ranges_overlap(task->work.output, packing_written_bytes(&task->work, rank),
                           earlier->work.output, packing_written_bytes(&earlier->work, rank)))
            return true;
    return false;
}

/* The combined call has counted as the first. Outputs that overlap are written by separate
 * launches, so that the later one stays. */
comm_result_t gpu_launch_unpack(struct gpu_engine *engine, const struct pack *pack,
                                const struct task *tasks) {
    struct gpu_pack arguments = {.me = engine->rank, .unpacks = true};
    int rank = engine->rank.rank, first = 0;
    for (int i = 0; i < tasks->place.packed; i++) {
        if (writes_over_earlier(&tasks[first], &tasks[i], rank)) {
            COMM_TRY(launch_copies(engine, &arguments, i - first));
            first = i;
        }
        const struct work *work = &tasks[i].work;
        struct packed_place place = pack->places[i];
        struct gpu_pack_copy *copy = &arguments.copies[i - first];
        *copy = shape_of(work, packing_written_bytes(work, rank));
        if (work->kind == KIND_REDUCE_SCATTER) place.offset += rank * place.stride;
        if (work_kept_range(work, rank, engine->rank.nranks).bytes) copy->kept_chunk = rank;
        copy->from = engine->pack_buffer + place.offset;
        copy->from_stride = place.stride;
        copy->to = work->output;
    }
    arguments.finished = tasks->place.packed - 1;
    return launch_copies(engine, &arguments, tasks->place.packed - first);
}
