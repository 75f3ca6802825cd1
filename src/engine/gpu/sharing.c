#include "engine/gpu/sharing.h"
#include "engine/gpu/arguments.h"
#include <string.h>
#include <sys/param.h>

struct sharing sharing_of(const struct plan *plan, int rank) {
    const struct rank_facts *own = &plan->facts[rank];
    int ranks = 1;
    for (int other = 0; other < plan->nranks && !own->emulated_gpus; other++)
        ranks += other != rank && memcmp(plan->facts[other].uuid, own->uuid, sizeof own->uuid) == 0;
    if (!own->emulated_gpus) ranks = MAX(ranks, own->gpu_sharers);
    /* Those that wait for a rank keep to under half, so two communicators leave it room to start.
     */
    int spare = MAX((own->multiprocessors - 1) / 2 - (ranks - 1) * plan->waiting_blocks, 0);
    return (struct sharing){own->multiprocessors / (2 * ranks), own->multiprocessors,
                            MIN((float)(plan->blocks * ranks) / (float)own->multiprocessors, 0.5F),
                            MIN(plan->waiting_blocks + spare / 2, plan->blocks),
                            MIN(plan->waiting_blocks + spare / MAX(ranks - 1, 1), plan->blocks)};
}

/* A full block takes a whole multiprocessor. Two communicators could so fill the GPU that neither
 * has all its ranks running; with half blocks they cannot. */
int sharing_block_threads(const struct sharing *sharing, int blocks) {
    return blocks <= sharing->max_full_blocks ? BLOCK_THREADS : BLOCK_THREADS / 2;
}

int sharing_permille(const struct sharing *sharing, int blocks, int threads) {
    return 1000 * blocks * MIN(threads, BLOCK_THREADS) / BLOCK_THREADS / sharing->multiprocessors;
}

/* A reduce or a broadcast runs best if the first ranks along the ring are ahead of the rest, so
 * those are the ones that need not wait. */
uint32_t sharing_ranks_held_at_gate(const struct work *work, const struct plan *plan) {
    int start = plan_ring_position(plan, 0, work->root);
    if (work->kind == KIND_REDUCE) start++;
    uint32_t held = 0;
    for (int i = plan->early_ranks; i < plan->nranks; i++)
        held |= port_bit(plan->rings[(start + i) % plan->nranks]);
    return held;
}
