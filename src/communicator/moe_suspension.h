/* Frees the GPU memory of each comm_moe_t during a suspend. One keeps its memory if on any rank a
 * receive is due, or the program has asked for its buffers. */
#ifndef COMM_COMMUNICATOR_MOE_SUSPENSION_H
#define COMM_COMMUNICATOR_MOE_SUSPENSION_H

#include "control/vote.h"
#include "engine/moe/call.h"
#include "transport/window/windows.h"

/* Starts zeroed. Each comm_moe_t has the index of its pair of signals, which all ranks agree on. */
struct moe_list {
    _Atomic(comm_window_t) handles[MOE_MAX_OBJECTS]; /* Some may have been destroyed. */
    uint64_t saved; /* a bit for each whose memory the suspend frees */
};

/* Called by every rank once its operations have ended. It chooses, and saves their state. */
comm_result_t moe_list_save(struct moe_list *list, struct windows *windows,
                            const struct voter *voter);

/* This may be repeated, as after a resume that has failed. */
void moe_list_release_memory(struct moe_list *list, struct windows *windows);

/* Called by every rank. One that some rank has destroyed meanwhile stays without memory. */
comm_result_t moe_list_restore_memory(struct moe_list *list, struct windows *windows,
                                      const struct voter *voter);

/* Gives the bytes that a suspend frees, as far as this rank can tell. */
size_t moe_list_bytes(struct moe_list *list, struct windows *windows);

#endif
