#include "control/rendezvous/booking.h"
#include "base/system.h"
#include "control/rendezvous/unique_id.h"

/* An id that was handed to another thread waits this long for the previous id to be used. */
enum { OVERTAKE_MS = 1000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct booking *bookings;
static bool was_used[UINT16_MAX + 1]; /* This is indexed by the serial of this process's ids. */

static void forget_all_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    bookings = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_all_in_child);
}

void booking_open(struct booking *booking, const comm_unique_id_t *id, int rank) {
    struct unique_id unique_id;
    if (!unique_id_decode(&unique_id, id) || !unique_id.host[0]) return;
    pthread_mutex_lock(&lock);
    *booking = (struct booking){.next = bookings,
                                .stamp = unique_id.stamp,
                                .caller = id_stamp_of_caller(),
                                .origin = id_stamp_origin(unique_id.stamp),
                                .port = unique_id.endpoint.port,
                                .rank = rank,
                                .called_ms = system_now_ms()};
    bookings = booking;
    if (booking->origin >= ORIGIN_PROCESS) was_used[booking->stamp.serial] = true;
    pthread_mutex_unlock(&lock);
}

void booking_close(struct booking *booking) {
    pthread_mutex_lock(&lock);
    struct booking **place = &bookings;
    while (*place && *place != booking) place = &(*place)->next;
    if (*place) *place = booking->next;
    pthread_mutex_unlock(&lock);
}

void booking_set_joined(struct booking *booking, bool has_joined) {
    pthread_mutex_lock(&lock);
    booking->has_joined = has_joined;
    pthread_mutex_unlock(&lock);
}

static bool yields_to(const struct booking *booking, const struct booking *other) {
    if (other->port != booking->port) return false;
    /* If this process also has the id's rank 0, no other session can be meant. */
    if (id_stamp_equal(other->stamp, booking->stamp)) return booking->rank != 0 && other->rank == 0;
    if (other->has_joined) return false;
    /* A sent id goes first, so that the thread's own ids cannot be matched with its session. */
    if (other->origin == ORIGIN_ELSEWHERE)
        return booking->rank != 0 && id_stamp_same_maker(other->caller, booking->caller);
    return id_stamp_precedes(other->stamp, booking->stamp) &&
           (booking->rank != 0 || other->rank == 0);
}

static bool would_overtake(const struct booking *booking) {
    uint16_t previous = booking->stamp.serial - 1;
    return booking->origin == ORIGIN_PROCESS && previous && !was_used[previous] &&
           system_now_ms() < booking->called_ms + OVERTAKE_MS;
}

bool booking_has_turn(const struct booking *booking) {
    if (booking->origin == ORIGIN_ELSEWHERE) return booking->rank == 0;
    pthread_mutex_lock(&lock);
    const struct booking *other = bookings;
    while (other && !yields_to(booking, other)) other = other->next;
    bool has_turn = !other && !would_overtake(booking);
    pthread_mutex_unlock(&lock);
    return has_turn;
}

bool booking_expects_rank_zero(int port) {
    pthread_mutex_lock(&lock);
    const struct booking *booking = bookings;
    while (booking && (booking->port != port || booking->rank != 0 || booking->has_joined))
        booking = booking->next;
    pthread_mutex_unlock(&lock);
    return booking;
}
