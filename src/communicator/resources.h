/* A plan with the links and the engine that follow from it: all that depends on who the ranks are.
 */
#ifndef COMM_COMMUNICATOR_RESOURCES_H
#define COMM_COMMUNICATOR_RESOURCES_H

#include "communicator/moe_suspension.h"
#include "engine/async_progress.h"
#include "engine/engine.h"

/* Starts zeroed, and must not move. */
struct resources {
    struct rank_facts *facts;
    struct plan *plan;
    struct link_plan *link_plan;
    struct links links;
    struct buffer_mappings *mappings;
    struct windows windows;
    struct moe_list moes;
    struct engine *engine;
    struct async_progress *progress;
};

/* What the resources are built from. Everything that this points to outlives them. */
struct resources_inputs {
    struct rank_view
        view; /* without the plan, the links and the other fields that are built here */
    struct bootstrap *peers;
    struct settings *settings; /* as the ranks have agreed on them */
    struct gpu *gpu;           /* is told which NUMA node its host memory belongs on */
    int gpu_sharers;           /* becomes rank_facts.gpu_sharers */
};

/* Called by every rank, in its CUDA context. After an error, the two calls below are still needed.
 */
comm_result_t resources_build(struct resources *resources, const struct resources_inputs *owner);

/* Called by every rank. If one cannot set multicast up, all go on without unless it `is_needed`. */
comm_result_t resources_open_nvls(struct resources *resources, const struct voter *voter,
                                  bool is_needed);

/* The first needs the control plane, and the second must wait until no kernel is running. */
void resources_disconnect(struct resources *resources);
void resources_destroy(struct resources *resources);

#endif
