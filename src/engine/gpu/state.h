/* The GPU engine's state on the host, and the set-up of the state that its kernels keep on
 * the GPU. */
#ifndef COMM_ENGINE_GPU_STATE_H
#define COMM_ENGINE_GPU_STATE_H

#include "engine/gpu/arguments.h"
#include "engine/gpu/order.h"
#include "engine/gpu/sharing.h"
#include "engine/task.h"

struct gpu_engine {
    struct engine base;
    struct region *memory; /* the kernels' state, followed by the stashes and `pack_buffer` */
    size_t state_bytes;    /* the size of that state, which lasts from one kernel to the next */
    char *saved;           /* a copy of it while the communicator is suspended, or NULL */
    struct gpu_rank rank;
    uint64_t *passed; /* These two are passed in gpu_transfers. */
    struct gpu_parked_share *parked;
    struct gpu_slice_totals *slice_totals; /* This is passed in gpu_norm. */
    char *pack_buffer;
    uint16_t *opened_channels; /* Counts the network links for transfers, at 2 * peer + sending. */
    int opened_deferred;       /* Counts those of link_plan.deferred. */
    bool reaches_pageable;
    struct sharing sharing;

    const struct kernel_file *kernels[MAX_ALGORITHMS], *small_direct, *tiny_direct, *tiny_two_shot,
        *merged_direct, *small_stages, *send_recv, *norm, *norm_sliced, *norm_two_shot, *one_sided,
        *moe, *dispatch, *combine, *permute, *unpermute, *trace_marker, *pack;

    struct order order;
    cuda_event_t join_event;            /* This makes one stream wait for another. */
    comm_stream_t streams[QUEUE_COUNT]; /* The current list is launched on these. */
};

static inline struct gpu_engine *gpu_engine_of(const struct task_list *list) {
    return (struct gpu_engine *)list->engine;
}

static inline uint64_t gpu_first_slot(const struct rank_view *view, int peer, int channel) {
    bool is_mapped = !links_are_proxied(view->links, peer);
    return channel < view->plan->channels && is_mapped ? links_first_slot : 0;
}

/* Allocates and fills the kernels' state, and opens the links that exist from the start. */
comm_result_t gpu_state_create(struct gpu_engine *engine);

/* Opens the links that the list's transfers and norms are the first to use. */
comm_result_t gpu_open_transfer_links(struct gpu_engine *engine, const struct task_list *list);

#endif
