#include "engine/gpu/nan_check.h"
#include "engine/gpu/launch.h"
#include <sys/param.h>

static comm_result_t launch_check(struct gpu_engine *engine, const struct work *work,
                                  uint64_t bytes, int earlier) {
    const struct kernel_file *file = kernels_find(engine->base.view.kernels, "nan_check");
    struct gpu_nan_check check = {engine->rank, nan_masks_of(work->type), work->input,
                                  bytes,        work->signature,          work->root,
                                  earlier};
    if (!kind_reduces(work->kind) || !check.masks.ones) return COMM_SUCCESS;
    uint64_t warps = check.bytes / (16ULL * NAN_LOADS_A_THREAD * WARP_THREADS) + 1;
    int threads = (int)MIN(warps * WARP_THREADS, BLOCK_THREADS);
    int most_blocks = MIN(NAN_RECORDS, MAX(engine->sharing.multiprocessors, 1));
    int blocks = (int)MIN(howmany(warps * WARP_THREADS, threads), (uint64_t)most_blocks);
    return gpu_launch(engine, QUEUE_COLLECTIVES, file->functions[0][COMM_UINT8], blocks, threads,
                      &check);
}

static bool ring_can_scan(const struct gpu_engine *engine, const struct task *task) {
    const struct work *work = &task->work;
    uint64_t bits = (uintptr_t)work->input | work->total_bytes | work->chunk_bytes;
    return engine->kernels[work->algorithm] == kernels_find(engine->base.view.kernels, "ring") &&
           !work->latency && !work_may_offer(work) && !task->norm.hidden && bits % 16 == 0 &&
           kind_reduces(work->kind) && nan_masks_of(work->type).ones;
}

comm_result_t gpu_launch_with_nan_checks(struct gpu_engine *engine, const struct task *tasks,
                                         int count, gpu_launch_batch *launch) {
    if (count == 1 && ring_can_scan(engine, tasks)) {
        struct task scanning = *tasks;
        scanning.work.scans_input = true;
        COMM_TRY(launch(engine, &scanning, 1));
        return launch_check(engine, &tasks->work, 0, -1);
    }
    for (int i = 0; i < count; i++)
        COMM_TRY(launch_check(engine, &tasks[i].work, tasks[i].work.total_bytes, i));
    return launch(engine, tasks, count);
}
