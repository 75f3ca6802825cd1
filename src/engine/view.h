/* All that an engine sees of its communicator. */
#ifndef COMM_ENGINE_VIEW_H
#define COMM_ENGINE_VIEW_H

#include "base/trace.h"
#include "device/kernels.h"
#include "transport/buffer_mappings.h"
#include "transport/window/windows.h"

/* All pointers outlive the engine. */
struct rank_view {
    int rank, nranks;
    uint64_t comm_hash; /* of the communicator: random, and the same on all ranks */
    const struct plan *plan;
    const struct link_plan *link_plan;
    struct links *links;
    struct buffer_mappings *mappings;
    struct windows *windows;
    struct journal *journal;
    struct failure *failure;
    struct trace_record *trace; /* NULL without COMM_TRACE */

    const struct gpu *gpu;
    const struct kernels *kernels;
    comm_stream_t stream; /* for set-up; it never waits for a peer */
    bool mixes_graphs;    /* launches of graphs are kept in order with all else */
    bool merges_groups;   /* as the ranks have agreed */
};

/* The first member of either engine's state. */
struct engine {
    struct rank_view view;
    bool on_gpu;
};

#endif
