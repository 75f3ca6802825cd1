/* Turns a task into the arguments of an MoE operation, for either engine. */
#ifndef COMM_ENGINE_MOE_LAUNCH_H
#define COMM_ENGINE_MOE_LAUNCH_H

#include "engine/task.h"

static inline struct moe_launch moe_launch_of(const struct one_sided_call *call,
                                              comm_device_window_t all) {
    struct moe_launch launch = {all, .call = call->moe};
    launch.window.id = call->window->id;
    launch.window.base = call->window->base;
    launch.window.stride = call->window->segment->stride;
    if (call->moe.kind != MOE_ALL_TO_ALL_V) launch.layout = *call->window->moe;
    return launch;
}

/* A trace shows it as sends and receives, of the bytes of the rank's tokens or send buffer. */
static inline struct trace_subject moe_trace_subject(const struct moe_launch *launch) {
    const struct moe_operation *call = &launch->call;
    bool is_moe = call->kind != MOE_ALL_TO_ALL_V;
    uint64_t bytes = is_moe ? (uint64_t)call->moe.count * launch->layout.row_bytes
                            : call->all_to_all_v.send_elements * call->all_to_all_v.element_bytes;
    return (struct trace_subject){
        signature_pack(bytes, KIND_TRANSFER, COMM_UINT8, 0), NO_RANK,
        .counts = {.sends = !is_moe || call->moe.sends, .receives = !is_moe || call->moe.receives}};
}

#endif
