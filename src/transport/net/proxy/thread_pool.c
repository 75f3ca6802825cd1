#include "transport/net/proxy/thread_pool.h"

#include <sched.h>

/* Two proxy threads may have been woken onto one core. Each then adds this much to the latency of
 * the other. */
enum { YIELD_AFTER_NS = 2000 };

void proxy_pool_init(struct proxy_pool *pool, bool (*work)(void *context), void *context) {
    *pool = (struct proxy_pool){.work = work,
                                .context = context,
                                .mutex = PTHREAD_MUTEX_INITIALIZER,
                                .bulk_began = PTHREAD_COND_INITIALIZER};
}

void proxy_pool_spin(int64_t idle_ns) {
    if (idle_ns < YIELD_AFTER_NS)
        system_relax();
    else
        sched_yield();
}

static bool bulk_is_over(const struct proxy_pool *pool) {
    return system_now_ns() - pool->bulk_ns > PROXY_POOL_SPIN_NS;
}

static void wake(struct proxy_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->bulk_began);
    pthread_mutex_unlock(&pool->mutex);
}

static void await_bulk(struct proxy_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->asleep++;
    while (!pool->stopping && bulk_is_over(pool))
        pthread_cond_wait(&pool->bulk_began, &pool->mutex);
    pool->asleep--;
    pthread_mutex_unlock(&pool->mutex);
}

static void *run(void *argument) {
    struct proxy_pool *pool = argument;
    for (int64_t active_ns = 0; !pool->stopping;) {
        if (pool->work(pool->context))
            active_ns = system_now_ns();
        else if (bulk_is_over(pool))
            await_bulk(pool);
        else
            proxy_pool_spin(system_now_ns() - active_ns);
    }
    return NULL;
}

/* A thread that cannot start costs only speed. */
void proxy_pool_start(struct proxy_pool *pool, int count) {
    if (pool->asleep > 0) wake(pool);
    while (pool->count < count && pool->count < PROXY_POOL_MAX_THREADS &&
           system_start_thread(&pool->threads[pool->count], "comm-proxy-bulk", run, pool) ==
               COMM_SUCCESS)
        pool->count++;
}

void proxy_pool_stop(struct proxy_pool *pool) {
    if (pool->count == 0) return;
    pool->stopping = true;
    wake(pool);
    while (pool->count > 0) pthread_join(pool->threads[--pool->count], NULL);
    pool->stopping = false;
}
