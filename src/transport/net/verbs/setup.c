#include "transport/net/verbs/setup.h"

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "control/socket/socket.h"
#include "transport/net/verbs/link.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/socket.h>

enum {
    LEAST_SPREAD_SLOT_BYTES = 32 * 1024,
    PAIRS_THAT_SPREAD = 256, /* A rank with more has enough flows, and each is slow to make. */
    CONNECT_TRIES = 8,
    RECONNECT_TRIES = 2, /* Each may take a second, and another NIC may do better. */
    FIRST_PAUSE_MS = 10, /* The pause doubles after each try. */
};

static size_t slots_bytes(const struct verbs_link *link) {
    return (link->ring->depth + 1) * sizeof *link->slots;
}

/* ---- A link's life ---- */

static void keep_flows(struct verbs_link *link, uint32_t count) {
    for (; link->flow_count > count; link->instance->pair_count--)
        verbs_pair_destroy(&link->flows[--link->flow_count]);
}

static void release_device(struct verbs_link *link) {
    verbs_pair_destroy(&link->flush_pair);
    keep_flows(link, 0);
    if (link->completions) verbs.destroy_cq(link->completions);
    if (link->payload_region) verbs.dereg_mr(link->payload_region);
    if (link->slots_region) verbs.dereg_mr(link->slots_region);
    if (link->slots) munmap(link->slots, slots_bytes(link));
    verbs_device_release(link->port.device);
}

static void verbs_destroy(void *opaque) {
    struct verbs_link *link = opaque;
    if (link->is_established && !link->is_halted)
        send(link->ring->socket, &link->arrived, sizeof link->arrived, MSG_NOSIGNAL);
    if (!link->is_halted) release_device(link);
    free(link);
}

static const struct verbs_candidate *pick_port(struct verbs_instance *instance,
                                               const comm_transport_ring_t *ring) {
    const struct verbs_candidate *picked =
        verbs_port_list_pick(&instance->port_list, ring->device, ring->channel);
    if (ring->device && strcmp(ring->device, picked->name) != 0 &&
        !atomic_exchange(&instance->warned_of_device, true))
        log_warn(instance->rank, "the plan has %s, which verbs cannot use, so %s takes its place",
                 ring->device, picked->name);
    return picked;
}

/* Ethernet switches and bonds keep a flow to one path. InfiniBand routes by destination alone. */
static uint32_t count_flows(const struct verbs_link *link) {
    bool spreads = link->port.endpoint.is_roce &&
                   link->ring->slot_bytes >= LEAST_SPREAD_SLOT_BYTES &&
                   link->instance->pair_count < PAIRS_THAT_SPREAD;
    return spreads ? MIN(link->ring->depth, VERBS_MAX_FLOWS) : 1;
}

/* Each flow has room for all of the work, since the peer may turn out to have only one. */
static comm_result_t create_queues(struct verbs_link *link) {
    const comm_transport_ring_t *ring = link->ring;
    uint32_t flows = count_flows(link), receives = ring->depth, sends = 2 * ring->depth;
    COMM_TRY(verbs_pair_create_completions(&link->completions, &link->port,
                                           flows * (sends + receives) + 1));
    for (uint32_t flow = 0; flow < flows; flow++) {
        link->flow_count++;
        link->instance->pair_count++;
        COMM_TRY(
            verbs_pair_create(&link->flows[flow], &link->port, link->completions, sends, receives));
        for (uint32_t i = 0; i < receives; i++) COMM_TRY(verbs_link_post_receive(link, flow));
    }
    if (ring->sending || !ring->payload_on_gpu || !link->instance->gpu_needs_flush)
        return COMM_SUCCESS;
    return verbs_pair_create(&link->flush_pair, &link->port, link->completions, 1, 1);
}

static comm_result_t register_ring(struct verbs_link *link) {
    const comm_transport_ring_t *ring = link->ring;
    void *slots =
        mmap(NULL, slots_bytes(link), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED) return error_from_errno("cannot map a page");
    link->slots = slots;
    unsigned access = ring->sending ? 0 : IBV_ACCESS_REMOTE_WRITE;
    COMM_TRY(verbs_port_register(&link->slots_region, &link->port, slots, -1, slots_bytes(link),
                                 access, false));
    if (link->flush_pair.queues) access |= IBV_ACCESS_REMOTE_READ;
    return verbs_port_register(&link->payload_region, &link->port, ring->payload,
                               ring->payload_dma_buf, (size_t)ring->depth * ring->slot_bytes,
                               access, ring->payload_on_gpu);
}

static comm_result_t set_up(struct verbs_link *link, struct verbs_address *address) {
    COMM_TRY(verbs_port_acquire(&link->port, &pick_port(link->instance, link->ring)->port));
    COMM_TRY(create_queues(link));
    COMM_TRY(register_ring(link));
    *address = (struct verbs_address){
        .payload = verbs_link_payload_address(link),
        .payload_key = link->payload_region->rkey,
        .slots = (uintptr_t)link->slots,
        .slots_key = link->slots_region->rkey,
        .flow_count = link->flow_count,
        .credit = link->credit,
    };
    for (uint32_t i = 0; i < link->flow_count; i++) address->flows[i] = link->flows[i].endpoint;
    return COMM_SUCCESS;
}

/* A call may have failed only because the port went away under it, and then a new link can help. */
static comm_result_t check_port_after(struct verbs_link *link, comm_result_t result) {
    if (result != COMM_ERROR_SYSTEM) return result;
    verbs_device_read_events(link->port.device);
    return verbs_port_check(&link->port) == COMM_SUCCESS ? result : COMM_ERROR_REMOTE;
}

/* Makes a link that starts from the counters in `begun`. */
static comm_result_t create_from(void **created, struct verbs_link begun, void *address) {
    struct verbs_link *link;
    COMM_TRY(SYSTEM_ALLOCATE(link, 1));
    *link = begun;
    link->posted = link->arrived = link->flushing = link->finished = link->checked = link->first;
    comm_result_t result = check_port_after(link, set_up(link, address));
    if (result == COMM_SUCCESS)
        *created = link;
    else
        verbs_destroy(link);
    return result;
}

static comm_result_t verbs_create(void **created, void *context, const comm_transport_ring_t *ring,
                                  void *address) {
    return create_from(
        created,
        (struct verbs_link){context, ring, .credit = ring->depth, .most_tries = CONNECT_TRIES},
        address);
}

static comm_result_t verbs_connect(void *opaque, const void *peer_address) {
    struct verbs_link *link = opaque;
    memcpy(&link->peer, peer_address, sizeof link->peer);
    keep_flows(link, MAX(link->peer.flow_count, 1));
    for (uint32_t flow = 0; flow < link->flow_count; flow++)
        link->completed[flow] = (link->first + link->flow_count - 1 - flow) / link->flow_count;
    if (link->ring->sending) link->credit = link->peer.credit;
    return COMM_SUCCESS;
}

static comm_result_t connect_pairs(struct verbs_link *link) {
    for (; link->connected < link->flow_count + !!link->flush_pair.queues;
         link->connected++, link->tries = 0) {
        uint32_t flow = link->connected;
        COMM_TRY(
            flow < link->flow_count
                ? verbs_pair_connect(&link->flows[flow], &link->port, &link->peer.flows[flow])
                : verbs_pair_connect(&link->flush_pair, &link->port, &link->flush_pair.endpoint));
    }
    return COMM_SUCCESS;
}

/* The receiving end says with one byte that packets may come. */
static comm_result_t pass_ready_byte(const struct verbs_link *link) {
    char byte = 1;
    int socket = link->ring->socket;
    ssize_t passed =
        link->ring->sending ? recv(socket, &byte, 1, 0) : send(socket, &byte, 1, MSG_NOSIGNAL);
    if (passed == 1) return COMM_SUCCESS;
    if (passed < 0 && (errno == EAGAIN || errno == EINTR)) return COMM_IN_PROGRESS;
    return error_set(COMM_ERROR_REMOTE, "it closed while connecting");
}

static comm_result_t verbs_establish(void *opaque) {
    struct verbs_link *link = opaque;
    if (link->is_established) return verbs_link_probe(link);
    if (system_now_ms() < link->next_try_ms) return COMM_IN_PROGRESS;
    comm_result_t result = connect_pairs(link);
    if (result == COMM_IN_PROGRESS) {
        link->next_try_ms = system_now_ms() + (FIRST_PAUSE_MS << link->tries);
        return ++link->tries < link->most_tries ? COMM_IN_PROGRESS : COMM_ERROR_REMOTE;
    }
    COMM_TRY(check_port_after(link, result));
    COMM_TRY(pass_ready_byte(link));
    link->is_established = true;
    return link->probe_ms ? verbs_link_probe(link) : COMM_SUCCESS;
}

/* ---- Failover ---- */

/* Whatever the device has acknowledged has its completion by the time that the queues have stopped.
 * And once memory is deregistered no write to it is under way, so none needs a flush. */
comm_result_t verbs_setup_halt(void *opaque, uint64_t *resume_offset) {
    struct verbs_link *link = opaque;
    comm_result_t result = COMM_SUCCESS;
    if (!link->is_halted) {
        link->is_halted = true;
        for (uint32_t flow = 0; flow < link->flow_count; flow++)
            verbs_pair_stop(&link->flows[flow]);
        if (!link->ring->sending) result = verbs_link_poll_completions(link);
        release_device(link);
        if (!link->ring->sending) link->finished = link->arrived;
    }
    *resume_offset = link->arrived;
    return result == COMM_ERROR_TIMEOUT ? COMM_SUCCESS : result;
}

comm_result_t verbs_setup_reopen(void **opaque, void *context, const comm_transport_ring_t *ring,
                                 uint64_t resume_offset, void *address) {
    struct verbs_link *old = *opaque;
    if (ring->sending &&
        (resume_offset < (old ? old->finished : 0) || resume_offset > (old ? old->posted : 0)))
        return error_set(COMM_ERROR_SYSTEM, "its connection broke, and could not be resumed");
    COMM_TRY(create_from(
        opaque,
        (struct verbs_link){context, ring, .credit = old ? old->credit : ring->depth,
                            .offered = old ? old->offered : 0, .most_tries = RECONNECT_TRIES,
                            .first = resume_offset, .probe_ms = ring->sending ? -1 : 0},
        address));
    free(old);
    return COMM_SUCCESS;
}

/* Faults show in `progress`. But a sender that waits for credit hears of one only by its socket. */
enum link_health verbs_setup_check_health(void *opaque, int64_t *silent_ms) {
    struct verbs_link *link = opaque;
    if (link->silent_since_ms) *silent_ms = system_now_ms() - link->silent_since_ms;
    bool has_moved = link->finished > link->checked;
    link->checked = link->finished;
    if (!has_moved && !link->is_halted && link->finished == link->credit)
        socket_watch_host(link->ring->socket);
    return has_moved || link->finished >= MIN(link->offered, link->credit) ? LINK_HEALTHY
                                                                           : LINK_WAITING;
}

void verbs_setup_abandon(void *opaque) {
    struct verbs_link *link = opaque;
    link->finished = link->posted;
}

const comm_transport_t verbs_transport = {
    .version = COMM_TRANSPORT_VERSION,
    .address_bytes = sizeof(struct verbs_address),
    .name = "verbs",
    .close = verbs_instance_close,
    .create = verbs_create,
    .connect = verbs_connect,
    .progress = verbs_link_progress,
    .destroy = verbs_destroy,
    .establish = verbs_establish,
};
