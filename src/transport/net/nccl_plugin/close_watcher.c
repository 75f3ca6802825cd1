#include "transport/net/nccl_plugin/close_watcher.h"

#include "base/error.h"
#include "base/system.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

/* While a ward waits, the naps between its turns are a share of the time since the last news. */
enum { NAP_DIVISOR = 16, LONGEST_NAP_NS = 10 * 1000 * 1000, NEWS_AT_ONCE = 64 };

/* `life_lock` is held to start or stop the thread, and is taken first. */
static pthread_mutex_t life_lock = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
static struct ward *wards;
static pthread_t thread;
static int sockets = -1; /* an epoll set */
static int bell = -1;    /* an eventfd that ends the thread */

/* News names its socket rather than its ward, which may have gone meanwhile. */
static bool attend_all(const struct epoll_event *news, int count) {
    bool waiting = false;
    pthread_mutex_lock(&lock);
    for (struct ward *ward = wards; ward; ward = ward->next) {
        for (int i = 0; i < count; i++) ward->waiting |= news[i].data.fd == ward->socket;
        if (ward->waiting) ward->waiting = ward->attend(ward);
        waiting |= ward->waiting;
    }
    pthread_mutex_unlock(&lock);
    return waiting;
}

static void *run(void *argument) {
    (void)argument;
    struct pollfd watched[] = {{.fd = bell, .events = POLLIN}, {.fd = sockets, .events = POLLIN}};
    for (int64_t news_ns = 0; !watched[0].revents;) {
        struct epoll_event news[NEWS_AT_ONCE];
        int count = epoll_wait(sockets, news, NEWS_AT_ONCE, 0);
        if (count > 0) news_ns = system_now_ns();
        bool waiting = attend_all(news, count);
        int64_t share_ns = (system_now_ns() - news_ns) / NAP_DIVISOR;
        struct timespec nap = {.tv_nsec = MIN(share_ns, LONGEST_NAP_NS)};
        ppoll(watched, 2, waiting ? &nap : NULL, NULL);
    }
    return NULL;
}

static void close_descriptors(void) {
    if (sockets >= 0) close(sockets);
    if (bell >= 0) close(bell);
    sockets = bell = -1;
}

/* A forked child has neither the thread nor a claim to its parent's links. */
static void forget_after_fork(void) {
    pthread_mutex_init(&life_lock, NULL);
    pthread_mutex_init(&lock, NULL);
    wards = NULL;
    close_descriptors();
}

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_after_fork); }

static comm_result_t start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    sockets = epoll_create1(EPOLL_CLOEXEC);
    if (sockets >= 0) bell = eventfd(0, EFD_CLOEXEC);
    comm_result_t result = bell < 0 ? error_from_errno("cannot create the warden's descriptors")
                                    : system_start_thread(&thread, "comm-warden", run, NULL);
    if (result != COMM_SUCCESS) close_descriptors();
    return result;
}

static void stop_if_unneeded(void) {
    if (wards || bell < 0) return;
    eventfd_write(bell, 1);
    pthread_join(thread, NULL);
    close_descriptors();
}

static comm_result_t enlist(struct ward *ward) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = ward->socket};
    comm_result_t result = COMM_SUCCESS;
    pthread_mutex_lock(&lock);
    if (epoll_ctl(sockets, EPOLL_CTL_ADD, ward->socket, &event) == 0) {
        ward->next = wards;
        wards = ward;
    } else {
        result = error_from_errno("cannot watch its socket");
    }
    pthread_mutex_unlock(&lock);
    return result;
}

comm_result_t warden_add(struct ward *ward) {
    pthread_mutex_lock(&life_lock);
    comm_result_t result = wards ? COMM_SUCCESS : start();
    if (result == COMM_SUCCESS) result = enlist(ward);
    stop_if_unneeded();
    pthread_mutex_unlock(&life_lock);
    return result;
}

void warden_remove(struct ward *ward) {
    pthread_mutex_lock(&life_lock);
    pthread_mutex_lock(&lock);
    struct ward **at = &wards;
    while (*at && *at != ward) at = &(*at)->next;
    if (*at) {
        *at = ward->next;
        epoll_ctl(sockets, EPOLL_CTL_DEL, ward->socket, NULL);
    }
    pthread_mutex_unlock(&lock);
    stop_if_unneeded();
    pthread_mutex_unlock(&life_lock);
}

bool warden_visit(bool (*visit)(struct ward *ward)) {
    bool any = false;
    pthread_mutex_lock(&lock);
    for (struct ward *ward = wards; ward; ward = ward->next) any |= visit(ward);
    pthread_mutex_unlock(&lock);
    return any;
}
