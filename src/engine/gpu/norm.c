#include "engine/gpu/norm.h"
#include "engine/gpu/launch.h"
#include "engine/gpu/norm_arguments.h"
#include <sys/param.h>

enum {
    ONE_SHOT_LEAST_TILES = 2,
    ONE_SHOT_QUICK_TILES = 4,
    /* From this size, a call's buffers would push its slots out of the cache. */
    STREAMING_BYTES = 1 << 20,
};

/* Gives each warp the fewest tiles with which `warps` cover a row. */
static void share_row(struct gpu_norm *arguments, uint32_t least_tiles, uint32_t warps) {
    uint32_t tiles = howmany(arguments->call.row_bytes, NORM_TILE_BYTES);
    for (arguments->tiles_each = least_tiles; arguments->tiles_each * warps < tiles;)
        arguments->tiles_each *= 2;
    for (arguments->team_warps = NORM_LEAST_WARPS;
         arguments->team_warps * arguments->tiles_each < tiles;)
        arguments->team_warps *= 2;
}

static void shape_slices(struct gpu_norm *arguments) {
    arguments->slices = howmany(arguments->call.row_bytes, NORM_SLICE_BYTES);
    arguments->teams = 1;
    arguments->team_warps = NORM_SLICE_BYTES / NORM_TILE_BYTES;
}

/* A second team works while the first waits for memory. But with more tiles to a warp, fewer peers'
 * lines are in flight together. */
static void shape_one_shot(struct gpu_norm *arguments, uint32_t warps) {
    uint32_t row_bytes = arguments->call.row_bytes;
    uint32_t most_tiles = ONE_SHOT_QUICK_TILES * (arguments->direct.me.nranks == 2 ? 2 : 1);
    arguments->piece_rows = arguments->direct.work.piece_bytes / row_bytes;
    arguments->teams =
        arguments->piece_rows > 1 && row_bytes <= warps / 2 * most_tiles * NORM_TILE_BYTES ? 2 : 1;
    share_row(arguments, ONE_SHOT_LEAST_TILES, warps / arguments->teams);
}

static void shape_two_shot(struct gpu_norm *arguments, uint32_t warps) {
    arguments->piece_rows = arguments->direct.work.piece_bytes * arguments->direct.me.nranks /
                            norm_two_shot_row_bytes(arguments->call.row_bytes);
    share_row(arguments, NORM_TWO_SHOT_TILES, warps);
    arguments->teams = MIN(warps / arguments->team_warps, arguments->piece_rows);
}

static comm_result_t launch_fused(struct gpu_engine *engine, struct gpu_norm *arguments) {
    arguments->direct = gpu_direct_arguments(engine, &arguments->direct.work);
    const struct work *work = &arguments->direct.work;
    uint32_t warps = sharing_block_threads(&engine->sharing, work->channels) / WARP_THREADS;
    const struct kernel_file *file = engine->norm;
    if (arguments->call.form == NORM_SLICED) {
        file = engine->norm_sliced;
        shape_slices(arguments);
    } else if (arguments->call.form == NORM_TWO_SHOT) {
        file = engine->norm_two_shot;
        shape_two_shot(arguments, warps);
    } else {
        shape_one_shot(arguments, warps);
    }
    return gpu_launch(engine, QUEUE_COLLECTIVES, file->functions[true][work->type], work->channels,
                      (int)(arguments->teams * arguments->team_warps + 1) * WARP_THREADS,
                      arguments);
}

/* This kernel waits for no other rank, so it may take the whole GPU. */
static comm_result_t launch_separate(struct gpu_engine *engine, struct gpu_norm *arguments) {
    share_row(arguments, NORM_BATCH_TILES, BLOCK_THREADS / WARP_THREADS);
    int threads = (int)arguments->team_warps * WARP_THREADS;
    uint64_t resident = (uint64_t)engine->sharing.multiprocessors * (2 * BLOCK_THREADS / threads);
    return gpu_launch_local(engine, QUEUE_COLLECTIVES,
                            engine->norm->functions[false][arguments->call.type],
                            (int)MIN(arguments->call.tokens, resident), threads, arguments);
}

comm_result_t gpu_launch_norm(struct gpu_engine *engine, const struct task *task) {
    if (task->norm.tokens == 0) return COMM_SUCCESS;
    struct gpu_norm arguments = {.direct = {.me = engine->rank, .work = task->work},
                                 .call = task->norm,
                                 .streams = task->work.total_bytes >= STREAMING_BYTES,
                                 .slice_totals = engine->slice_totals};
    return (task->norm.form == NORM_SEPARATE ? launch_separate : launch_fused)(engine, &arguments);
}
