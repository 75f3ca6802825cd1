#include "engine/gpu/norm.h"
#include "engine/gpu/launch.h"
#include <sys/param.h>

enum { FUSED_LEAST_TILES = 2, FUSED_QUICK_TILES = 4 };

/* Gives each warp the fewest tiles with which `warps` cover a row. */
static void share_row(struct gpu_norm *arguments, uint32_t least_tiles, uint32_t warps) {
    uint32_t tiles = howmany(arguments->call.row_bytes, NORM_TILE_BYTES);
    for (arguments->tiles_each = least_tiles; arguments->tiles_each * warps < tiles;)
        arguments->tiles_each *= 2;
    for (arguments->team_warps = NORM_LEAST_WARPS;
         arguments->team_warps * arguments->tiles_each < tiles;)
        arguments->team_warps *= 2;
}

/* A second team works while the first waits for memory. But with more tiles to a warp, fewer peers'
 * lines are in flight together. */
static comm_result_t launch_fused(struct gpu_engine *engine, struct gpu_norm *arguments) {
    const struct work *work = &arguments->direct.work;
    uint32_t row_bytes = arguments->call.row_bytes;
    for (int index = 0; index < direct_phases(work); index++)
        arguments->direct.phases[index] =
            direct_phase(work, engine->base.view.link_plan->routes, index);
    arguments->chunk_rows = work->chunk_bytes / row_bytes;
    arguments->piece_rows = work->piece_bytes / row_bytes;
    uint32_t warps = sharing_block_threads(&engine->sharing, work->channels) / WARP_THREADS;
    bool has_several_rows = direct_is_two_shot(work) || arguments->piece_rows > 1;
    uint32_t most_tiles = FUSED_QUICK_TILES * (engine->rank.nranks == 2 ? 2 : 1);
    arguments->teams =
        has_several_rows && row_bytes <= warps / 2 * most_tiles * NORM_TILE_BYTES ? 2 : 1;
    share_row(arguments, FUSED_LEAST_TILES, warps / arguments->teams);
    return gpu_launch(
        engine, QUEUE_COLLECTIVES, engine->norm->functions[true][work->type], work->channels,
        (int)(arguments->teams * arguments->team_warps + 1) * WARP_THREADS, arguments);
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
                                 .call = task->norm};
    return (task->norm.is_fused ? launch_fused : launch_separate)(engine, &arguments);
}
