/* A plan with the links and the engine that follow from it: all that depends on who the ranks are.
 */
#ifndef COMM_COMMUNICATOR_GENERATION_H
#define COMM_COMMUNICATOR_GENERATION_H

#include "engine/engine.h"

/* Starts zeroed, and must not move. */
struct generation {
    struct rank_facts *facts;
    struct plan *plan;
    struct wiring *wiring;
    struct links links;
    struct windows *windows;
    struct engine *engine;
};

/* What a generation is built on. All pointers outlive it. */
struct generation_owner {
    struct rank_view view; /* less what the generation supplies */
    struct bootstrap *peers;
    const struct settings *settings; /* as the ranks have agreed on them */
    struct gpu *gpu;                 /* learns where its host memory belongs */
    int gpu_sharers;                 /* as in the facts */
};

/* Called by every rank, in its CUDA context. After an error it is ended as usual. */
comm_result_t generation_build(struct generation *generation, const struct generation_owner *owner);

/* In two parts: the first needs the bootstrap, and the second must wait for running kernels. */
void generation_disconnect(struct generation *generation);
void generation_destroy(struct generation *generation);

#endif
