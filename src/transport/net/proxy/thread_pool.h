/* Extra threads that share a proxy thread's work for as long as large slots move. They sleep
 * between bursts, and end when the proxy thread stops them. */
#ifndef COMM_TRANSPORT_NET_PROXY_THREAD_POOL_H
#define COMM_TRANSPORT_NET_PROXY_THREAD_POOL_H

#include "base/system.h"
#include <stdatomic.h>
#include <stdbool.h>

enum { PROXY_POOL_MAX_THREADS = 7 };

/* The threads spin for this long after the last large slot. */
enum { PROXY_POOL_SPIN_NS = 1000 * 1000 };

struct proxy_pool {
    bool (*work)(void *context);
    void *context;
    _Atomic int64_t bulk_ns; /* A large slot last moved at this time. Any thread may set it. */

    /* The rest is private. */
    pthread_mutex_t mutex;
    pthread_cond_t bulk_began;
    atomic_bool stopping;
    atomic_int asleep;
    int count;
    pthread_t threads[PROXY_POOL_MAX_THREADS];
};

/* `work` makes one pass, and returns whether anything moved. */
void proxy_pool_init(struct proxy_pool *pool, bool (*work)(void *context), void *context);

/* The first wakes or starts threads until there are `count`, and the second ends them all. Only one
 * thread calls these, and the pool's threads inherit its processors. */
void proxy_pool_start(struct proxy_pool *pool, int count);
void proxy_pool_stop(struct proxy_pool *pool);

/* Pauses a spinning thread that has found nothing to do for `idle_ns`. */
void proxy_pool_spin(int64_t idle_ns);

#endif
