#include "transport/net/nccl_plugin/transport.h"

#include "base/log.h"
#include "base/nccl_table.h"
#include "base/system.h"
#include "control/socket/socket.h"
#include "transport/net/flush.h"
#include "transport/net/nccl_plugin/close_watcher.h"
#include "transport/net/nccl_plugin/link.h"
#include "transport/net/nccl_plugin/search.h"
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <sys/param.h>

/* A closing end waits this long for the other: if the communicator is healthy, if it has failed,
 * and at exit. */
enum { CLOSE_MS = 2000, FAILED_CLOSE_MS = 200, EXIT_CLOSE_MS = 5000 };
enum { SLEEP_DIVISOR = 16, MAX_SLEEP_NS = 10 * 1000 * 1000, EXIT_SLEEP_US = 50 };

struct transport_context {
    comm_transport_t table;
    struct nccl_owner owner;
    struct setup_thread *setup_thread;
    bool gpu_needs_flush;
    atomic_bool warned_of_device;
    atomic_bool close_timed_out; /* One link's close got no answer, so the others do not wait. */
};

/* A link with a lock, since both its proxy connection and its close watcher work on it. */
struct guarded_link {
    struct close_watcher watcher;
    struct transport_context *context;
    atomic_bool busy;
    struct nccl_link link;
};

static void (*_Atomic exit_flush)(void);
static atomic_bool exiting;    /* The process is exiting, and links only close from now on. */
static atomic_bool all_closed; /* They have closed, and the plug-in may be gone. */

/* ---- Calling the plug-in ---- */

static bool try_lock(struct guarded_link *guarded) {
    return !atomic_exchange_explicit(&guarded->busy, true, memory_order_acquire);
}

static void unlock(struct guarded_link *guarded) {
    atomic_store_explicit(&guarded->busy, false, memory_order_release);
}

/* Waits for the link's other thread, which never holds the lock for long. */
static struct gpu_scope enter(struct guarded_link *guarded) {
    while (!try_lock(guarded)) sched_yield();
    nccl_log_begin(guarded->context->owner.rank);
    return gpu_enter(&guarded->context->owner.gpu);
}

static void leave(struct guarded_link *guarded, struct gpu_scope scope) {
    gpu_leave(&guarded->context->owner.gpu, scope);
    nccl_log_end();
    unlock(guarded);
}

static comm_result_t refuse_at_exit(void) {
    return error_set(COMM_ERROR_REMOTE, "this process is exiting");
}

static struct close_status progress_close(struct close_watcher *watcher) {
    struct guarded_link *guarded = (struct guarded_link *)watcher;
    struct gpu_scope scope = enter(guarded);
    struct close_status status = {.is_closing =
                                      !all_closed && nccl_link_progress_close(&guarded->link)};
    status.socket_ended = all_closed || guarded->link.peer_gone;
    leave(guarded, scope);
    return status;
}

static bool keep_closing(void *watcher) { return progress_close(watcher).is_closing; }

/* Only proxy threads progress a GPU's links. A thread that has no CUDA context keeps the first
 * that it needs, so that
 * a call usually costs it no switch. */
static comm_result_t progress_in_context(struct guarded_link *guarded, uint64_t offered,
                                         uint64_t *done) {
    const struct gpu *gpu = &guarded->context->owner.gpu;
    cuda_context_t previous = gpu->context ? gpu_switch(gpu) : NULL;
    if (gpu->context && !previous) gpu_enter(gpu);
    nccl_log_begin(guarded->context->owner.rank);
    comm_result_t result = nccl_link_progress(&guarded->link, offered, done);
    nccl_log_end();
    if (previous) gpu_switch_back(gpu, previous);
    return result;
}

static comm_result_t transport_progress(void *opaque, uint64_t offered, uint64_t *done) {
    struct guarded_link *guarded = opaque;
    if (!try_lock(guarded)) return COMM_SUCCESS;
    comm_result_t result = COMM_SUCCESS;
    if (!guarded->link.closing && !all_closed)
        result = progress_in_context(guarded, offered, done);
    else if (guarded->link.stream.ring->sending)
        result = refuse_at_exit();
    unlock(guarded);
    return result;
}

/* ---- Closing ---- */

static bool start_closing(void *watcher) {
    struct guarded_link *guarded = watcher;
    struct gpu_scope scope = enter(guarded);
    guarded->link.closing = true;
    leave(guarded, scope);
    return true;
}

static bool close_link(void *watcher) {
    struct guarded_link *guarded = watcher;
    struct gpu_scope scope = enter(guarded);
    nccl_link_close(&guarded->link);
    leave(guarded, scope);
    return true;
}

static void close_all_at_exit(void) {
    if (exiting) return;
    void (*flush)(void) = exit_flush;
    if (flush) flush();
    exiting = true;
    close_watcher_visit(start_closing);
    int64_t end_ms = system_now_ms() + EXIT_CLOSE_MS;
    while (close_watcher_visit(keep_closing) && system_now_ms() < end_ms)
        system_sleep_us(EXIT_SLEEP_US);
    all_closed = true;
    close_watcher_visit(close_link);
}

/* Exit handlers run last to first. A plug-in installs its own as it starts, or with its first
 * connection, so ours is installed after each. */
static void install_exit_handler(void) { atexit(close_all_at_exit); }

void nccl_transport_flush_at_exit(void (*flush)(void)) { exit_flush = flush; }

static bool may_wait(const struct guarded_link *guarded, int64_t waited_ms) {
    const struct transport_context *context = guarded->context;
    int64_t timeout_ms = context->owner.settings->timeout_ms;
    bool failed = failure_result(context->owner.failure) != COMM_SUCCESS;
    if (!failed && nccl_link_has_unacknowledged(&guarded->link))
        return timeout_ms == 0 || waited_ms < timeout_ms;
    return !context->close_timed_out && waited_ms < (failed ? FAILED_CLOSE_MS : CLOSE_MS);
}

static void await_close(struct guarded_link *guarded) {
    struct transport_context *context = guarded->context;
    int64_t warning_ms = context->owner.settings->stall_warning_ms;
    for (int64_t began_ns = system_now_ns(); keep_closing(&guarded->watcher);) {
        int64_t waited_ns = system_now_ns() - began_ns, waited_ms = waited_ns / 1000000;
        if (!may_wait(guarded, waited_ms)) {
            log_info(context->owner.rank, "closing a %s link whose other end has not answered",
                     context->table.name);
            context->close_timed_out = true;
            return;
        }
        if (warning_ms > 0 && waited_ms >= warning_ms) {
            log_warn(context->owner.rank,
                     "still waiting after %.1f s for a rank to receive what this rank sent",
                     waited_ms / 1e3);
            warning_ms = 0;
        }
        struct timespec pause = {.tv_nsec = MIN(waited_ns / SLEEP_DIVISOR, MAX_SLEEP_NS)};
        ppoll(&(struct pollfd){.fd = guarded->watcher.socket, .events = POLLIN}, 1, &pause, NULL);
    }
}

static void release(struct guarded_link *guarded) {
    struct gpu_scope scope = enter(guarded);
    if (!all_closed) nccl_link_close(&guarded->link);
    leave(guarded, scope);
    free(guarded);
}

static void transport_destroy(void *opaque) {
    struct guarded_link *guarded = opaque;
    close_watcher_stop(&guarded->watcher);
    guarded->link.closing = true;
    /* Until it has connected, what is on the socket is not the transport's. */
    if (guarded->watcher.progress) await_close(guarded);
    release(guarded);
}

/* ---- Connecting ---- */

static const struct nccl_device *find_device(const struct nccl_plugin *plugin, const char *name) {
    for (int i = 0; name && i < plugin->device_count; i++)
        if (strcmp(plugin->devices[i].name, name) == 0) return &plugin->devices[i];
    return NULL;
}

/* The ranks of a host divide the devices between them, and a rank's channels take its own in turn.
 */
static const struct nccl_device *pick_device(struct transport_context *context,
                                             const comm_transport_ring_t *ring) {
    const struct nccl_owner *owner = &context->owner;
    const struct nccl_device *devices = owner->plugin->devices;
    int count = owner->plugin->device_count;
    const struct nccl_device *named = find_device(owner->plugin, ring->device);
    if (named) return named;
    int first = owner->local_index * count / owner->local_ranks;
    int share = (owner->local_index + 1) * count / owner->local_ranks - first;
    const struct nccl_device *picked = &devices[first + ring->channel % MAX(share, 1)];
    if (ring->device && !atomic_exchange(&context->warned_of_device, true))
        log_warn(owner->rank, "the plug-in %s has no device %s, so %s takes its place",
                 context->table.name, ring->device, picked->name);
    return picked;
}

static comm_result_t transport_create(void **created, void *opaque,
                                      const comm_transport_ring_t *ring, void *address) {
    struct transport_context *context = opaque;
    if (exiting) return refuse_at_exit();
    if (!ring->sending)
        socket_keep_alive_until(ring->socket, context->owner.settings->outage_limit_ms);
    struct guarded_link *guarded;
    COMM_TRY(SYSTEM_ALLOCATE(guarded, 1));
    guarded->context = context;
    guarded->link.setup_thread = context->setup_thread;
    const struct nccl_device *device = pick_device(context, ring);
    struct gpu_scope scope = enter(guarded);
    guarded->link.stream = (struct nccl_stream){
        .plugin = context->owner.plugin,
        .device = device,
        .ring = ring,
        .flushes = ring->payload_on_gpu && !ring->sending &&
                   (device->always_flush || context->gpu_needs_flush),
    };
    comm_result_t result = nccl_link_open(&guarded->link, address);
    leave(guarded, scope);
    if (result == COMM_SUCCESS)
        *created = guarded;
    else
        release(guarded);
    return result;
}

static comm_result_t transport_connect(void *opaque, const void *peer_address) {
    struct guarded_link *guarded = opaque;
    memcpy(&guarded->link.peer, peer_address, sizeof guarded->link.peer);
    guarded->watcher = (struct close_watcher){.socket = guarded->link.stream.ring->socket,
                                              .progress = progress_close};
    return close_watcher_start(&guarded->watcher);
}

static comm_result_t transport_establish(void *opaque) {
    struct guarded_link *guarded = opaque;
    struct gpu_scope scope = enter(guarded);
    comm_result_t result = exiting ? refuse_at_exit() : nccl_link_establish(&guarded->link);
    leave(guarded, scope);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (result == COMM_SUCCESS) pthread_once(&once, install_exit_handler);
    return result;
}

static void transport_close(void *context) {
    setup_thread_stop(((struct transport_context *)context)->setup_thread);
    free(context);
}

static unsigned traits_of(const struct nccl_plugin *plugin) {
    unsigned traits =
        COMM_TRANSPORT_GPU_POINTER | COMM_TRANSPORT_DMA_BUF | COMM_TRANSPORT_PAYLOAD_ONLY;
    for (int i = 0; i < plugin->device_count; i++) {
        if (!plugin->devices[i].takes_gpu_pointer) traits &= ~COMM_TRANSPORT_GPU_POINTER;
        if (!plugin->devices[i].takes_dma_buf) traits &= ~COMM_TRANSPORT_DMA_BUF;
    }
    return traits;
}

comm_result_t nccl_transport_open(const comm_transport_t **table, void **opened, unsigned *traits,
                                  const struct nccl_owner *owner) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_exit_handler);
    struct transport_context *context;
    COMM_TRY(SYSTEM_ALLOCATE(context, 1));
    context->owner = *owner;
    comm_result_t result =
        setup_thread_start(&context->setup_thread, &context->owner.gpu, owner->rank);
    if (result != COMM_SUCCESS) {
        free(context);
        return result;
    }
    context->gpu_needs_flush = flush_is_needed(&owner->gpu);
    context->table = (comm_transport_t){
        .version = COMM_TRANSPORT_VERSION,
        .address_bytes = sizeof(struct nccl_address),
        .name = owner->plugin->table.name,
        .close = transport_close,
        .create = transport_create,
        .connect = transport_connect,
        .progress = transport_progress,
        .destroy = transport_destroy,
        .establish = transport_establish,
    };
    *table = &context->table;
    *opened = context;
    *traits = traits_of(owner->plugin);
    return COMM_SUCCESS;
}

/* ---- The backend ---- */

static comm_result_t open_backend(struct backend *backend) {
    const struct network_owner *owner = backend->owner;
    const struct plan *plan = owner->plan;
    struct nccl_owner user = {
        .settings = owner->settings,
        .failure = owner->failure,
        .gpu = owner->gpu ? *owner->gpu : (struct gpu){.device = COMM_DEVICE_HOST},
        .rank = owner->rank,
        .local_index = plan->hosts.index[owner->rank],
        .local_ranks = grouping_size(&plan->hosts, plan->hosts.of[owner->rank]),
    };
    COMM_TRY(nccl_search(&user.plugin, user.settings, &user.gpu, user.rank));
    if (user.plugin)
        return nccl_transport_open(&backend->table, &backend->context, &backend->traits, &user);
    backend->traits = COMM_TRANSPORT_ABSENT;
    return error_set(COMM_ERROR_SYSTEM,
                     "neither COMM_TRANSPORT_PLUGIN nor NCCL_NET_PLUGIN names a plug-in there");
}

static bool takes_traffic_class(const struct backend *backend) {
    const struct transport_context *context = backend->context;
    const struct nccl_plugin *plugin = context->owner.plugin;
    if (nccl_plugin_takes_traffic_class(plugin)) return true;
    error_format("the plug-in %s has interface version %d, and a traffic class needs version 10",
                 plugin->table.name, plugin->version);
    return false;
}

static bool has_device(const struct backend *backend, const char *name) {
    const struct transport_context *context = backend->context;
    return find_device(context->owner.plugin, name) != NULL;
}

/* NCCL's LL protocol needs the same. A plug-in that cannot promise it sets NCCL_PROTO, as
 * aws-ofi-nccl does on some instances. */
static bool writes_whole_words(void) { return !*nccl_variable("NCCL_PROTO"); }

const struct backend_ops nccl_transport_backend = {
    .kind = TRANSPORT_PLUGIN,
    .registers_once = true,
    .writes_whole_words = writes_whole_words,
    .open = open_backend,
    .takes_traffic_class = takes_traffic_class,
    .has_device = has_device,
};
