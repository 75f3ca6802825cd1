/* The GPU engine's state, shared by its parts: set-up, stream order and launches. */
#ifndef COMM_ENGINE_GPU_STATE_H
#define COMM_ENGINE_GPU_STATE_H

#include "engine/gpu/arguments.h"
#include "engine/gpu/gpu_engine.h"
#include "engine/gpu/order.h"
#include "engine/gpu/sharing.h"

struct gpu_engine {
    struct engine base;
    struct region *memory;
    size_t state_bytes; /* its start, which lasts from one kernel to the next */
    char *saved;        /* NULL, or a copy of that */
    struct gpu_rank rank;
    uint64_t *passed; /* these two are for gpu_transfers */
    struct gpu_parked_share *parked;
    uint16_t *opened_channels; /* for transfers over the network, by peer and direction */
    bool reaches_pageable;
    struct sharing sharing;

    const struct kernel_file *kernels[MAX_ALGORITHMS], *small_direct, *tiny_direct, *send_recv,
        *trace_marker;

    struct order order;
    cuda_event_t handover;
    comm_stream_t streams[QUEUE_COUNT]; /* where the list in hand is launched */
};

static inline struct gpu_engine *gpu_engine_of(const struct task_list *list) {
    return (struct gpu_engine *)list->engine;
}

static inline uint64_t gpu_first_slot(const struct rank_view *view, int peer, int channel) {
    bool is_mapped = !links_are_pumped(view->links, peer);
    return channel < view->plan->channels && is_mapped ? links_first_slot : 0;
}

/* Makes the links that the list's transfers are the first to use. */
comm_result_t gpu_open_transfer_links(struct gpu_engine *engine, const struct task_list *list);

/* These launch on engine->streams. */
comm_result_t gpu_launch_collectives(struct gpu_engine *engine, const struct task_list *list);
comm_result_t gpu_launch_transfers(struct gpu_engine *engine, const struct task_list *list);
comm_result_t gpu_launch(struct gpu_engine *engine, enum queue queue, cuda_function_t function,
                         int blocks, int threads, void *arguments);

/* For the trace: begins `count` subjects on a queue or, with none, ends them. */
comm_result_t gpu_launch_trace_marker(struct gpu_engine *engine, enum queue queue,
                                      const struct trace_subject *subjects, int count);

#endif
