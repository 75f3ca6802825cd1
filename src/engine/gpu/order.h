/* Keeps a rank's launches in the order in which the host issued them, whatever their streams, and
 * whether they are plain calls or launches of graphs.
 *
 * The library does not see a graph being launched, but CUDA looks at a graph's event nodes at that
 * moment. So each graph waits for one event before its first operation and records it after its
 * last, and for as long as there are graphs, so does each plain call.
 *
 * Without graph mixing there are no such nodes, and the program orders the launches of its graphs.
 */
#ifndef COMM_ENGINE_GPU_ORDER_H
#define COMM_ENGINE_GPU_ORDER_H

#include "device/gpu.h"
#include <stdatomic.h>

/* Collectives and transfers may run side by side, each on a stream of their own. */
enum queue { QUEUE_COLLECTIVES, QUEUE_TRANSFERS, QUEUE_COUNT };

struct capture;
struct network;

/* Starts zeroed. */
struct order {
    const struct gpu *gpu;
    comm_stream_t set_up_stream;
    struct network *network; /* Unless this is NULL, its proxy is told of launches and graphs. */
    bool mixes_graphs;

    /* These count the thread blocks of plain calls. Kernels raise the second, in GPU memory. */
    uint32_t blocks_launched, *blocks_done;
    uint32_t *blocks_seen;             /* a pinned copy of blocks_done */
    unsigned long long last_stream_id; /* one more than the last plain call's stream id, or zero */
    comm_stream_t side_streams[QUEUE_COUNT];

    cuda_event_t latest; /* While there are graphs, every operation waits for and records this. */
    bool latest_covers_calls; /* That event comes after every plain call so far. */
    struct capture *captures; /* the newest first */
    struct capture *capture;  /* the capture of the current launches, or NULL for a plain call */
    atomic_int graphs;        /* the number of captures that still have a graph or a launch */
};

/* All are called in the GPU's context. */
comm_result_t order_open(struct order *order, const struct gpu *gpu, comm_stream_t set_up_stream,
                         uint32_t *blocks_done);
void order_close(struct order *order);

/* These two go around the launches on `stream`. */
comm_result_t order_begin(struct order *order, comm_stream_t stream);
comm_result_t order_end(struct order *order, comm_stream_t stream);

/* This is called after each launch, between order_begin and order_end. */
void order_count_launch(struct order *order, int blocks);

/* Between order_begin and order_end, gives a stream of the rank's own that no other
 * capture uses. */
comm_result_t order_side_stream(struct order *order, enum queue queue, comm_stream_t *stream);

/* The id of the capture that the current launches go to, or zero. */
uint64_t order_capture_id(const struct order *order);

/* Whether every launch so far is known to have ended. It never blocks: poll it. Without graph
 * mixing, launches of graphs do not count. */
bool order_is_idle(struct order *order);

#endif
