/* Threads that help a proxy for as long as large slots move. They sleep between bursts, and end
 * when it dismisses them. */
#ifndef COMM_TRANSPORT_NET_PROXY_THREAD_POOL_H
#define COMM_TRANSPORT_NET_PROXY_THREAD_POOL_H

#include "base/system.h"
#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_HELPERS = 7, HELPER_SPIN_NS = 1000 * 1000 };

struct helpers {
    /* Set by helpers_init. `help` makes one pass over the work, and is true if anything moved. */
    bool (*help)(void *context);
    void *context;

    _Atomic int64_t bulk_ns; /* when a large slot last moved; any thread may set it */

    /* The rest is private. */
    pthread_mutex_t mutex;
    pthread_cond_t bulk_began;
    atomic_bool leaving;
    atomic_int asleep;
    int count;
    pthread_t threads[MAX_HELPERS];
};

void helpers_init(struct helpers *helpers, bool (*help)(void *context), void *context);

/* Both for one thread, whose processors the helpers inherit. */
void helpers_call(struct helpers *helpers, int count);
void helpers_dismiss(struct helpers *helpers);

/* One turn of a loop that has found nothing to do for `idle_ns`. */
void helpers_spin(int64_t idle_ns);

#endif
