#include "engine/host/dynamic.h"
#include "engine/dynamic/launch.h"
#include "engine/host/one_sided.h"
#include "engine/host/rows.h"

#include "comm/device_fifo.h"
#include "engine/dynamic/stages.h"

_Static_assert(WORD_PROGRESS + sizeof(struct dynamic_progress) / sizeof(uint64_t) <=
                       COMM_ALL_SIGNALS &&
                   (int)DISPATCH_STAGES <= MAX_STAGES && (int)VARIED_STAGES <= MAX_STAGES,
               "the progress of a kernel has room");

struct host_dynamic {
    struct dynamic_launch launch;
    struct dynamic_run run;
    struct row_table table;
    enum { OPENING, WORKING, PUTTING } phase;
    int index;
    struct dynamic_stage stage;
    uint32_t item;
    struct dynamic_job job;
};

/* ---- What run.h asks for ---- */

static struct host_engine *engine_of(const struct dynamic_run *run) {
    return (struct host_engine *)run->engine;
}

COMM_INLINE bool dynamic_await(struct dynamic_run *run, const uint64_t *word, uint64_t target,
                               int peer) {
    while (word && comm_load_acquire(word) < target)
        if (!host_wait_for(engine_of(run), peer)) return false;
    return true;
}

COMM_INLINE uint32_t dynamic_scan(struct comm_threads team, uint32_t value, uint32_t *total) {
    (void)team;
    *total = value;
    return 0;
}

COMM_INLINE struct comm_threads dynamic_team(const struct dynamic_run *run, bool is_short) {
    (void)is_short;
    return run->threads;
}

COMM_INLINE void dynamic_fault(const struct dynamic_run *run, enum dynamic_fault what, int peer,
                               uint64_t first, uint64_t second, uint64_t third) {
    struct journal *journal = engine_of(run)->base.view.journal;
    if (journal_load(&journal->fault) != FAULT_NONE) return;
    host_store_entry(&journal->fault_mine, (struct journal_entry){what, first});
    host_store_entry(&journal->fault_theirs, (struct journal_entry){second, third});
    comm_store_relaxed(&journal->fault_peer, peer);
    comm_store_relaxed(&journal->fault, FAULT_DYNAMIC);
}

COMM_INLINE void dynamic_publish_position(const struct dynamic_run *run) {
    comm_store_relaxed(&engine_of(run)->base.view.journal->dynamic_position, run->position);
}

/* ---- Steps, each of which returns whether anything moved ---- */

static bool put(struct host_engine *engine, struct host_dynamic *state) {
    const comm_device_window_t *window = &state->launch.window;
    const struct dynamic_job *job = &state->job;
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

static bool run_item(struct host_dynamic *state) {
    const struct dynamic_launch *launch = &state->launch;
    struct dynamic_job *job = &state->job;
    *job = (struct dynamic_job){.peer = NO_PEER};
    if (!stage_item(&state->run, launch->call.kind, state->index, &state->stage, state->item, job))
        return false;
    host_move_rows(&state->table, job, launch->layout.type, launch->call.moe.float8);
    copy_scales(&state->run, job);
    state->item++;
    if (job->peer != NO_PEER) state->phase = PUTTING;
    return true;
}

static bool take_step(struct host_engine *engine, struct host_dynamic *state) {
    int kind = state->launch.call.kind;
    if (state->phase == PUTTING) return put(engine, state);
    if (state->phase == OPENING) {
        state->stage = (struct dynamic_stage){0};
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
    if (!engine->dynamic && SYSTEM_ALLOCATE(engine->dynamic, 1) != COMM_SUCCESS) {
        failure_raise(view->failure, COMM_ERROR_SYSTEM);
        return false;
    }
    struct host_dynamic *state = engine->dynamic;
    state->launch =
        dynamic_launch_of(call, (comm_device_window_t){view->rank, view->nranks,
                                                       .state = view->windows->one_sided.state});
    state->run =
        (struct dynamic_run){ONE_THREAD, 1, &state->launch, &state->table, .engine = engine};
    state->phase = OPENING;
    state->index = 0;
    return stages_begin(&state->run, call->dynamic.kind);
}

/* After a fault nothing moves, until the watchdog has failed the communicator. */
bool host_dynamic_progress(struct host_engine *engine) {
    struct host_one_sided *at = &engine->one_sided;
    bool moved = false;
    for (; at->dynamic_done < engine->list->one_sided_count; at->dynamic_done++) {
        const struct one_sided_call *call = &engine->list->one_sided[at->dynamic_done].one_sided;
        if (call->dynamic.kind == DYNAMIC_NONE) continue;
        if (journal_load(&engine->base.view.journal->fault) != FAULT_NONE) return false;
        if (!at->dynamic_has_begun && !begin(engine, call)) return moved;
        at->dynamic_has_begun = true;
        for (; engine->dynamic->index < stage_count(call->dynamic.kind); moved = true)
            if (!take_step(engine, engine->dynamic)) return moved;
        stages_end(&engine->dynamic->run, call->dynamic.kind);
        at->dynamic_has_begun = false;
    }
    return moved;
}

void host_dynamic_poison(const struct task_list *list) {
    for (int i = 0; i < list->one_sided_count; i++) {
        const struct one_sided_call *call = &list->one_sided[i].one_sided;
        for (int index = 0; call->dynamic.kind != DYNAMIC_NONE && index < DYNAMIC_OUTPUTS;
             index++) {
            struct dynamic_output output = dynamic_output_at(&call->dynamic, call->window->moe,
                                                             list->engine->view.nranks, index);
            if (output.bytes) memset(output.at, 0xFF, output.bytes);
        }
    }
}
