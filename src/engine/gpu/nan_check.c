#include "engine/gpu/nan_check.h"
#include "engine/gpu/launch.h"
#include <sys/param.h>

comm_result_t gpu_launch_nan_checks(struct gpu_engine *engine, const struct task *tasks,
                                    int count) {
    const struct kernel_file *file = kernels_find(engine->base.view.kernels, "nan_check");
    for (int i = 0; i < count; i++) {
        const struct work *work = &tasks[i].work;
        struct gpu_nan_check check = {engine->rank,
                                      nan_masks_of(work->type),
                                      work->input,
                                      work->total_bytes,
                                      work->signature,
                                      work->root,
                                      i};
        if (!kind_reduces(work->kind) || !check.masks.ones) continue;
        uint64_t warps = check.bytes / (16ULL * NAN_LOADS_A_THREAD * WARP_THREADS) + 1;
        int threads = (int)MIN(warps * WARP_THREADS, BLOCK_THREADS);
        int most_blocks = MIN(NAN_RECORDS, MAX(engine->sharing.multiprocessors, 1));
        int blocks = (int)MIN(howmany(warps * WARP_THREADS, threads), (uint64_t)most_blocks);
        COMM_TRY(gpu_launch(engine, QUEUE_COLLECTIVES, file->functions[0][COMM_UINT8], blocks,
                            threads, &check));
    }
    return COMM_SUCCESS;
}
