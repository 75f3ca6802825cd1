/* All that the engine does for ranks that share a GPU, whose waiting blocks must leave room for
 * each other. With a GPU for each rank, none of it has any effect. */
#ifndef COMM_ENGINE_GPU_SHARING_H
#define COMM_ENGINE_GPU_SHARING_H

#include "engine/task.h"

struct gpu_engine;

struct sharing {
    int max_full_blocks; /* a launch of more has half blocks */
    int multiprocessors;
    float load; /* the most of the GPU that one launch takes, with the other ranks' */
};

struct sharing sharing_of(const struct plan *plan, int rank);
int sharing_block_threads(const struct sharing *sharing, int blocks);

/* How much of the GPU a launch holds. */
int sharing_permille(const struct sharing *sharing, int blocks, int threads);

/* Goes before a gated work, and holds it back until all ranks have come. */
comm_result_t sharing_launch_gate(struct gpu_engine *engine, const struct work *work);

/* Whether a group's blocks might not all fit on `gpu`. Ranks could then each start different
 * kernels and never the rest, so communicators must take turns. */
bool sharing_is_crowded(const struct task_list *lists, int count, const struct gpu *gpu);

#endif
