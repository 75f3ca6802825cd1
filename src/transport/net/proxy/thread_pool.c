#include "transport/net/proxy/thread_pool.h"

#include <sched.h>

/* Two proxies may have been woken onto one core, and then each adds this much to the other's hops.
 */
enum { YIELD_AFTER_NS = 2000 };

void helpers_init(struct helpers *helpers, bool (*help)(void *context), void *context) {
    *helpers = (struct helpers){.help = help,
                                .context = context,
                                .mutex = PTHREAD_MUTEX_INITIALIZER,
                                .bulk_began = PTHREAD_COND_INITIALIZER};
}

void helpers_spin(int64_t idle_ns) {
    if (idle_ns < YIELD_AFTER_NS)
        system_relax();
    else
        sched_yield();
}

static bool bulk_is_over(const struct helpers *helpers) {
    return system_now_ns() - helpers->bulk_ns > HELPER_SPIN_NS;
}

static void wake(struct helpers *helpers) {
    pthread_mutex_lock(&helpers->mutex);
    pthread_cond_broadcast(&helpers->bulk_began);
    pthread_mutex_unlock(&helpers->mutex);
}

static void await_bulk(struct helpers *helpers) {
    pthread_mutex_lock(&helpers->mutex);
    helpers->asleep++;
    while (!helpers->leaving && bulk_is_over(helpers))
        pthread_cond_wait(&helpers->bulk_began, &helpers->mutex);
    helpers->asleep--;
    pthread_mutex_unlock(&helpers->mutex);
}

static void *run(void *argument) {
    struct helpers *helpers = argument;
    for (int64_t active_ns = 0; !helpers->leaving;) {
        if (helpers->help(helpers->context))
            active_ns = system_now_ns();
        else if (bulk_is_over(helpers))
            await_bulk(helpers);
        else
            helpers_spin(system_now_ns() - active_ns);
    }
    return NULL;
}

/* A helper that cannot start costs only speed. */
void helpers_call(struct helpers *helpers, int count) {
    if (helpers->asleep > 0) wake(helpers);
    while (helpers->count < count && helpers->count < MAX_HELPERS &&
           system_start_thread(&helpers->threads[helpers->count], "comm-proxy-bulk", run,
                               helpers) == COMM_SUCCESS)
        helpers->count++;
}

void helpers_dismiss(struct helpers *helpers) {
    if (helpers->count == 0) return;
    helpers->leaving = true;
    wake(helpers);
    while (helpers->count > 0) pthread_join(helpers->threads[--helpers->count], NULL);
    helpers->leaving = false;
}
