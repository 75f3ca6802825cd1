#include "transport/net/network.h"

#include "base/log.h"
#include "base/system.h"
#include "transport/net/nccl_plugin/transport.h"
#include "transport/net/proxy/thread.h"
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { YIELD_FOR_MS = 2, SHORTEST_SLEEP_US = 50, LONGEST_SLEEP_US = 2000, EXIT_FLUSH_MS = 5000 };

enum { TRIAL_YIELD_MS = 20, TRIAL_MS = 10000 };

struct network {
    struct pumps pumps;
    struct pump **newest_of_peer; /* by rank */
    struct proxy *proxy;          /* NULL if not threaded */
    struct network *next_threaded;
    bool has_handed_over;
};

static pthread_mutex_t threaded_lock = PTHREAD_MUTEX_INITIALIZER;
static struct network *threaded;
static _Atomic pid_t threaded_process; /* a forked child has the list, but no proxies */

static bool is_undelivered(struct pump *pump) {
    if (pump_has_unsent(pump)) return true;
    if (!pump->link.sending || !pump->all->mender) return false;
    pump_lock(pump);
    bool owes = pump_owes(pump);
    pump_unlock(pump);
    return owes;
}

static bool has_undelivered(const struct network *network) {
    if (failure_result(network->pumps.owner.failure) != COMM_SUCCESS) return false;
    for (struct pump *pump = network->pumps.newest; pump; pump = pump->older)
        if (is_undelivered(pump)) return true;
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
    if (threaded_process != getpid()) return;
    int64_t end_ms = system_now_ms() + EXIT_FLUSH_MS;
    pthread_mutex_lock(&threaded_lock);
    for (struct network *network = threaded; network; network = network->next_threaded)
        network_flush_until(network, end_ms);
    pthread_mutex_unlock(&threaded_lock);
}

static void list_as_threaded(struct network *network) {
    nccl_transport_flush_at_exit(flush_at_exit);
    pthread_mutex_lock(&threaded_lock);
    network->next_threaded = threaded_process == getpid() ? threaded : NULL;
    threaded = network;
    threaded_process = getpid();
    pthread_mutex_unlock(&threaded_lock);
}

void network_halt(struct network *network) {
    pthread_mutex_lock(&threaded_lock);
    struct network **at = &threaded;
    while (*at && *at != network) at = &(*at)->next_threaded;
    if (*at) *at = network->next_threaded;
    pthread_mutex_unlock(&threaded_lock);
    proxy_stop(network->proxy);
    tender_stop(&network->pumps.tender);
}

void network_drop_links(struct network *network) {
    pumps_destroy(&network->pumps);
    memset(network->newest_of_peer, 0, network->pumps.owner.plan->nranks * sizeof(struct pump *));
}

comm_result_t network_restart(struct network *network) {
    bool is_threaded = network->pumps.owner.threaded;
    if (network->pumps.mender || !is_threaded) COMM_TRY(tender_start(&network->pumps.tender));
    if (!is_threaded) return COMM_SUCCESS;
    COMM_TRY(proxy_start(&network->proxy, &network->pumps));
    list_as_threaded(network);
    return COMM_SUCCESS;
}

static comm_result_t set_up(struct network *network) {
    const struct network_owner *owner = &network->pumps.owner;
    COMM_TRY(SYSTEM_ALLOCATE(network->newest_of_peer, owner->plan->nranks));
    COMM_TRY(carrier_agree(&network->pumps.carrier, owner));
    if (owner->rank == 0)
        log_info(owner->rank, "between hosts: %s", network->pumps.carrier.table->name);
    network->pumps.mender = carrier_mender(&network->pumps.carrier);
    network->pumps.tender.pumps = &network->pumps;
    if (!network->pumps.mender) bootstrap_expect_trailing_data(owner->peers);
    return network_restart(network);
}

comm_result_t network_open(struct network **network, const struct network_owner *owner) {
    COMM_TRY(SYSTEM_ALLOCATE(*network, 1));
    (*network)->pumps.owner = *owner;
    (*network)->pumps.arrivals = -1;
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
    pumps_destroy(&network->pumps);
    carrier_close(&network->pumps.carrier);
}

void network_close(struct network *network) {
    if (!network) return;
    network_disconnect(network);
    proxy_free(network->proxy);
    free(network->newest_of_peer);
    free(network);
}

enum transport network_transport(const struct network *network) {
    return network->pumps.carrier.kind;
}

bool network_takes_dma_buf(const struct network *network) {
    return network->pumps.carrier.traits & COMM_TRANSPORT_DMA_BUF;
}

bool network_takes_gpu_pointer(const struct network *network) {
    return network->pumps.carrier.traits & COMM_TRANSPORT_GPU_POINTER;
}

void network_limit_nics(struct network *network, enum nic_range range) {
    network->pumps.carrier.range = range;
}

bool network_prefers_labels(const struct network *network) {
    return network->pumps.carrier.traits & COMM_TRANSPORT_PAYLOAD_ONLY;
}

bool network_takes_loans(const struct network *network) {
    return !network->proxy && network->pumps.carrier.table == &tcp_transport;
}

void network_end_loans(struct network *network) {
    for (struct pump *pump = network->pumps.newest; pump; pump = pump->older) pump_end_loans(pump);
}

comm_result_t network_add_link(struct network *network, const struct network_link *link) {
    struct pump *pump;
    COMM_TRY(pumps_add(&network->pumps, link, &pump));
    pump->older_of_peer = network->newest_of_peer[link->peer];
    network->newest_of_peer[link->peer] = pump;
    network_announce(network, 0);
    return COMM_SUCCESS;
}

void network_announce(struct network *network, int kernels) {
    if (network->proxy) proxy_wake(network->proxy, kernels);
}

bool network_progress(struct network *network) { return pumps_run(&network->pumps, false); }

static void want(struct network *network, int peer, int channel, bool sending) {
    for (struct pump *pump = network->newest_of_peer[peer]; pump; pump = pump->older_of_peer)
        if (pump->link.channel == channel && pump->link.sending == sending) pump_want(pump);
}

void network_expect(struct network *network, int peer, int channel) {
    want(network, peer, channel, false);
}

void network_offer(struct network *network, int peer, int channel) {
    want(network, peer, channel, true);
}

static void back_off(int64_t idle_ms) {
    int64_t sleep_us = idle_ms * SHORTEST_SLEEP_US / YIELD_FOR_MS;
    if (idle_ms < YIELD_FOR_MS)
        sched_yield();
    else
        system_sleep_us(MIN(sleep_us, LONGEST_SLEEP_US));
}

static comm_result_t pass_one_slot(struct pumps *pumps) {
    for (int64_t began_ms = system_now_ms();;
         back_off(system_now_ms() - began_ms > TRIAL_YIELD_MS ? YIELD_FOR_MS : 0)) {
        COMM_TRY(failure_check(pumps->owner.failure));
        pumps_run(pumps, true);
        const struct pump *pending = NULL, *broken = NULL;
        for (struct pump *pump = pumps->newest; pump; pump = pump->older)
            if (pump_retire_if_broken(pump))
                broken = pump;
            else if (pump->done == 0)
                pending = pump;
        if (pending && system_now_ms() - began_ms < TRIAL_MS) continue;
        if (broken) return pump_error(broken);
        return pending ? error_set(COMM_ERROR_TIMEOUT, "a test transfer with rank %d did not end",
                                   pending->link.peer)
                       : COMM_SUCCESS;
    }
}

comm_result_t network_try_links(struct network *network, const struct network_link *links,
                                int count) {
    struct pumps pumps = {
        .owner = network->pumps.owner, .carrier = network->pumps.carrier, .arrivals = -1};
    comm_result_t result = COMM_SUCCESS;
    struct pump *added;
    for (int i = 0; i < count && result == COMM_SUCCESS; i++)
        result = pumps_add(&pumps, &links[i], &added);
    if (result == COMM_SUCCESS) result = pass_one_slot(&pumps);
    char cause[ERROR_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", error_message());
    pumps_destroy(&pumps);
    return result == COMM_SUCCESS ? result : error_set(result, "%s", cause);
}

void network_hand_over(struct network *network) {
    if (!network->has_handed_over) list_as_threaded(network);
    network->has_handed_over = true;
    tender_send_rest(&network->pumps.tender);
}

/* The journal does not show this wait, so it does its own warning and timing out. */
static comm_result_t wait_while(struct network *network, bool (*is_pending)(struct pump *),
                                const char *awaited, int64_t timeout_ms) {
    const struct network_owner *owner = &network->pumps.owner;
    int64_t warning_ms = owner->settings->stall_warning_ms;
    for (struct pump *pump = network->pumps.newest; pump; pump = pump->older) {
        if (!is_pending(pump)) continue;
        network_announce(network, 0);
        for (int64_t began_ms = system_now_ms(), active_ms = began_ms; is_pending(pump);) {
            COMM_TRY(failure_check(owner->failure));
            if (!network->proxy && network_progress(network)) {
                active_ms = system_now_ms();
                continue;
            }
            int64_t now_ms = system_now_ms(), waited_ms = now_ms - began_ms;
            if (timeout_ms > 0 && waited_ms >= timeout_ms)
                return failure_raise(owner->failure,
                                     error_set(COMM_ERROR_TIMEOUT, "rank %d did not %s in %.1f s",
                                               pump->link.peer, awaited, waited_ms / 1e3));
            if (warning_ms > 0 && waited_ms >= warning_ms) {
                log_warn(owner->rank, "still waiting after %.1f s for rank %d to %s",
                         waited_ms / 1e3, pump->link.peer, awaited);
                warning_ms = 0;
            }
            back_off(now_ms - active_ms);
        }
    }
    return failure_check(owner->failure);
}

static bool is_connecting(struct pump *pump) { return pump->state != PUMP_RUNNING; }

comm_result_t network_await_links(struct network *network) {
    return wait_while(network, is_connecting, "connect",
                      network->pumps.owner.settings->init_timeout_ms);
}

comm_result_t network_flush(struct network *network) {
    return wait_while(network, is_undelivered, "receive what this rank sent",
                      network->pumps.owner.settings->timeout_ms);
}
