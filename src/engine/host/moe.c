#include "engine/host/moe.h"
#include "engine/host/one_sided.h"
#include "engine/host/rows.h"
#include "engine/moe/launch.h"

#include "comm/device_fifo.h"
#include "engine/moe/stages.h"

_Static_assert(WORD_PROGRESS + sizeof(struct moe_progress) / sizeof(uint64_t) <= COMM_ALL_SIGNALS &&
                   (int)DISPATCH_STAGES <= MAX_STAGES && (int)VARIED_STAGES <= MAX_STAGES,
               "the progress of a kernel has room");

struct host_moe {
    struct moe_launch launch;
    struct moe_run run;
    struct row_table table;
    enum { OPENING, WORKING, PUTTING } phase;
    int index;
    struct moe_stage stage;
    uint32_t item;
    struct moe_job job;
};

/* ---- What run.h asks for ---- */

static struct host_engine *engine_of(const struct moe_run *run) {
    return (struct host_engine *)run->engine;
}

COMM_INLINE bool moe_await(struct moe_run *run, const uint64_t *word, uint64_t target, int peer) {
    while (word && comm_load_acquire(word) < target)
        if (!host_wait_for(engine_of(run), peer)) return false;
    return true;
}

COMM_INLINE char *moe_open_put(struct moe_run *run, struct moe_job *job, char *source) {
    (void)run, (void)job;
    return source;
}

COMM_INLINE uint32_t moe_scan(struct comm_threads team, uint32_t value, uint32_t *total) {
    (void)team;
    *total = value;
    return 0;
}

COMM_INLINE struct comm_threads moe_team(const struct moe_run *run, bool is_short) {
    (void)is_short;
    return run->threads;
}

COMM_INLINE void moe_fault(const struct moe_run *run, enum moe_fault what, int peer, uint64_t first,
                           uint64_t second, uint64_t third) {
    struct journal *journal = engine_of(run)->base.view.journal;
    if (journal_load(&journal->fault) != FAULT_NONE) return;
    host_store_entry(&journal->fault_mine, (struct journal_entry){what, first});
    host_store_entry(&journal->fault_theirs, (struct journal_entry){second, third});
    comm_store_relaxed(&journal->fault_peer, peer);
    comm_store_relaxed(&journal->fault, FAULT_MOE);
}

COMM_INLINE void moe_publish_position(const struct moe_run *run, uint64_t position) {
    comm_store_relaxed(&engine_of(run)->base.view.journal->moe_position, position);
}

/* ---- Steps, each of which returns whether anything moved ---- */

static bool put(struct host_engine *engine, struct host_moe *state) {
    const comm_device_window_t *window = &state->launch.window;
    const struct moe_job *job = &state->job;
    int64_t place = window->state.peers[job->peer].place;
    bool is_done = place >= 0, moved = true;
    if (place < 0) {
        moved = host_put_part(engine, job->peer, job->message, job->source, &is_done);
    } else {
        memcpy(window->base + place * window->stride + job->message.offset, job->source,
               job->message.bytes);
        if (job->message.signal)
            comm_signal_mapped(&window->state, window->rank, job->peer, place,
                               (int)job->message.signal - 1);
    }
    if (is_done) state->phase = WORKING;
    return moved;
}

static bool run_item(struct host_moe *state) {
    const struct moe_launch *launch = &state->launch;
    struct moe_job *job = &state->job;
    *job = (struct moe_job){.peer = NO_PEER};
    if (!stage_item(&state->run, launch->call.kind, state->index, &state->stage, state->item, job))
        return false;
    host_move_rows(&state->table, job, launch->layout.type, launch->call.moe.float8);
    copy_scales(&state->run, job);
    state->item++;
    if (job->peer != NO_PEER) state->phase = PUTTING;
    return true;
}

static bool take_step(struct host_engine *engine, struct host_moe *state) {
    int kind = state->launch.call.kind;
    if (state->phase == PUTTING) return put(engine, state);
    if (state->phase == OPENING) {
        state->stage = (struct moe_stage){0};
        if (!stage_open(&state->run, kind, state->index, &state->stage)) return false;
        state->item = 0;
        state->phase = WORKING;
        return true;
    }
    if (state->item < state->stage.items) return run_item(state);
    if (state->stage.items && state->stage.closes && !stage_close(&state->run, kind, state->index))
        return false;
    state->index++;
    state->phase = OPENING;
    return true;
}

/* ---- Calls ---- */

static bool begin(struct host_engine *engine, const struct one_sided_call *call) {
    const struct rank_view *view = &engine->base.view;
    if (!engine->moe && SYSTEM_ALLOCATE(engine->moe, 1) != COMM_SUCCESS) {
        failure_raise(view->failure, COMM_ERROR_SYSTEM);
        return false;
    }
    struct host_moe *state = engine->moe;
    state->launch =
        moe_launch_of(call, (comm_device_window_t){view->rank, view->nranks,
                                                   .state = view->windows->one_sided.state});
    state->run = (struct moe_run){ONE_THREAD, 1, &state->launch, &state->table, .engine = engine};
    state->phase = OPENING;
    state->index = 0;
    return stages_begin(&state->run, call->moe.kind);
}

/* After a fault nothing moves, until the watchdog has failed the communicator. */
bool host_moe_progress(struct host_engine *engine) {
    struct host_one_sided *at = &engine->one_sided;
    bool moved = false;
    for (; at->moe_done < engine->list->one_sided_count; at->moe_done++) {
        const struct one_sided_call *call = &engine->list->one_sided[at->moe_done].one_sided;
        if (call->moe.kind == MOE_NONE) continue;
        if (journal_load(&engine->base.view.journal->fault) != FAULT_NONE) return false;
        if (!at->moe_has_begun && !begin(engine, call)) return moved;
        at->moe_has_begun = true;
        for (; engine->moe->index < stage_count(call->moe.kind); moved = true)
            if (!take_step(engine, engine->moe)) return moved;
        stages_end(&engine->moe->run, call->moe.kind);
        at->moe_has_begun = false;
    }
    return moved;
}

void host_moe_poison(const struct task_list *list) {
    for (int i = 0; i < list->one_sided_count; i++) {
        const struct one_sided_call *call = &list->one_sided[i].one_sided;
        for (int index = 0; call->moe.kind != MOE_NONE && index < MOE_OUTPUTS; index++) {
            struct moe_output output =
                moe_output_at(&call->moe, call->window->moe, list->engine->view.nranks, index);
            if (output.bytes) memset(output.at, 0xFF, output.bytes);
        }
    }
}
