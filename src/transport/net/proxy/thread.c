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
    /* An idle client is polled after this fraction of the time for which it has been idle. That is
     * how long a slot may wait which comes while none of the rank's kernels is running. */
    SLEEP_DIVISOR = 32,
    MAX_SLEEP_NS = 1 << 27,
    MAX_SENDING_SLEEP_NS = 1 << 23, /* This holds while a slot waits for its receiver. */
    /* The journal of an idle client that has graphs is read after a far smaller fraction. That is
     * how long a graph's first kernel may wait for the thread. */
    GRAPH_SLEEP_DIVISOR = 4096,
    MAX_GRAPH_SLEEP_NS = 1 << 22,
    POOL_LIFE_NS = 500 * 1000 * 1000, /* The pool ends this long after the last large slot. */
    /* On few cores, a thread that spins through a long wait slows the program that it waits for. */
    BRIEF_SLEEP_AFTER_NS = 100 * 1000,
    BRIEF_SLEEP_NS = 20 * 1000,
};

/* The proxy thread of one CUDA context, with its pool and the communicators that it serves. */
struct proxy_thread {
    struct proxy_thread *next;
    cuda_context_t context; /* A plug-in's call may leave it current in these threads. */
    int references;
    struct rank_facts place; /* The thread runs on the processors near this rank's GPU. */
    pthread_t handle;        /* The thread runs while there are clients. */
    int wake_event;          /* This eventfd ends a sleep. */
    int socket_events;       /* This epoll set holds the clients' sets of the same name. */
    atomic_bool stopping, woken, sleeping;
    struct proxy_pool pool;
    atomic_int cores; /* This is the rank's smallest share of the cores in any communicator. */

    pthread_rwlock_t lock; /* A thread holds it for reading during each pass over these lists. */
    struct proxy_client *clients;
    struct proxy_client *busy; /* The thread spins on these. Each scan makes the list anew. */
    bool needs_scan;
    int64_t scan_ns; /* The next idle client is due at this time. */
};

struct proxy_client {
    struct proxy_scheduler *scheduler;
    struct proxy_thread *thread;
    struct proxy_client *next, *next_busy;
    bool is_attached;
    atomic_bool woken;
    _Atomic uint64_t kernels; /* This many kernels have been launched outside graphs. */
    atomic_int graphs;
    uint64_t seen_ended;     /* This many kernels had ended when the journal was last read. */
    _Atomic int64_t bulk_ns; /* A large slot last moved at this time. */
    int64_t active_ns;       /* It last moved a slot, or was woken, at this time. */
    int64_t kernels_ns;      /* The journal last showed kernels at this time. */
    int64_t due_ns;          /* While it is idle, it is next polled at this time. */
};

/* It is held to add or remove a thread or a client, and is taken before a thread's own lock. */
static pthread_mutex_t threads_lock = PTHREAD_MUTEX_INITIALIZER;
static struct proxy_thread *threads;

/* One system call stands in for a `recv` on each of many quiet sockets. */
static bool progress_client(struct proxy_client *client) {
    struct proxy_scheduler *scheduler = client->scheduler;
    if (scheduler->context.socket_events < 0) return proxy_scheduler_run(scheduler, true);
    struct epoll_event events[32];
    int count =
        epoll_wait(scheduler->context.socket_events, events, sizeof events / sizeof *events, 0);
    for (int i = 0; i < count; i++) proxy_scheduler_request(scheduler, events[i].data.ptr);
    bool moved = proxy_scheduler_run(scheduler, false);
    if (scheduler->context.saw_bulk && atomic_exchange(&scheduler->context.saw_bulk, false))
        client->bulk_ns = client->thread->pool.bulk_ns = system_now_ns();
    return moved;
}

static bool work_in_pool(void *context) {
    struct proxy_thread *thread = context;
    bool moved = false;
    int64_t since_ns = system_now_ns() - PROXY_POOL_SPIN_NS;
    pthread_rwlock_rdlock(&thread->lock);
    for (struct proxy_client *client = thread->clients; client; client = client->next)
        if (client->bulk_ns > since_ns) moved |= progress_client(client);
    pthread_rwlock_unlock(&thread->lock);
    return moved;
}

/* ---- The proxy thread ---- */

/* Whether a kernel is queued or running, or has ended since the last call. Every kernel is thus
 * followed by a time of spinning, in which its last slots are found. */
static bool has_had_kernels(struct proxy_client *client) {
    const struct network_owner *owner = &client->scheduler->context.owner;
    if (!owner->journal || failure_result(owner->failure) != COMM_SUCCESS) return false;
    uint64_t outside_graphs = 0, in_graphs = 0;
    bool is_running = false;
    for (int i = 0; i < 2; i++) {
        uint64_t ended = journal_load(&owner->journal->kernels[i].ended_in_graphs);
        is_running |= journal_load(&owner->journal->kernels[i].begun_in_graphs) > ended;
        in_graphs += ended;
        outside_graphs += journal_load(&owner->journal->kernels[i].ended_outside_graphs);
    }
    bool has_ended = client->seen_ended != in_graphs + outside_graphs;
    client->seen_ended = in_graphs + outside_graphs;
    return is_running || has_ended || client->kernels > outside_graphs;
}

static int64_t idle_for_ns(const struct proxy_client *client, int64_t now_ns) {
    return now_ns - MAX(client->active_ns, client->kernels_ns);
}

static bool is_busy(struct proxy_client *client, int64_t now_ns) {
    if (has_had_kernels(client)) client->kernels_ns = now_ns;
    return idle_for_ns(client, now_ns) < SPIN_NS || now_ns - client->bulk_ns < SPIN_NS;
}

/* Gives a time at most `sleep_ns` from now. It is a multiple of a power of two, so that many idle
 * communicators share one wake-up. */
static int64_t shared_wake_ns(int64_t now_ns, int64_t sleep_ns) {
    return (now_ns | ((INT64_C(1) << (63 - __builtin_clzll(sleep_ns))) - 1)) + 1;
}

static int64_t next_poll_ns(const struct proxy_client *client, int64_t now_ns) {
    int64_t share_ns = MIN(idle_for_ns(client, now_ns) / SLEEP_DIVISOR, MAX_SLEEP_NS);
    for (const struct proxy_connection *connection = client->scheduler->connections; connection;
         connection = connection->next)
        if (proxy_connection_has_unsent(connection)) share_ns = MIN(share_ns, MAX_SENDING_SLEEP_NS);
    return shared_wake_ns(now_ns, share_ns);
}

static int64_t next_journal_read_ns(const struct proxy_client *client, int64_t now_ns) {
    int64_t share_ns = MIN(idle_for_ns(client, now_ns) / GRAPH_SLEEP_DIVISOR, MAX_GRAPH_SLEEP_NS);
    return shared_wake_ns(now_ns, MAX(share_ns, BRIEF_SLEEP_NS));
}

/* Polls the idle clients that are due, and lists the busy ones. */
static void scan_clients(struct proxy_thread *thread, int64_t now_ns) {
    thread->woken = thread->needs_scan = false;
    struct epoll_event events[32];
    int count = thread->busy ? 0 : epoll_wait(thread->socket_events, events, 32, 0);
    for (int i = 0; i < count; i++) ((struct proxy_client *)events[i].data.ptr)->due_ns = 0;
    thread->busy = NULL;
    thread->scan_ns = now_ns + MAX_SLEEP_NS;
    for (struct proxy_client *client = thread->clients; client; client = client->next) {
        bool is_due = now_ns >= client->due_ns;
        if (atomic_exchange(&client->woken, false) || (is_due && progress_client(client)))
            client->active_ns = now_ns;
        if (is_busy(client, now_ns)) {
            client->due_ns = 0;
            client->next_busy = thread->busy;
            thread->busy = client;
            continue;
        }
        if (is_due) client->due_ns = next_poll_ns(client, now_ns);
        thread->scan_ns = MIN(thread->scan_ns, client->due_ns);
        if (client->graphs > 0)
            thread->scan_ns = MIN(thread->scan_ns, next_journal_read_ns(client, now_ns));
    }
}

/* The pool and this thread together take under half of the cores, since the program and the
 * kernel's network stack need theirs. */
static int spare_threads(const struct proxy_thread *thread) {
    return MAX(thread->cores * 3 / 8 - 1, 0);
}

/* Only data on a socket ends a sleep, so every busy client's transport must use its sockets. */
static bool may_sleep_briefly(const struct proxy_thread *thread, int64_t idle_ns) {
    if (idle_ns < BRIEF_SLEEP_AFTER_NS || spare_threads(thread) > 0) return false;
    for (const struct proxy_client *client = thread->busy; client; client = client->next_busy)
        if (client->scheduler->context.socket_events < 0) return false;
    return true;
}

/* Gives the time for which the thread may sleep, and raises `*active_ns` if anything moved. */
static int64_t serve(struct proxy_thread *thread, int64_t now_ns, int64_t *active_ns) {
    if (thread->needs_scan || thread->woken || now_ns >= thread->scan_ns)
        scan_clients(thread, now_ns);
    for (struct proxy_client *client = thread->busy; client; client = client->next_busy) {
        if (progress_client(client) || (client->woken && atomic_exchange(&client->woken, false)))
            client->active_ns = now_ns;
        else if (!is_busy(client, now_ns))
            thread->needs_scan = true;
        *active_ns = MAX(*active_ns, client->active_ns);
    }
    if (thread->busy) return may_sleep_briefly(thread, now_ns - *active_ns) ? BRIEF_SLEEP_NS : 0;
    thread->needs_scan = true;
    return thread->scan_ns - now_ns;
}

static void sleep_for(struct proxy_thread *thread, int64_t sleep_ns) {
    struct pollfd watched[] = {{.fd = thread->wake_event, .events = POLLIN},
                               {.fd = thread->socket_events, .events = POLLIN}};
    thread->sleeping = true;
    if (!thread->woken) ppoll(watched, 2, &(struct timespec){.tv_nsec = sleep_ns}, NULL);
    thread->sleeping = false;
    eventfd_t wake_count;
    if (watched[0].revents) eventfd_read(thread->wake_event, &wake_count);
}

static void *run(void *argument) {
    struct proxy_thread *thread = argument;
    facts_bind_thread(&thread->place);
    for (int64_t active_ns = 0; !thread->stopping;) {
        int64_t now_ns = system_now_ns();
        pthread_rwlock_rdlock(&thread->lock);
        int64_t sleep_ns = serve(thread, now_ns, &active_ns);
        pthread_rwlock_unlock(&thread->lock);
        if (now_ns - thread->pool.bulk_ns < PROXY_POOL_SPIN_NS)
            proxy_pool_start(&thread->pool, spare_threads(thread));
        else if (now_ns - thread->pool.bulk_ns > POOL_LIFE_NS)
            proxy_pool_stop(&thread->pool);
        if (sleep_ns > 0 && !thread->stopping)
            sleep_for(thread, sleep_ns);
        else if (active_ns < now_ns)
            proxy_pool_spin(now_ns - active_ns);
    }
    proxy_pool_stop(&thread->pool);
    return NULL;
}

static void wake(struct proxy_thread *thread) {
    thread->woken = true;
    if (thread->sleeping && atomic_exchange(&thread->sleeping, false))
        eventfd_write(thread->wake_event, 1);
}

void proxy_thread_wake(struct proxy_client *client, int kernels) {
    client->kernels += kernels;
    client->woken = true;
    wake(client->thread);
}

/* A sleep that began without graphs may be long. */
void proxy_thread_count_graphs(struct proxy_client *client, int change) {
    client->graphs += change;
    if (change > 0) proxy_thread_wake(client, 0);
}

/* ---- Attaching and detaching, under threads_lock ---- */

/* A forked child has neither the threads nor a claim to its parent's links. */
static void forget_after_fork(void) {
    pthread_mutex_init(&threads_lock, NULL);
    threads = NULL;
}

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_after_fork); }

static comm_result_t find_thread(struct proxy_client *client) {
    const struct network_owner *owner = &client->scheduler->context.owner;
    const struct rank_facts *place = &owner->plan->facts[owner->rank];
    struct proxy_thread *thread = threads;
    cuda_context_t context = owner->gpu ? owner->gpu->context : NULL;
    while (thread && thread->context != context) thread = thread->next;
    if (!thread) {
        COMM_TRY(SYSTEM_ALLOCATE(thread, 1));
        *thread = (struct proxy_thread){.next = threads,
                                        .context = context,
                                        .place = *place,
                                        .cores = place->cores,
                                        .wake_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                        .socket_events = epoll_create1(EPOLL_CLOEXEC),
                                        .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
        proxy_pool_init(&thread->pool, work_in_pool, thread);
        threads = thread;
    }
    int cores = facts_core_share(owner->plan->facts, owner->plan->nranks, owner->rank);
    thread->cores = MIN(thread->cores, cores);
    thread->references++;
    client->thread = thread;
    if (thread->wake_event >= 0 && thread->socket_events >= 0) return COMM_SUCCESS;
    return error_from_errno("cannot create the proxy's descriptors");
}

static void release_thread(struct proxy_thread *thread) {
    if (!thread || --thread->references > 0) return;
    struct proxy_thread **at = &threads;
    while (*at != thread) at = &(*at)->next;
    *at = thread->next;
    if (thread->wake_event >= 0) close(thread->wake_event);
    if (thread->socket_events >= 0) close(thread->socket_events);
    free(thread);
}

static comm_result_t attach(struct proxy_client *client) {
    if (!client->thread) COMM_TRY(find_thread(client));
    struct proxy_thread *thread = client->thread;
    struct proxy_context *context = &client->scheduler->context;
    if (context->backend.traits & COMM_TRANSPORT_ON_SOCKET) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = client};
        if (context->socket_events < 0) context->socket_events = epoll_create1(EPOLL_CLOEXEC);
        if (context->socket_events < 0 ||
            epoll_ctl(thread->socket_events, EPOLL_CTL_ADD, context->socket_events, &event) != 0)
            return error_from_errno("cannot create the proxy's epoll set");
    }
    thread->stopping = false;
    if (!thread->clients) COMM_TRY(system_start_thread(&thread->handle, "comm-proxy", run, thread));
    pthread_rwlock_wrlock(&thread->lock);
    client->next = thread->clients;
    thread->clients = client;
    client->is_attached = true;
    client->woken = true;
    pthread_rwlock_unlock(&thread->lock);
    wake(thread);
    return COMM_SUCCESS;
}

static void detach(struct proxy_client *client) {
    struct proxy_thread *thread = client->thread;
    pthread_rwlock_wrlock(&thread->lock);
    if (client->scheduler->context.socket_events >= 0)
        epoll_ctl(thread->socket_events, EPOLL_CTL_DEL, client->scheduler->context.socket_events,
                  NULL);
    struct proxy_client **at = &thread->clients;
    while (*at != client) at = &(*at)->next;
    *at = client->next;
    client->is_attached = false;
    thread->needs_scan = true;
    pthread_rwlock_unlock(&thread->lock);
    if (thread->clients) return;
    thread->stopping = true;
    eventfd_write(thread->wake_event, 1);
    pthread_join(thread->handle, NULL);
}

comm_result_t proxy_thread_attach(struct proxy_client **client, struct proxy_scheduler *scheduler) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    if (!*client) COMM_TRY(SYSTEM_ALLOCATE(*client, 1));
    (*client)->scheduler = scheduler;
    pthread_mutex_lock(&threads_lock);
    comm_result_t result = attach(*client);
    pthread_mutex_unlock(&threads_lock);
    return result;
}

void proxy_thread_detach(struct proxy_client *client) {
    if (!client) return;
    pthread_mutex_lock(&threads_lock);
    if (client->is_attached) detach(client);
    pthread_mutex_unlock(&threads_lock);
}

void proxy_thread_free_client(struct proxy_client *client) {
    if (!client) return;
    if (client->scheduler->context.socket_events >= 0)
        close(client->scheduler->context.socket_events);
    client->scheduler->context.socket_events = -1;
    pthread_mutex_lock(&threads_lock);
    release_thread(client->thread);
    pthread_mutex_unlock(&threads_lock);
    free(client);
}
