/* The stages of all dynamic operations, as an engine calls them. Shared with kernels. */
#ifndef COMM_ENGINE_DYNAMIC_STAGES_H
#define COMM_ENGINE_DYNAMIC_STAGES_H

#include "engine/dynamic/all_to_all_v.h"
#include "engine/dynamic/combine.h"
#include "engine/dynamic/dispatch.h"

COMM_INLINE int stage_count(int kind) {
    if (kind == DYNAMIC_ALL_TO_ALL_V) return VARIED_STAGES;
    return kind == DYNAMIC_DISPATCH ? (int)DISPATCH_STAGES : (int)COMBINE_STAGES;
}

/* Every block calls this first. */
COMM_INLINE bool stages_begin(struct dynamic_run *run, int kind) {
    if (kind == DYNAMIC_ALL_TO_ALL_V)
        find_position(run, 2);
    else if (!moe_begin(run))
        return false;
    if (run->threads.index == 0) dynamic_publish_position(run);
    return true;
}

/* Every block opens every stage, in order, and gets the same description. That starts zeroed. */
COMM_INLINE bool stage_open(struct dynamic_run *run, int kind, int index,
                            struct dynamic_stage *stage) {
    if (kind == DYNAMIC_ALL_TO_ALL_V) return all_to_all_v_open(run, index, stage);
    if (index >= FIRST_MOE_STAGE)
        return kind == DYNAMIC_DISPATCH ? dispatch_open(run, index, stage)
                                        : combine_open(run, index, stage);
    barrier_open(run, index, stage);
    return true;
}

/* The job starts zeroed, but for its peer, which is NO_PEER. */
COMM_INLINE bool stage_item(struct dynamic_run *run, int kind, int index,
                            const struct dynamic_stage *stage, uint32_t item,
                            struct dynamic_job *job) {
    if (kind == DYNAMIC_ALL_TO_ALL_V) return all_to_all_v_item(run, index, item, job);
    if (index < FIRST_MOE_STAGE) return barrier_item(run, index, item, job);
    return kind == DYNAMIC_DISPATCH ? dispatch_item(run, index, stage, item, job)
                                    : combine_item(run, index, stage, item, job);
}

COMM_INLINE bool stage_close(struct dynamic_run *run, int kind, int index) {
    if (kind == DYNAMIC_DISPATCH) return dispatch_close(run, index);
    if (kind == DYNAMIC_COMBINE) combine_close(run, index);
    if (kind == DYNAMIC_ALL_TO_ALL_V) all_to_all_v_close(run, index);
    return true;
}

/* The last block calls this. */
COMM_INLINE void stages_end(const struct dynamic_run *run, int kind) {
    if (kind == DYNAMIC_ALL_TO_ALL_V)
        all_to_all_v_end(run);
    else
        moe_end(run,
                kind == DYNAMIC_DISPATCH ? dispatch_record_bytes(run) : combine_record_bytes(run));
}

#endif
