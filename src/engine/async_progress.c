#include "engine/async_progress.h"
#include "base/log.h"
#include "base/system.h"
#include "engine/engine.h"

/* The thread looks less often the longer it has had nothing to do. */
enum { SHORTEST_SLEEP_US = 100, LONGEST_SLEEP_US = 8000 };

struct async_progress {
    struct engine *engine;
    pthread_t thread;
    atomic_bool stopping;
    struct peer_history {
        uint32_t socket_events;
        uint64_t full_at; /* One more than the credit, if the FIFO was full at the last look. */
    } * peers;
};

static comm_result_t accept_fifo(const struct rank_view *view, int peer) {
    if (!links_are_proxied(view->links, peer) ||
        !bootstrap_has_socket(view->links->me.peers, peer, MESSAGE_CHANNEL))
        return COMM_SUCCESS;
    return one_sided_connect(&view->windows->one_sided, peer, false);
}

static bool stays_full(const struct message_fifo *fifo, struct peer_history *history) {
    uint64_t before = history->full_at;
    history->full_at = message_fifo_pending(fifo) == COMM_FIFO_SLOTS
                           ? journal_load(&fifo->control->credit) + 1
                           : 0;
    return history->full_at && history->full_at == before;
}

/* On the host no proxy receives, so this thread does that too. */
static comm_result_t look(struct async_progress *progress, bool *is_busy) {
    const struct rank_view *view = &progress->engine->view;
    bool delivers = !progress->engine->on_gpu;
    for (int peer = 0; peer < view->nranks; peer++) {
        const struct message_fifo *fifo = &view->windows->one_sided.fifos.ends[peer][false];
        struct peer_history *history = &progress->peers[peer];
        if (fifo->control) {
            delivers |= stays_full(fifo, history);
            continue;
        }
        uint32_t events = bootstrap_socket_event_count(view->links->me.peers, peer);
        if (events != history->socket_events) COMM_TRY(accept_fifo(view, peer));
        history->socket_events = events;
    }
    if (delivers) COMM_TRY(engine_deliver(progress->engine, is_busy));
    return one_sided_check_puts(&view->windows->one_sided);
}

static void *run(void *argument) {
    struct async_progress *progress = argument;
    const struct rank_view *view = &progress->engine->view;
    struct gpu_scope scope = gpu_enter(view->gpu);
    log_use_rank_table(view->failure->rank_table);
    for (int sleep_us = SHORTEST_SLEEP_US;
         !progress->stopping && failure_result(view->failure) == COMM_SUCCESS;) {
        bool is_busy = false;
        failure_raise(view->failure, look(progress, &is_busy));
        if (is_busy) sleep_us = SHORTEST_SLEEP_US;
        if (!is_busy || progress->engine->on_gpu) system_sleep_us(sleep_us);
        if (sleep_us < LONGEST_SLEEP_US) sleep_us += sleep_us / 4;
    }
    gpu_leave(view->gpu, scope);
    return NULL;
}

static void free_progress(struct async_progress **progress) {
    free((*progress)->peers);
    free(*progress);
    *progress = NULL;
}

comm_result_t async_progress_start(struct async_progress **progress, struct engine *engine) {
    if (*progress || !engine->view.windows->one_sided.state.windows) return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(*progress, 1));
    (*progress)->engine = engine;
    comm_result_t result = SYSTEM_ALLOCATE((*progress)->peers, engine->view.nranks);
    if (result == COMM_SUCCESS)
        result = system_start_thread(&(*progress)->thread, "comm-progress", run, *progress);
    if (result != COMM_SUCCESS) free_progress(progress);
    return result;
}

void async_progress_stop(struct async_progress **progress) {
    if (!*progress) return;
    (*progress)->stopping = true;
    pthread_join((*progress)->thread, NULL);
    free_progress(progress);
}

comm_result_t async_progress_flush(struct engine *engine) {
    if (!engine->view.windows->one_sided.state.windows) return COMM_SUCCESS;
    for (int peer = 0; peer < engine->view.nranks; peer++)
        COMM_TRY(accept_fifo(&engine->view, peer));
    return engine_deliver(engine, &(bool){false});
}
