/* The sockets of busy members change with every step, so they are polled. A quiet member is parked:
 * its sockets go into an epoll set, each for one event, and so never have to be taken out. */
#include "control/socket/event_loop.h"
#include "base/error.h"
#include "base/system.h"
#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { EVENTS_AT_ONCE = 64, SHORT_PAUSE_US = 10 };

struct event_loop {
    pthread_mutex_t life_lock; /* It is held to start or stop the thread, and is taken first. */
    pthread_mutex_t lock;      /* The thread holds it except while it sleeps. */
    struct event_loop_member *members;
    uint64_t joined; /* This many members have joined so far. */
    pthread_t thread;
    int wake_event; /* This eventfd ends a sleep. */
    int parked;     /* This epoll set has the sockets of the parked members. */
    struct poller poller;
    bool pauses; /* A member has called event_loop_step_soon. Only the thread uses this. */
};

static struct event_loop loops[EVENT_LOOP_COUNT];

static void close_descriptors(struct event_loop *loop) {
    if (loop->wake_event >= 0) close(loop->wake_event);
    if (loop->parked >= 0) close(loop->parked);
    loop->wake_event = loop->parked = -1;
}

static void reset_loops(void) {
    for (struct event_loop *loop = loops; loop < loops + EVENT_LOOP_COUNT; loop++)
        *loop = (struct event_loop){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER,
                                    .wake_event = -1, .parked = -1};
}

static void forget_in_child(void) {
    for (int i = 0; i < EVENT_LOOP_COUNT; i++) close_descriptors(&loops[i]);
    reset_loops();
}

__attribute__((constructor)) static void watch_forks(void) {
    reset_loops();
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* ---- The thread ---- */

static uint64_t hash_of(const struct poller *poller) {
    uint64_t hash = 1;
    for (int i = 0; i < poller->count; i++)
        hash = hash * 0x100000001b3 + ((uint64_t)poller->watched[i].fd << 16) +
               poller->watched[i].events;
    return hash | 1;
}

static bool park(const struct event_loop *loop, const struct event_loop_member *member) {
    for (int i = 0; i < member->poller.count; i++) {
        const struct pollfd *watched = &member->poller.watched[i];
        struct epoll_event event = {watched->events | EPOLLONESHOT, {.u64 = member->number}};
        if (epoll_ctl(loop->parked, EPOLL_CTL_MOD, watched->fd, &event) != 0 &&
            epoll_ctl(loop->parked, EPOLL_CTL_ADD, watched->fd, &event) != 0)
            return false;
    }
    return true;
}

static void unpark_those_with_events(const struct event_loop *loop, int64_t now_ms) {
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(loop->parked, events, EVENTS_AT_ONCE, 0);
    for (struct event_loop_member *member = loop->members; member; member = member->next)
        for (int i = 0; i < count; i++) {
            if (events[i].data.u64 != member->number) continue;
            member->parked_as = 0;
            member->event_ms = now_ms;
        }
}

static void step_if_due(struct event_loop *loop, struct event_loop_member *member, int64_t now_ms) {
    struct poller *poller = &member->poller;
    bool has_event = atomic_exchange(&member->woken, false);
    for (int i = 0; i < poller->count && member->first_polled >= 0; i++) {
        poller->watched[i].revents = loop->poller.watched[member->first_polled + i].revents;
        has_event |= poller->watched[i].revents != 0;
    }
    poller->incomplete |= loop->poller.incomplete;
    has_event |= poller->incomplete;
    if (!has_event && !(poller->has_alarm && now_ms >= poller->alarm_ms)) return;
    poller_end_round(poller);
    uint64_t made = socket_count_made(); /* A new socket may have an old one's number. */
    if (member->lock) pthread_mutex_lock(member->lock);
    member->step(member->context);
    has_event |= socket_count_made() != made;
    if (has_event) member->event_ms = now_ms;
    uint64_t hash = hash_of(poller);
    if (now_ms < member->event_ms + EVENT_LOOP_QUIET_MS ||
        (member->parked_as && member->parked_as != hash))
        member->parked_as = 0;
    else if (!member->parked_as && park(loop, member))
        member->parked_as = hash;
    if (member->lock) pthread_mutex_unlock(member->lock);
}

static void watch_all(struct event_loop *loop) {
    struct poller *all = &loop->poller;
    all->count = all->has_alarm = 0;
    poller_watch(all, loop->wake_event, POLLIN);
    poller_watch(all, loop->parked, POLLIN);
    for (struct event_loop_member *member = loop->members; member; member = member->next) {
        const struct poller *poller = &member->poller;
        int first = all->count;
        for (int i = 0; i < poller->count && !member->parked_as; i++)
            poller_watch(all, poller->watched[i].fd, poller->watched[i].events);
        all->incomplete |= poller->incomplete;
        member->first_polled = member->parked_as || all->incomplete ? -1 : first;
        if (poller->has_alarm) poller_wake_at(all, poller->alarm_ms);
    }
}

static void *run(void *argument) {
    struct event_loop *loop = argument;
    const struct poller *all = &loop->poller;
    system_begin_heartbeat();
    pthread_mutex_lock(&loop->lock);
    while (loop->members) {
        watch_all(loop);
        pthread_mutex_unlock(&loop->lock);
        if (loop->pauses) system_sleep_us(SHORT_PAUSE_US);
        loop->pauses = false;
        poller_sleep(&loop->poller);
        if (all->incomplete || all->watched[0].revents)
            eventfd_read(loop->wake_event, &(eventfd_t){0});
        pthread_mutex_lock(&loop->lock);
        int64_t now_ms = system_now_ms();
        if (all->incomplete || all->watched[1].revents) unpark_those_with_events(loop, now_ms);
        for (struct event_loop_member *member = loop->members; member; member = member->next)
            step_if_due(loop, member, now_ms);
    }
    pthread_mutex_unlock(&loop->lock);
    system_end_heartbeat();
    return NULL;
}

/* ---- Members ---- */

static comm_result_t start(struct event_loop *loop) {
    static const char *const names[EVENT_LOOP_COUNT] = {"comm-control", "comm-links", "comm-trace",
                                                        "comm-net-close"};
    const char *name = names[loop - loops];
    loop->wake_event = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (loop->wake_event >= 0) loop->parked = epoll_create1(EPOLL_CLOEXEC);
    comm_result_t result = loop->parked < 0
                               ? error_from_errno("cannot open the descriptors of %s", name)
                               : system_start_thread(&loop->thread, name, run, loop);
    if (result != COMM_SUCCESS) close_descriptors(loop);
    return result;
}

comm_result_t event_loop_join(struct event_loop_member *member, enum event_loop_name name) {
    struct event_loop *loop = &loops[name];
    pthread_mutex_lock(&loop->life_lock);
    pthread_mutex_lock(&loop->lock);
    comm_result_t result = loop->members ? COMM_SUCCESS : start(loop);
    if (result == COMM_SUCCESS) {
        member->loop = loop;
        member->next = loop->members;
        member->number = ++loop->joined;
        member->first_polled = -1;
        loop->members = member;
        event_loop_wake(member);
    }
    pthread_mutex_unlock(&loop->lock);
    pthread_mutex_unlock(&loop->life_lock);
    return result;
}

bool event_loop_visit(enum event_loop_name name, bool (*visit)(void *context)) {
    struct event_loop *loop = &loops[name];
    bool any = false;
    pthread_mutex_lock(&loop->lock);
    for (struct event_loop_member *member = loop->members; member; member = member->next)
        any |= visit(member->context);
    pthread_mutex_unlock(&loop->lock);
    return any;
}

void event_loop_wake(struct event_loop_member *member) {
    if (!atomic_exchange(&member->woken, true)) eventfd_write(member->loop->wake_event, 1);
}

void event_loop_step_soon(struct event_loop_member *member) {
    member->loop->pauses = true;
    poller_wake_at(&member->poller, 0);
}

void event_loop_leave(struct event_loop_member *member) {
    struct event_loop *loop = member->loop;
    if (!loop) return;
    pthread_mutex_lock(&loop->life_lock);
    pthread_mutex_lock(&loop->lock);
    struct event_loop_member **place = &loop->members;
    while (*place && *place != member) place = &(*place)->next;
    bool was_member = *place; /* The list is empty in a forked child. */
    if (was_member) *place = member->next;
    bool was_last = was_member && !loop->members;
    /* A socket that is being polled stays open, whoever closes it. */
    if (was_member) eventfd_write(loop->wake_event, 1);
    pthread_mutex_unlock(&loop->lock);
    if (was_last) {
        pthread_join(loop->thread, NULL);
        close_descriptors(loop);
        poller_free(&loop->poller);
        loop->poller = (struct poller){0};
    }
    pthread_mutex_unlock(&loop->life_lock);
    member->loop = NULL;
}
