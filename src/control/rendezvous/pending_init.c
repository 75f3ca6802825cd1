#include "control/rendezvous/pending_init.h"
#include "base/system.h"
#include "control/rendezvous/unique_id.h"

/* An id that was handed to another thread waits this long for the previous id to be used. */
enum { OVERTAKE_MS = 1000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pending_init *pending_inits;
static bool was_used[UINT16_MAX + 1]; /* This is indexed by the serial of this process's ids. */

static void forget_all_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pending_inits = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_all_in_child);
}

void pending_init_open(struct pending_init *pending_init, const comm_unique_id_t *id, int rank) {
    struct unique_id unique_id;
    if (!unique_id_decode(&unique_id, id) || !unique_id.host[0]) return;
    pthread_mutex_lock(&lock);
    *pending_init = (struct pending_init){.next = pending_inits,
                                          .stamp = unique_id.stamp,
                                          .caller = id_stamp_of_caller(),
                                          .origin = id_stamp_origin(unique_id.stamp),
                                          .port = unique_id.endpoint.port,
                                          .rank = rank,
                                          .called_ms = system_now_ms()};
    pending_inits = pending_init;
    if (pending_init->origin >= ORIGIN_PROCESS) was_used[pending_init->stamp.serial] = true;
    pthread_mutex_unlock(&lock);
}

void pending_init_close(struct pending_init *pending_init) {
    pthread_mutex_lock(&lock);
    struct pending_init **place = &pending_inits;
    while (*place && *place != pending_init) place = &(*place)->next;
    if (*place) *place = pending_init->next;
    pthread_mutex_unlock(&lock);
}

void pending_init_set_joined(struct pending_init *pending_init, bool has_joined) {
    pthread_mutex_lock(&lock);
    pending_init->has_joined = has_joined;
    pthread_mutex_unlock(&lock);
}

static bool yields_to(const struct pending_init *pending_init, const struct pending_init *other) {
    if (other->port != pending_init->port) return false;
    /* If this process also has the id's rank 0, no other session can be meant. */
    if (id_stamp_equal(other->stamp, pending_init->stamp))
        return pending_init->rank != 0 && other->rank == 0;
    if (other->has_joined) return false;
    /* A sent id goes first, so that the thread's own ids cannot be matched with its session. */
    if (other->origin == ORIGIN_ELSEWHERE)
        return pending_init->rank != 0 && id_stamp_same_maker(other->caller, pending_init->caller);
    return id_stamp_precedes(other->stamp, pending_init->stamp) &&
           (pending_init->rank != 0 || other->rank == 0);
}

static bool would_overtake(const struct pending_init *pending_init) {
    uint16_t previous = pending_init->stamp.serial - 1;
    return pending_init->origin == ORIGIN_PROCESS && previous && !was_used[previous] &&
           system_now_ms() < pending_init->called_ms + OVERTAKE_MS;
}

bool pending_init_has_turn(const struct pending_init *pending_init) {
    if (pending_init->origin == ORIGIN_ELSEWHERE) return pending_init->rank == 0;
    pthread_mutex_lock(&lock);
    const struct pending_init *other = pending_inits;
    while (other && !yields_to(pending_init, other)) other = other->next;
    bool has_turn = !other && !would_overtake(pending_init);
    pthread_mutex_unlock(&lock);
    return has_turn;
}

bool pending_init_expects_rank_zero(int port) {
    pthread_mutex_lock(&lock);
    const struct pending_init *pending_init = pending_inits;
    while (pending_init &&
           (pending_init->port != port || pending_init->rank != 0 || pending_init->has_joined))
        pending_init = pending_init->next;
    pthread_mutex_unlock(&lock);
    return pending_init;
}
