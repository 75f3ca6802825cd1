#include "transport/net/proxy/thread.h"

#include "device/gpu.h"
#include "transport/net/proxy/thread_pool.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

enum {
    SPIN_NS = 2 * 1000 * 1000,
    /* What comes with no kernel of this rank's running waits for this share of the lull before. */
    NAP_DIVISOR = 32,
    LONGEST_NAP_NS = 1 << 27,
    LONGEST_SENDING_NAP_NS = 1 << 23,   /* while a slot waits for its receiver */
    HELPER_LIFE_NS = 500 * 1000 * 1000, /* after the last large slot */
    /* On few cores, a thread that spins through a long wait slows the program that it waits for. */
    DOZE_AFTER_NS = 100 * 1000,
    DOZE_NS = 20 * 1000,
};

/* The threads of one CUDA context, and the communicators that they serve. */
struct crew {
    struct crew *next;
    cuda_context_t context; /* which a plug-in may leave current in its threads */
    int references;
    struct rank_facts place;
    pthread_t thread; /* runs while there are members */
    int bell;         /* an eventfd that ends a nap */
    int arrivals;     /* an epoll set of the members' own */
    atomic_bool stopping, woken, napping;
    struct helpers helpers;
    atomic_int cores; /* the rank's share, by the communicator in which that is least */

    pthread_rwlock_t lock; /* threads read the lists, for a pass at a time */
    struct proxy *members;
    struct proxy *busy; /* those that are spun on; made anew by each survey */
    bool needs_survey;
    int64_t survey_ns; /* when the next of the others is due */
};

struct proxy {
    struct pumps *pumps;
    struct crew *crew;
    struct proxy *next, *next_busy;
    bool is_member;
    atomic_bool woken;
    _Atomic uint64_t kernels; /* that have been launched */
    _Atomic int64_t bulk_ns;
    int64_t active_ns, due_ns;
};

/* Held to add or remove a crew or a member, and taken first. */
static pthread_mutex_t crews_lock = PTHREAD_MUTEX_INITIALIZER;
static struct crew *crews;

/* One system call stands in for a `recv` on each of many quiet sockets. */
static bool run_pumps(struct proxy *proxy) {
    struct pumps *pumps = proxy->pumps;
    if (pumps->arrivals < 0) return pumps_run(pumps, true);
    struct epoll_event events[32];
    int count = epoll_wait(pumps->arrivals, events, sizeof events / sizeof *events, 0);
    for (int i = 0; i < count; i++) pump_want(events[i].data.ptr);
    bool moved = pumps_run(pumps, false);
    if (pumps->saw_bulk && atomic_exchange(&pumps->saw_bulk, false))
        proxy->bulk_ns = proxy->crew->helpers.bulk_ns = system_now_ns();
    return moved;
}

static bool help(void *context) {
    struct crew *crew = context;
    bool moved = false;
    int64_t since_ns = system_now_ns() - HELPER_SPIN_NS;
    pthread_rwlock_rdlock(&crew->lock);
    for (struct proxy *proxy = crew->members; proxy; proxy = proxy->next)
        if (proxy->bulk_ns > since_ns) moved |= run_pumps(proxy);
    pthread_rwlock_unlock(&crew->lock);
    return moved;
}

/* ---- The crew's own thread ---- */

/* A graph's kernels may end before they are announced. */
static bool has_kernels(const struct proxy *proxy) {
    const struct network_owner *owner = &proxy->pumps->owner;
    if (!owner->journal || failure_result(owner->failure) != COMM_SUCCESS) return false;
    uint64_t ended = __atomic_load_n(&owner->journal->ended[0], __ATOMIC_RELAXED) +
                     __atomic_load_n(&owner->journal->ended[1], __ATOMIC_RELAXED);
    return proxy->kernels > ended;
}

static bool is_busy(const struct proxy *proxy, int64_t now_ns) {
    return now_ns - MAX(proxy->active_ns, proxy->bulk_ns) < SPIN_NS || has_kernels(proxy);
}

/* At a multiple of a power of two, so that many idle communicators share one waking. */
static int64_t next_visit_ns(const struct proxy *proxy, int64_t now_ns) {
    int64_t share_ns = MIN((now_ns - proxy->active_ns) / NAP_DIVISOR, LONGEST_NAP_NS);
    for (const struct pump *pump = proxy->pumps->newest; pump; pump = pump->older)
        if (pump_has_unsent(pump)) share_ns = MIN(share_ns, LONGEST_SENDING_NAP_NS);
    return (now_ns | ((INT64_C(1) << (63 - __builtin_clzll(share_ns))) - 1)) + 1;
}

/* Visits the idle members that are due, and lists the busy ones. */
static void survey(struct crew *crew, int64_t now_ns) {
    crew->woken = crew->needs_survey = false;
    struct epoll_event events[32];
    int count = crew->busy ? 0 : epoll_wait(crew->arrivals, events, 32, 0);
    for (int i = 0; i < count; i++) ((struct proxy *)events[i].data.ptr)->due_ns = 0;
    crew->busy = NULL;
    crew->survey_ns = now_ns + LONGEST_NAP_NS;
    for (struct proxy *proxy = crew->members; proxy; proxy = proxy->next) {
        bool is_due = now_ns >= proxy->due_ns;
        if (atomic_exchange(&proxy->woken, false) || (is_due && run_pumps(proxy)))
            proxy->active_ns = now_ns;
        if (is_busy(proxy, now_ns)) {
            proxy->due_ns = 0;
            proxy->next_busy = crew->busy;
            crew->busy = proxy;
            continue;
        }
        if (is_due) proxy->due_ns = next_visit_ns(proxy, now_ns);
        crew->survey_ns = MIN(crew->survey_ns, proxy->due_ns);
    }
}

/* With the crew's own thread, under half of the cores: the program and the kernel's side of TCP
 * need theirs. */
static int spare_threads(const struct crew *crew) { return MAX(crew->cores * 3 / 8 - 1, 0); }

/* Only a socket ends a nap when something arrives. */
static bool may_doze(const struct crew *crew, int64_t idle_ns) {
    if (idle_ns < DOZE_AFTER_NS || spare_threads(crew) > 0) return false;
    for (const struct proxy *proxy = crew->busy; proxy; proxy = proxy->next_busy)
        if (proxy->pumps->arrivals < 0) return false;
    return true;
}

/* Gives the time for which the thread may nap, and raises `*active_ns` if anything moved. */
static int64_t serve(struct crew *crew, int64_t now_ns, int64_t *active_ns) {
    if (crew->needs_survey || crew->woken || now_ns >= crew->survey_ns) survey(crew, now_ns);
    for (struct proxy *proxy = crew->busy; proxy; proxy = proxy->next_busy) {
        if (run_pumps(proxy) || (proxy->woken && atomic_exchange(&proxy->woken, false)))
            proxy->active_ns = now_ns;
        else if (!is_busy(proxy, now_ns))
            crew->needs_survey = true;
        *active_ns = MAX(*active_ns, proxy->active_ns);
    }
    if (crew->busy) return may_doze(crew, now_ns - *active_ns) ? DOZE_NS : 0;
    crew->needs_survey = true;
    return crew->survey_ns - now_ns;
}

static void nap(struct crew *crew, int64_t nap_ns) {
    struct pollfd watched[] = {{.fd = crew->bell, .events = POLLIN},
                               {.fd = crew->arrivals, .events = POLLIN}};
    crew->napping = true;
    if (!crew->woken) ppoll(watched, 2, &(struct timespec){.tv_nsec = nap_ns}, NULL);
    crew->napping = false;
    eventfd_t rings;
    if (watched[0].revents) eventfd_read(crew->bell, &rings);
}

static void *run(void *argument) {
    struct crew *crew = argument;
    facts_bind_thread(&crew->place);
    for (int64_t active_ns = 0; !crew->stopping;) {
        int64_t now_ns = system_now_ns();
        pthread_rwlock_rdlock(&crew->lock);
        int64_t nap_ns = serve(crew, now_ns, &active_ns);
        pthread_rwlock_unlock(&crew->lock);
        if (now_ns - crew->helpers.bulk_ns < HELPER_SPIN_NS)
            helpers_call(&crew->helpers, spare_threads(crew));
        else if (now_ns - crew->helpers.bulk_ns > HELPER_LIFE_NS)
            helpers_dismiss(&crew->helpers);
        if (nap_ns > 0 && !crew->stopping)
            nap(crew, nap_ns);
        else if (active_ns < now_ns)
            helpers_spin(now_ns - active_ns);
    }
    helpers_dismiss(&crew->helpers);
    return NULL;
}

static void wake(struct crew *crew) {
    crew->woken = true;
    if (crew->napping && atomic_exchange(&crew->napping, false)) eventfd_write(crew->bell, 1);
}

void proxy_wake(struct proxy *proxy, int kernels) {
    proxy->kernels += kernels;
    proxy->woken = true;
    wake(proxy->crew);
}

/* ---- Joining and leaving, under crews_lock ---- */

/* A forked child has neither the threads nor a claim to its parent's links. */
static void forget_after_fork(void) {
    pthread_mutex_init(&crews_lock, NULL);
    crews = NULL;
}

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_after_fork); }

static comm_result_t find_crew(struct proxy *proxy) {
    const struct network_owner *owner = &proxy->pumps->owner;
    const struct rank_facts *place = &owner->plan->facts[owner->rank];
    struct crew *crew = crews;
    cuda_context_t context = owner->gpu ? owner->gpu->context : NULL;
    while (crew && crew->context != context) crew = crew->next;
    if (!crew) {
        COMM_TRY(SYSTEM_ALLOCATE(crew, 1));
        *crew = (struct crew){.next = crews,
                              .context = context,
                              .place = *place,
                              .cores = place->cores,
                              .bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                              .arrivals = epoll_create1(EPOLL_CLOEXEC),
                              .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
        helpers_init(&crew->helpers, help, crew);
        crews = crew;
    }
    int cores = facts_core_share(owner->plan->facts, owner->plan->nranks, owner->rank);
    crew->cores = MIN(crew->cores, cores);
    crew->references++;
    proxy->crew = crew;
    if (crew->bell >= 0 && crew->arrivals >= 0) return COMM_SUCCESS;
    return error_from_errno("cannot create the proxy's descriptors");
}

static void release_crew(struct crew *crew) {
    if (!crew || --crew->references > 0) return;
    struct crew **at = &crews;
    while (*at != crew) at = &(*at)->next;
    *at = crew->next;
    if (crew->bell >= 0) close(crew->bell);
    if (crew->arrivals >= 0) close(crew->arrivals);
    free(crew);
}

static comm_result_t join(struct proxy *proxy) {
    if (!proxy->crew) COMM_TRY(find_crew(proxy));
    struct crew *crew = proxy->crew;
    struct pumps *pumps = proxy->pumps;
    if (pumps->carrier.traits & COMM_TRANSPORT_ON_SOCKET) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = proxy};
        if (pumps->arrivals < 0) pumps->arrivals = epoll_create1(EPOLL_CLOEXEC);
        if (pumps->arrivals < 0 ||
            epoll_ctl(crew->arrivals, EPOLL_CTL_ADD, pumps->arrivals, &event) != 0)
            return error_from_errno("cannot create the proxy's epoll set");
    }
    crew->stopping = false;
    if (!crew->members) COMM_TRY(system_start_thread(&crew->thread, "comm-proxy", run, crew));
    pthread_rwlock_wrlock(&crew->lock);
    proxy->next = crew->members;
    crew->members = proxy;
    proxy->is_member = true;
    proxy->woken = true;
    pthread_rwlock_unlock(&crew->lock);
    wake(crew);
    return COMM_SUCCESS;
}

static void leave(struct proxy *proxy) {
    struct crew *crew = proxy->crew;
    pthread_rwlock_wrlock(&crew->lock);
    if (proxy->pumps->arrivals >= 0)
        epoll_ctl(crew->arrivals, EPOLL_CTL_DEL, proxy->pumps->arrivals, NULL);
    struct proxy **at = &crew->members;
    while (*at != proxy) at = &(*at)->next;
    *at = proxy->next;
    proxy->is_member = false;
    crew->needs_survey = true;
    pthread_rwlock_unlock(&crew->lock);
    if (crew->members) return;
    crew->stopping = true;
    eventfd_write(crew->bell, 1);
    pthread_join(crew->thread, NULL);
}

comm_result_t proxy_start(struct proxy **started, struct pumps *pumps) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    if (!*started) COMM_TRY(SYSTEM_ALLOCATE(*started, 1));
    (*started)->pumps = pumps;
    pthread_mutex_lock(&crews_lock);
    comm_result_t result = join(*started);
    pthread_mutex_unlock(&crews_lock);
    return result;
}

void proxy_stop(struct proxy *proxy) {
    if (!proxy) return;
    pthread_mutex_lock(&crews_lock);
    if (proxy->is_member) leave(proxy);
    pthread_mutex_unlock(&crews_lock);
}

void proxy_free(struct proxy *proxy) {
    if (!proxy) return;
    if (proxy->pumps->arrivals >= 0) close(proxy->pumps->arrivals);
    proxy->pumps->arrivals = -1;
    pthread_mutex_lock(&crews_lock);
    release_crew(proxy->crew);
    pthread_mutex_unlock(&crews_lock);
    free(proxy);
}
