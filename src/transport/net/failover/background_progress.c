#include "transport/net/failover/background_progress.h"

#include "base/log.h"
#include "base/system.h"
#include "transport/net/failover/failover.h"
#include <sys/param.h>

/* A slot that waits for its receiver is polled after a fraction of the time that it has waited. */
enum { TICK_MS = 200, SLEEP_DIVISOR = 16, MAX_SLEEP_MS = 8 };

static void send_rest(struct background_progress *background, int64_t now_ms) {
    bool has_rest = false;
    for (struct proxy_connection *connection = background->scheduler->connections; connection;
         connection = connection->next) {
        if (!proxy_connection_has_unsent(connection)) continue;
        proxy_connection_lock(connection);
        if (proxy_connection_progress(connection)) background->moved_ms = now_ms;
        proxy_connection_unlock(connection);
        has_rest |= proxy_connection_has_unsent(connection);
    }
    if (!has_rest) return;
    background->is_sending = true;
    poller_wake_at(&background->member.poller,
                   now_ms + MIN(1 + (now_ms - background->moved_ms) / SLEEP_DIVISOR, MAX_SLEEP_MS));
}

static void progress(struct background_progress *background) {
    struct proxy_scheduler *scheduler = background->scheduler;
    if (failure_result(scheduler->context.owner.failure) != COMM_SUCCESS) return;
    int64_t now_ms = system_now_ms();
    if (atomic_exchange(&background->is_sending, false))
        send_rest(background, now_ms);
    else
        background->moved_ms = now_ms;
    if (!scheduler->context.failover_ops) return;
    for (struct failover *failover = background->failovers; failover; failover = failover->next)
        failover_step(failover, &background->member.poller, now_ms);
    poller_wake_at(&background->member.poller, event_loop_next_beat(now_ms, TICK_MS));
}

static void step(void *context) {
    struct background_progress *background = context;
    log_use_rank_table(background->scheduler->context.owner.failure->rank_table);
    progress(background);
    log_use_rank_table(NULL);
}

static void wake_for_socket(void *context, int peer) {
    (void)peer;
    event_loop_wake(&((struct background_progress *)context)->member);
}

comm_result_t background_progress_start(struct background_progress *background) {
    struct proxy_scheduler *scheduler = background->scheduler;
    scheduler->context.failover_member = &background->member;
    background->member.step = step;
    background->member.context = background;
    COMM_TRY(event_loop_join(&background->member, EVENT_LOOP_LINKS));
    if (scheduler->context.failover_ops)
        bootstrap_set_socket_callback(scheduler->context.owner.peers, wake_for_socket, background);
    return COMM_SUCCESS;
}

void background_progress_stop(struct background_progress *background) {
    if (!event_loop_has(&background->member)) return;
    bootstrap_set_socket_callback(background->scheduler->context.owner.peers, NULL, NULL);
    event_loop_leave(&background->member);
    poller_free(&background->member.poller);
    background->member = (struct event_loop_member){0};
}

comm_result_t background_progress_add_link(struct background_progress *background,
                                           const struct network_link *link,
                                           struct proxy_connection **added) {
    /* It is allocated first, because a connection cannot be taken back once others can see it. */
    struct failover *failover = NULL;
    if (background->scheduler->context.failover_ops) COMM_TRY(SYSTEM_ALLOCATE(failover, 1));
    comm_result_t result = proxy_scheduler_add(background->scheduler, link, added);
    if (result != COMM_SUCCESS || !failover) {
        free(failover);
        return result;
    }
    *failover = (struct failover){
        .next = background->failovers, .scheduler = background->scheduler, .connection = *added};
    background->failovers = failover;
    return COMM_SUCCESS;
}

void background_progress_drop_links(struct background_progress *background) {
    for (struct failover *failover; (failover = background->failovers); free(failover)) {
        background->failovers = failover->next;
        failover_cancel(failover);
    }
    proxy_scheduler_clear(background->scheduler);
}

void background_progress_send_rest(struct background_progress *background) {
    background->is_sending = true;
    event_loop_wake(&background->member);
}
