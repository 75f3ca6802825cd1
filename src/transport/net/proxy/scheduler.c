#include "transport/net/proxy/scheduler.h"

#include "base/system.h"
#include <sys/param.h>

enum {
    /* A receiving end that has moved a slot is polled in each of the next BUSY_PASSES passes, and
     * after that once in QUIET_INTERVAL. */
    BUSY_PASSES = 2048,
    QUIET_INTERVAL = 8,
    /* A quiet link of sends stays active for ACTIVE_AGE passes. A pass in which a collective's slot
     * moves counts as COLLECTIVE_AGE of them. */
    ACTIVE_AGE = 256,
    COLLECTIVE_AGE = 32,
    /* A pass polls this many inactive connections, with one more for every few idle passes. */
    MIN_POLLS = 2,
    MAX_POLLS = 16,
    IDLE_PASSES_PER_POLL = 16,
    /* It also polls one for each such time since the last pass, which makes up for a sleep. */
    POLL_EVERY_NS = 1000,
};

#define LOAD_RELAXED(word) atomic_load_explicit(&(word), memory_order_relaxed)
#define STORE_RELAXED(word, value) atomic_store_explicit(&(word), value, memory_order_relaxed)

static bool serves_collectives(const struct proxy_connection *connection) {
    return connection->link.channel < connection->context->owner.plan->channels;
}

static void activate(struct proxy_scheduler *scheduler, struct proxy_connection *connection) {
    STORE_RELAXED(connection->busy_at_age, LOAD_RELAXED(scheduler->age));
    if (LOAD_RELAXED(connection->is_active)) return;
    pthread_mutex_lock(&scheduler->active_lock);
    if (!atomic_exchange(&connection->is_active, true)) {
        connection->next_active = scheduler->active;
        scheduler->active = connection;
        scheduler->inactive_count--;
    }
    pthread_mutex_unlock(&scheduler->active_lock);
}

static bool is_stale(const struct proxy_connection *connection, uint64_t age) {
    return LOAD_RELAXED(connection->busy_at_age) + ACTIVE_AGE < age &&
           !serves_collectives(connection) && connection->state == PROXY_RUNNING &&
           !connection->wants_data;
}

/* A removed connection keeps its `next_active`, since another thread may be walking over it. */
static void deactivate_stale(struct proxy_scheduler *scheduler, uint64_t age) {
    if (pthread_mutex_trylock(&scheduler->active_lock) != 0) return;
    for (struct proxy_connection *_Atomic *place = &scheduler->active, *connection;
         (connection = *place);) {
        if (is_stale(connection, age)) {
            *place = connection->next_active;
            connection->is_active = false;
            scheduler->inactive_count++;
        } else {
            place = &connection->next_active;
        }
    }
    pthread_mutex_unlock(&scheduler->active_lock);
}

void proxy_scheduler_request(struct proxy_scheduler *scheduler,
                             struct proxy_connection *connection) {
    if (!connection->link.sending) STORE_RELAXED(connection->wants_data, true);
    activate(scheduler, connection);
}

comm_result_t proxy_scheduler_add(struct proxy_scheduler *scheduler,
                                  const struct network_link *link,
                                  struct proxy_connection **added) {
    if (link->payload_dma_buf >= 0 && !(scheduler->context.backend.traits & COMM_TRANSPORT_DMA_BUF))
        return error_set(COMM_ERROR_INTERNAL, "%s cannot reach GPU memory",
                         scheduler->context.backend.table->name);
    struct proxy_connection *connection;
    COMM_TRY(SYSTEM_ALLOCATE(connection, 1));
    proxy_connection_open(connection, &scheduler->context, link);
    /* The sender connects, so that it need not wait for the receiver to add its end. */
    comm_result_t result =
        link->sending
            ? bootstrap_connect(scheduler->context.owner.peers, link->peer, link->channel,
                                backend_pick_socket_path(&scheduler->context.backend, link, 0))
            : COMM_SUCCESS;
    if (result != COMM_SUCCESS) {
        free(connection);
        return result;
    }
    connection->next = scheduler->connections;
    scheduler->connections = *added = connection;
    scheduler->inactive_count++;
    activate(scheduler, connection);
    return COMM_SUCCESS;
}

void proxy_scheduler_clear(struct proxy_scheduler *scheduler) {
    for (struct proxy_connection *connection = scheduler->connections, *next; connection;
         connection = next) {
        next = connection->next;
        proxy_connection_close(connection);
        free(connection);
    }
    scheduler->connections = scheduler->active = scheduler->next_polled = NULL;
    scheduler->inactive_count = 0;
}

/* Asking a transport costs a call for each link, and most links serve only large operations. */
static bool is_due(const struct proxy_connection *connection, uint64_t pass) {
    return connection->link.channel == 0 || !serves_collectives(connection) ||
           pass - connection->moved_in_pass < BUSY_PASSES ||
           (pass + connection->link.channel) % QUIET_INTERVAL == 0;
}

/* `pass` is the number of a pass over all receivers, and zero for any other pass. */
static bool has_work(const struct proxy_connection *connection, uint64_t pass) {
    if (!proxy_connection_is_set_up(connection))
        return system_now_ns() >= connection->not_before_ns;
    if (connection->link.sending) return proxy_connection_has_unsent(connection);
    return (connection->wants_data || (pass && is_due(connection, pass))) &&
           fifo_has_room(__atomic_load_n(connection->link.end.credit, __ATOMIC_ACQUIRE),
                         connection->done, connection->ring.depth);
}

static bool try_progress(struct proxy_scheduler *scheduler, struct proxy_connection *connection,
                         uint64_t pass) {
    if (connection->locked || !has_work(connection, pass) || !proxy_connection_try_lock(connection))
        return false;
    bool is_needed = connection->link.sending || connection->wants_data,
         moved = proxy_connection_progress(connection);
    if (moved && pass) connection->moved_in_pass = pass;
    proxy_connection_unlock(connection);
    if ((moved || is_needed || connection->state != PROXY_RUNNING) &&
        !serves_collectives(connection))
        activate(scheduler, connection);
    return moved;
}

static int64_t count_polls(struct proxy_scheduler *scheduler) {
    /* The host engine names every link that it uses. */
    if (!scheduler->context.owner.threaded) return 1;
    int64_t now_ns = system_now_ns(), passed_ns = now_ns - LOAD_RELAXED(scheduler->polled_ns);
    STORE_RELAXED(scheduler->polled_ns, now_ns);
    return MIN(MIN_POLLS + LOAD_RELAXED(scheduler->idle_passes) / IDLE_PASSES_PER_POLL, MAX_POLLS) +
           MAX(passed_ns, 0) / POLL_EVERY_NS;
}

/* If one has work, as in an all-to-all, its neighbours are likely to, so the poll goes further. */
static bool poll_inactive(struct proxy_scheduler *scheduler, uint64_t pass) {
    bool moved = false;
    struct proxy_connection *first = scheduler->next_polled;
    if (!first) first = scheduler->connections;
    struct proxy_connection *connection = first;
    for (int64_t polls = count_polls(scheduler); polls > 0; polls--) {
        if (!LOAD_RELAXED(connection->is_active) && try_progress(scheduler, connection, pass)) {
            moved = true;
            polls += MAX_POLLS;
        }
        connection = connection->next ? connection->next : scheduler->connections;
        if (connection == first) break;
    }
    atomic_store_explicit(&scheduler->next_polled, connection, memory_order_release);
    return moved;
}

bool proxy_scheduler_run(struct proxy_scheduler *scheduler, bool all_receivers) {
    if (failure_result(scheduler->context.owner.failure) != COMM_SUCCESS) return false;
    uint64_t pass = all_receivers ? ++scheduler->passes : 0, age = LOAD_RELAXED(scheduler->age),
             aging = 1;
    bool moved = false, has_stale = false;
    for (struct proxy_connection *connection = scheduler->active; connection;
         connection = connection->next_active) {
        if (!try_progress(scheduler, connection, pass)) {
            has_stale |= is_stale(connection, age);
            continue;
        }
        moved = true;
        if (serves_collectives(connection)) aging = COLLECTIVE_AGE;
    }
    if (has_stale) deactivate_stale(scheduler, age);
    if (LOAD_RELAXED(scheduler->inactive_count) > 0) moved |= poll_inactive(scheduler, pass);
    STORE_RELAXED(scheduler->age, age + aging);
    STORE_RELAXED(scheduler->idle_passes, moved ? 0 : LOAD_RELAXED(scheduler->idle_passes) + 1);
    return moved;
}
