/* What the stages of an MoE operation and the engine that runs them give each other.
 *
 * An operation is a series of stages, each of numbered items. Thread blocks take the items in
 * order, and an item waits only for earlier ones and for other ranks, so any number of resident
 * blocks makes progress. An item works out addresses, and returns a job for the engine to move the
 * data. All threads of a block call these functions together; the host is a block of one thread.
 *
 * A function that waits returns false on a GPU after an abort. On the host it does so whenever it
 * would have to wait, and is called again, so it must not count anything before its last wait.
 *
 * Include this after comm/device_fifo.h. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_RUN_H
#define COMM_ENGINE_MOE_RUN_H

#include "engine/moe/job.h"

#define FOR_EACH_THREAD(run, i, end)                                                               \
    for (uint32_t i = (run)->threads.index; (i) < (uint32_t)(end); (i) += (run)->threads.count)

/* The same, but all threads make every pass, so `i` may be past the end. */
#define FOR_EACH_PASS(threads, i, end)                                                             \
    for (uint32_t i = (threads).index; (i) - (threads).index < (uint32_t)(end);                    \
         (i) += (threads).count)

/* ---- The engine defines these ---- */

/* Waits until each thread's `*word` has reached its `target`. A word may be NULL. `peer` brings it
 * about, or is NO_PEER if this rank does. Meanwhile puts are delivered. */
COMM_INLINE bool moe_await(struct moe_run *run, const uint64_t *word, uint64_t target, int peer);

/* Gives the place where a job is to write the data of its put: `source`, or a slot of the FIFO. It
 * may wait for that, and gives NULL after an abort. */
COMM_INLINE char *moe_open_put(struct moe_run *run, struct moe_job *job, char *source);

/* Gives the sum of the values of the team's lower threads, and that of all in `*total`. */
COMM_INLINE uint32_t moe_scan(struct comm_threads team, uint32_t value, uint32_t *total);

/* Gives the thread's warp if `is_short`, else its block. */
COMM_INLINE struct comm_threads moe_team(const struct moe_run *run, bool is_short);

/* Any one thread may call this. Its item then returns false, and the watchdog does the rest. */
COMM_INLINE void moe_fault(const struct moe_run *run, enum moe_fault what, int peer, uint64_t first,
                           uint64_t second, uint64_t third);

/* Any one thread may call this. It shows a position to the watchdog. */
COMM_INLINE void moe_publish_position(const struct moe_run *run, uint64_t position);

/* ---- For the stages ---- */

COMM_INLINE uint32_t divide_up(uint32_t value, uint32_t by) { return (value + by - 1) / by; }
COMM_INLINE uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
COMM_INLINE uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

COMM_INLINE uint64_t *awaited_word(const struct moe_run *run, int peer, int signal) {
    return &run->launch->window.state.awaited[comm_counter_index(peer, signal)];
}

COMM_INLINE const uint64_t *arrived_word(const struct moe_run *run, int peer, int signal) {
    return &run->launch->window.state.arrived[comm_counter_index(peer, signal)];
}

COMM_INLINE struct moe_progress *progress_of(const struct moe_run *run) {
    return (struct moe_progress *)awaited_word(run, run->launch->window.rank, WORD_PROGRESS);
}

COMM_INLINE uint64_t *position_word(const struct moe_run *run) {
    return awaited_word(run, run->launch->window.rank, WORD_POSITION);
}

/* Gives the rank's position with this call, until the call has stored that. */
COMM_INLINE uint64_t next_position(const struct moe_run *run) {
    const struct moe_operation *call = &run->launch->call;
    uint32_t phases = call->kind == MOE_ALL_TO_ALL_V ? 2 : call->moe.sends + call->moe.receives;
    return moe_position_after(*position_word(run), call->kind, phases);
}

/* Waits until an earlier stage of this launch has been closed. */
COMM_INLINE bool await_stage(struct moe_run *run, int stage) {
    return run->blocks == 1 ||
           moe_await(run, run->threads.index == 0 ? &progress_of(run)->closed[stage] : NULL, 1,
                     NO_PEER);
}

/* Each thread waits until its peer, unless that is NO_PEER, has raised `signal` `count` times. */
COMM_INLINE bool await_signals(struct moe_run *run, int peer, int signal, uint32_t count) {
    bool waits = peer != NO_PEER;
    return moe_await(run, waits ? arrived_word(run, peer, signal) : NULL,
                     waits ? *awaited_word(run, peer, signal) + count : 0,
                     peer == run->launch->window.rank ? NO_PEER : peer);
}

COMM_INLINE void copy_scales(const struct moe_run *run, const struct moe_job *job) {
    const struct row_table *table = run->table;
    FOR_EACH_THREAD (run, i, job->rows * job->width * job->scale_count) {
        uint32_t link = i / job->scale_count, group = i % job->scale_count;
        if (table->links[link])
            table->link_scales[link][group] = table->row_scales[link / job->width][group];
    }
}

#endif
