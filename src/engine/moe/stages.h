/* The stages of all MoE operations, as an engine calls them. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_STAGES_H
#define COMM_ENGINE_MOE_STAGES_H

#include "engine/moe/all_to_all_v.h"
#include "engine/moe/combine.h"
#include "engine/moe/dispatch.h"

COMM_INLINE int stage_count(int kind) {
    if (kind == MOE_ALL_TO_ALL_V) return VARIED_STAGES;
    return kind == MOE_DISPATCH ? (int)DISPATCH_STAGES : (int)COMBINE_STAGES;
}

/* Every block calls this first. */
COMM_INLINE bool stages_begin(struct moe_run *run, int kind) {
    if (run->threads.index == 0) moe_publish_position(run, next_position(run));
    return kind == MOE_ALL_TO_ALL_V || moe_begin(run);
}

/* Every block opens every stage, in order, and gets the same description. That starts zeroed. */
COMM_INLINE bool stage_open(struct moe_run *run, int kind, int index, struct moe_stage *stage) {
    if (kind == MOE_ALL_TO_ALL_V) return all_to_all_v_open(run, index, stage);
    if (index >= FIRST_MOE_STAGE)
        return kind == MOE_DISPATCH ? dispatch_open(run, index, stage)
                                    : combine_open(run, index, stage);
    barrier_open(run, index, stage);
    return true;
}

/* The job starts zeroed, but for its peer, which is NO_PEER. */
COMM_INLINE bool stage_item(struct moe_run *run, int kind, int index, const struct moe_stage *stage,
                            uint32_t item, struct moe_job *job) {
    if (kind == MOE_ALL_TO_ALL_V) return all_to_all_v_item(run, index, item, job);
    if (index < FIRST_MOE_STAGE) return barrier_item(run, index, item, job);
    return kind == MOE_DISPATCH ? dispatch_item(run, index, stage, item, job)
                                : combine_item(run, index, stage, item, job);
}

COMM_INLINE bool stage_close(struct moe_run *run, int kind, int index) {
    if (kind == MOE_DISPATCH) return dispatch_close(run, index);
    if (kind == MOE_COMBINE) combine_close(run, index);
    if (kind == MOE_ALL_TO_ALL_V) all_to_all_v_close(run, index);
    return true;
}

/* The last block calls this. */
COMM_INLINE void stages_end(const struct moe_run *run, int kind) {
    if (run->threads.index == 0) *position_word(run) = next_position(run);
    if (kind == MOE_ALL_TO_ALL_V)
        all_to_all_v_end(run);
    else
        moe_end(run, kind == MOE_DISPATCH ? dispatch_record_bytes(run) : combine_record_bytes(run));
}

#endif
