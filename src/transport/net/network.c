#include "transport/net/network.h"

#include "base/descriptors.h"
#include "base/log.h"
#include "base/system.h"
#include "transport/net/failover/background_progress.h"
#include "transport/net/nccl_plugin/transport.h"
#include "transport/net/proxy/thread.h"
#include "transport/net/selection.h"
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { YIELD_FOR_MS = 2, SHORTEST_SLEEP_US = 50, LONGEST_SLEEP_US = 2000, EXIT_FLUSH_MS = 5000 };

/* A test transfer yields the processor at first, then sleeps, and in the end gives up. */
enum { TEST_YIELD_MS = 20, TEST_LIMIT_MS = 10000 };

/* While it connects, a link has a socket and a dma-buf, and a plug-in may add two of its own. */
enum { LINK_DESCRIPTORS = 4 };

struct network {
    struct proxy_scheduler scheduler;
    struct background_progress background;
    pthread_mutex_t add_lock; /* A second thread adds the links that peers open for puts. */
    /* Each rank has a list, linked by `next_of_peer`. */
    struct proxy_connection *_Atomic *first_of_peer;
    struct proxy_client *proxy; /* It is NULL if the network is not threaded. */
    int link_count;
    struct network *next_at_exit;
    bool has_handed_over; /* network_hand_over has put it in the exit list. */
};

/* The networks whose slots a thread may still be sending when the process exits. A forked child has
 * the list but not the threads, so the list counts only in the process that made it. */
static pthread_mutex_t exit_lock = PTHREAD_MUTEX_INITIALIZER;
static struct network *exit_list;
static _Atomic pid_t exit_list_process;

static bool is_undelivered(struct proxy_connection *connection) {
    if (proxy_connection_has_unsent(connection) || proxy_connection_is_overtaken(connection))
        return true;
    if (!connection->link.sending || !connection->context->failover_ops) return false;
    proxy_connection_lock(connection);
    bool is_unacknowledged = proxy_connection_has_unacknowledged(connection);
    proxy_connection_unlock(connection);
    return is_unacknowledged;
}

static bool has_undelivered(const struct network *network) {
    if (failure_result(network->scheduler.context.owner.failure) != COMM_SUCCESS) return false;
    for (struct proxy_connection *connection = network->scheduler.connections; connection;
         connection = connection->next)
        if (is_undelivered(connection)) return true;
    return false;
}

bool network_flush_until(struct network *network, int64_t end_ms) {
    for (network_announce(network, 0); has_undelivered(network); system_sleep_us(SHORTEST_SLEEP_US))
        if (system_now_ms() >= end_ms) return false;
    return true;
}

/* A kernel ends when its last slots are with the proxy. Programs often exit right then, without
 * destroying the communicator, and their peers still need that data. */
__attribute__((destructor)) static void flush_at_exit(void) {
    if (exit_list_process != getpid()) return;
    int64_t end_ms = system_now_ms() + EXIT_FLUSH_MS;
    pthread_mutex_lock(&exit_lock);
    for (struct network *network = exit_list; network; network = network->next_at_exit)
        network_flush_until(network, end_ms);
    pthread_mutex_unlock(&exit_lock);
}

static void add_to_exit_list(struct network *network) {
    nccl_transport_flush_at_exit(flush_at_exit);
    pthread_mutex_lock(&exit_lock);
    network->next_at_exit = exit_list_process == getpid() ? exit_list : NULL;
    exit_list = network;
    exit_list_process = getpid();
    pthread_mutex_unlock(&exit_lock);
}

void network_halt(struct network *network) {
    pthread_mutex_lock(&exit_lock);
    struct network **at = &exit_list;
    while (*at && *at != network) at = &(*at)->next_at_exit;
    if (*at) *at = network->next_at_exit;
    pthread_mutex_unlock(&exit_lock);
    proxy_thread_detach(network->proxy);
    background_progress_stop(&network->background);
}

void network_drop_links(struct network *network) {
    background_progress_drop_links(&network->background);
    network->link_count = 0;
    memset((void *)network->first_of_peer, 0,
           network->scheduler.context.owner.plan->nranks * sizeof(struct proxy_connection *));
}

comm_result_t network_restart(struct network *network) {
    bool is_threaded = network->scheduler.context.owner.threaded;
    if (network->scheduler.context.failover_ops || !is_threaded)
        COMM_TRY(background_progress_start(&network->background));
    if (!is_threaded) return COMM_SUCCESS;
    COMM_TRY(proxy_thread_attach(&network->proxy, &network->scheduler));
    add_to_exit_list(network);
    return COMM_SUCCESS;
}

static comm_result_t set_up(struct network *network) {
    struct proxy_context *context = &network->scheduler.context;
    const struct network_owner *owner = &context->owner;
    COMM_TRY(SYSTEM_ALLOCATE(network->first_of_peer, owner->plan->nranks));
    COMM_TRY(selection_open_backend(&context->backend, owner));
    if (owner->rank == 0) log_info(owner->rank, "between hosts: %s", context->backend.table->name);
    context->failover_ops = context->backend.ops->failover;
    if (!context->failover_ops) bootstrap_expect_trailing_data(owner->peers);
    return network_restart(network);
}

comm_result_t network_open(struct network **network, const struct network_owner *owner) {
    COMM_TRY(SYSTEM_ALLOCATE(*network, 1));
    (*network)->scheduler.context.owner = *owner;
    (*network)->scheduler.context.socket_events = -1;
    (*network)->background.scheduler = &(*network)->scheduler;
    comm_result_t result = set_up(*network);
    if (result != COMM_SUCCESS) {
        network_close(*network);
        *network = NULL;
    }
    return result;
}

void network_disconnect(struct network *network) {
    if (!network) return;
    network_halt(network);
    background_progress_drop_links(&network->background);
    backend_close(&network->scheduler.context.backend);
}

void network_close(struct network *network) {
    if (!network) return;
    network_disconnect(network);
    proxy_thread_free_client(network->proxy);
    free((void *)network->first_of_peer);
    free(network);
}

enum transport network_transport(const struct network *network) {
    return network->scheduler.context.backend.ops->kind;
}

bool network_takes_dma_buf(const struct network *network) {
    return network->scheduler.context.backend.traits & COMM_TRANSPORT_DMA_BUF;
}

bool network_takes_gpu_pointer(const struct network *network) {
    return network->scheduler.context.backend.traits & COMM_TRANSPORT_GPU_POINTER;
}

bool network_has_spare_nics(const struct network *network) {
    return network->scheduler.context.backend.ops->pick_device != NULL;
}

void network_limit_nics(struct network *network, enum nic_range range) {
    network->scheduler.context.backend.nic_range = range;
}

const char *network_pick_nic(const struct network *network, const struct network_link *link,
                             unsigned attempt) {
    return backend_pick_device(&network->scheduler.context.backend, link, attempt);
}

bool network_has_nic(const struct network *network, const char *name) {
    const struct backend *backend = &network->scheduler.context.backend;
    return backend->ops->has_device && backend->ops->has_device(backend, name);
}

bool network_share_rail(const struct network *network, int a, int b, int channel) {
    const struct backend *backend = &network->scheduler.context.backend;
    if (backend->ops->share_rail) return backend->ops->share_rail(backend, a, b, channel);
    return plan_have_same_nic(backend->owner->plan, a, b, channel);
}

const char *network_name(const struct network *network) {
    return network->scheduler.context.backend.table->name;
}

bool network_prefers_labels(const struct network *network) {
    const struct backend *backend = &network->scheduler.context.backend;
    return backend->traits & COMM_TRANSPORT_PAYLOAD_ONLY || backend->ops->writes_whole_words;
}

bool network_writes_whole_words(const struct network *network) {
    const struct backend_ops *ops = network->scheduler.context.backend.ops;
    return ops->writes_whole_words && ops->writes_whole_words();
}

bool network_takes_user_buffers(const struct network *network) {
    return !network->proxy && network->scheduler.context.backend.ops->set_user_buffers;
}

void network_release_user_buffers(struct network *network) {
    for (struct proxy_connection *connection = network->scheduler.connections; connection;
         connection = connection->next)
        proxy_connection_release_user_buffers(connection);
}

comm_result_t network_add_link(struct network *network, const struct network_link *link) {
    struct proxy_connection *connection;
    pthread_mutex_lock(&network->add_lock);
    descriptors_reserve((long)LINK_DESCRIPTORS * ++network->link_count);
    comm_result_t result = background_progress_add_link(&network->background, link, &connection);
    if (result == COMM_SUCCESS) {
        connection->next_of_peer = network->first_of_peer[link->peer];
        network->first_of_peer[link->peer] = connection;
    }
    pthread_mutex_unlock(&network->add_lock);
    COMM_TRY(result);
    network_announce(network, 0);
    return COMM_SUCCESS;
}

void network_announce(struct network *network, int kernels) {
    if (network->proxy) proxy_thread_wake(network->proxy, kernels);
}

void network_count_graphs(struct network *network, int change) {
    if (network->proxy) proxy_thread_count_graphs(network->proxy, change);
}

bool network_progress(struct network *network) {
    return proxy_scheduler_run(&network->scheduler, false);
}

static void request(struct network *network, int peer, int channel, bool sending) {
    for (struct proxy_connection *connection = network->first_of_peer[peer]; connection;
         connection = connection->next_of_peer)
        if (connection->link.channel == channel && connection->link.sending == sending)
            proxy_scheduler_request(&network->scheduler, connection);
}

void network_expect(struct network *network, int peer, int channel) {
    request(network, peer, channel, false);
}

void network_offer(struct network *network, int peer, int channel) {
    request(network, peer, channel, true);
}

static void back_off(int64_t idle_ms) {
    int64_t sleep_us = idle_ms * SHORTEST_SLEEP_US / YIELD_FOR_MS;
    if (idle_ms < YIELD_FOR_MS)
        sched_yield();
    else
        system_sleep_us(MIN(sleep_us, LONGEST_SLEEP_US));
}

static comm_result_t pass_one_slot(struct proxy_scheduler *scheduler) {
    for (int64_t began_ms = system_now_ms();;
         back_off(system_now_ms() - began_ms > TEST_YIELD_MS ? YIELD_FOR_MS : 0)) {
        COMM_TRY(failure_check(scheduler->context.owner.failure));
        proxy_scheduler_run(scheduler, true);
        const struct proxy_connection *pending = NULL, *broken = NULL;
        for (struct proxy_connection *connection = scheduler->connections; connection;
             connection = connection->next)
            if (proxy_connection_retire_if_failed(connection))
                broken = connection;
            else if (connection->done == 0)
                pending = connection;
        if (pending && system_now_ms() - began_ms < TEST_LIMIT_MS) continue;
        if (broken) return proxy_connection_error(broken);
        return pending ? error_set(COMM_ERROR_TIMEOUT, "a test transfer with rank %d did not end",
                                   pending->link.peer)
                       : COMM_SUCCESS;
    }
}

comm_result_t network_try_links(struct network *network, const struct network_link *links,
                                int count) {
    struct proxy_scheduler scheduler = {.context = {.owner = network->scheduler.context.owner,
                                                    .backend = network->scheduler.context.backend,
                                                    .socket_events = -1}};
    comm_result_t result = COMM_SUCCESS;
    struct proxy_connection *added;
    for (int i = 0; i < count && result == COMM_SUCCESS; i++)
        result = proxy_scheduler_add(&scheduler, &links[i], &added);
    if (result == COMM_SUCCESS) result = pass_one_slot(&scheduler);
    char cause[ERROR_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", error_message());
    proxy_scheduler_clear(&scheduler);
    return result == COMM_SUCCESS ? result : error_set(result, "%s", cause);
}

void network_hand_over(struct network *network) {
    if (!network->has_handed_over) add_to_exit_list(network);
    network->has_handed_over = true;
    background_progress_send_rest(&network->background);
}

/* The journal does not show this wait, so it does its own warning and timing out. */
static comm_result_t wait_while(struct network *network,
                                bool (*is_pending)(struct proxy_connection *), const char *awaited,
                                int64_t timeout_ms) {
    const struct network_owner *owner = &network->scheduler.context.owner;
    int64_t warning_ms = owner->settings->stall_warning_ms;
    for (struct proxy_connection *connection = network->scheduler.connections; connection;
         connection = connection->next) {
        if (!is_pending(connection)) continue;
        network_announce(network, 0);
        for (int64_t began_ms = system_now_ms(), active_ms = began_ms; is_pending(connection);) {
            COMM_TRY(failure_check(owner->failure));
            if (!network->proxy && network_progress(network)) {
                active_ms = system_now_ms();
                continue;
            }
            int64_t now_ms = system_now_ms(), waited_ms = now_ms - began_ms;
            if (timeout_ms > 0 && waited_ms >= timeout_ms)
                return failure_raise(owner->failure,
                                     error_set(COMM_ERROR_TIMEOUT, "rank %d did not %s in %.1f s",
                                               connection->link.peer, awaited, waited_ms / 1e3));
            if (warning_ms > 0 && waited_ms >= warning_ms) {
                log_warn(owner->rank, "still waiting after %.1f s for rank %d to %s",
                         waited_ms / 1e3, connection->link.peer, awaited);
                warning_ms = 0;
            }
            back_off(now_ms - active_ms);
        }
    }
    return failure_check(owner->failure);
}

/* A receiving end that a reset has halted stays so until its sender has something to send. */
static bool is_connecting(struct proxy_connection *connection) {
    return connection->link.sending ? connection->state != PROXY_RUNNING
                                    : !proxy_connection_is_set_up(connection);
}

comm_result_t network_await_links(struct network *network) {
    return wait_while(network, is_connecting, "connect",
                      network->scheduler.context.owner.settings->init_timeout_ms);
}

comm_result_t network_flush(struct network *network) {
    return wait_while(network, is_undelivered, "receive what this rank sent",
                      network->scheduler.context.owner.settings->timeout_ms);
}
