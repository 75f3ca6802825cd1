/* Sizes launches for ranks that share a GPU, whose waiting blocks must leave room for each other.
 * With a GPU for each rank, none of this has any effect. */
#ifndef COMM_ENGINE_GPU_SHARING_H
#define COMM_ENGINE_GPU_SHARING_H

#include "collectives/work.h"
#include "topology/plan.h"

struct sharing {
    int max_full_blocks; /* A launch of more blocks has half as many threads in each. */
    int multiprocessors;
    float load; /* the largest share of the GPU that one launch of all its ranks takes */
    /* Two ranks of an all-to-all may take this many, in place of the rank that all wait for. */
    int hot_rank_blocks;
    int moe_blocks; /* In an MoE operation, all ranks share what that rank leaves. */
};

struct sharing sharing_of(const struct plan *plan, int rank);
int sharing_block_threads(const struct sharing *sharing, int blocks);

/* How much of the GPU a launch holds. */
int sharing_permille(const struct sharing *sharing, int blocks, int threads);

/* A bit for each rank whose gate holds the work back until all ranks have come. */
uint32_t sharing_ranks_held_at_gate(const struct work *work, const struct plan *plan);

#endif
