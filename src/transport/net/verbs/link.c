#include "transport/net/verbs/link.h"

#include "base/error.h"
#include "base/system.h"
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

/* A work request's id holds its purpose and its flow, since the id is the only field that a failed
 * completion is sure to keep. */
enum purpose { PURPOSE_ARRIVAL, PURPOSE_PAYLOAD, PURPOSE_SLOT, PURPOSE_CREDIT, PURPOSE_FLUSH };

enum { PROBE_MS = 1000, UNACKNOWLEDGED_MS = 20 };

static uint64_t request_id(enum purpose purpose, uint32_t flow) {
    return (uint64_t)purpose * VERBS_MAX_FLOWS + flow;
}

/* ---- Work requests ---- */

static comm_result_t check_post(const struct verbs_link *link, int error) {
    if (error == 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_TIMEOUT, "%s refuses work: %s", link->port.device->name,
                     strerror(abs(error)));
}

static comm_result_t post_send(const struct verbs_link *link, const struct verbs_pair *pair,
                               struct ibv_send_wr *request) {
    struct ibv_send_wr *refused;
    return check_post(link, ibv_post_send(pair->queues, request, &refused));
}

comm_result_t verbs_link_post_receive(const struct verbs_link *link, uint32_t flow) {
    struct ibv_recv_wr request = {.wr_id = request_id(PURPOSE_ARRIVAL, flow)}, *refused;
    return check_post(link, ibv_post_recv(link->flows[flow].queues, &request, &refused));
}

static comm_result_t post_slot(struct verbs_link *link) {
    uint32_t flow = link->posted % link->flow_count;
    size_t index = link->posted++ % link->ring->depth, offset = index * link->ring->slot_bytes;
    comm_transport_slot_t *slot = &link->slots[index];
    *slot = link->ring->slots[index];
    struct ibv_send_wr descriptor = {
        .wr_id = request_id(PURPOSE_SLOT, flow),
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = &(struct ibv_sge){(uintptr_t)slot, sizeof *slot, link->slots_region->lkey},
        .num_sge = 1,
        .wr.rdma = {link->peer.slots + index * sizeof *slot, link->peer.slots_key},
    };
    struct ibv_send_wr payload = {
        .wr_id = request_id(PURPOSE_PAYLOAD, flow),
        .opcode = IBV_WR_RDMA_WRITE,
        .sg_list = &(struct ibv_sge){verbs_link_payload_address(link) + offset, slot->bytes,
                                     link->payload_region->lkey},
        .num_sge = 1,
        .wr.rdma = {link->peer.payload + offset, link->peer.payload_key},
        .next = &descriptor,
    };
    return post_send(link, &link->flows[flow], slot->bytes > 0 ? &payload : &descriptor);
}

static comm_result_t post_credit(struct verbs_link *link, uint64_t credit) {
    link->credit = credit;
    link->credits_in_flight++;
    struct ibv_send_wr request = {
        .wr_id = request_id(PURPOSE_CREDIT, 0),
        .opcode = IBV_WR_SEND_WITH_IMM,
        .send_flags = IBV_SEND_SIGNALED,
        .imm_data = htonl((uint32_t)credit),
    };
    return post_send(link, &link->flows[0], &request);
}

/* A completion in host memory can overtake the writes to the GPU. A read of the GPU cannot. */
static comm_result_t post_flush(struct verbs_link *link) {
    link->flushing = link->arrived;
    struct ibv_send_wr request = {
        .wr_id = request_id(PURPOSE_FLUSH, 0),
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = &(struct ibv_sge){(uintptr_t)&link->slots[link->ring->depth], sizeof(uint32_t),
                                     link->slots_region->lkey},
        .num_sge = 1,
        .wr.rdma = {verbs_link_payload_address(link), link->payload_region->rkey},
    };
    return post_send(link, &link->flush_pair, &request);
}

/* ---- Progress ---- */

static bool is_complete(const struct verbs_link *link, uint64_t slot) {
    uint32_t flows = MAX(link->flow_count, 1);
    return link->completed[slot % flows] > slot / flows;
}

static comm_result_t take_arrivals(struct verbs_link *link) {
    const comm_transport_ring_t *ring = link->ring;
    for (; is_complete(link, link->arrived); link->arrived++) {
        size_t index = link->arrived % ring->depth;
        ring->slots[index] = link->slots[index];
        if (ring->slots[index].bytes > ring->slot_bytes)
            return error_set(COMM_ERROR_REMOTE, "a slot is longer than agreed");
    }
    if (!link->flush_pair.queues) link->finished = link->arrived;
    return COMM_SUCCESS;
}

/* Records a fault, with the pending message as its cause. */
static void note_fault(struct verbs_link *link) {
    if (!*link->port_fault)
        snprintf(link->port_fault, sizeof link->port_fault, "%.127s", error_message());
    link->fault = IBV_WC_GENERAL_ERR;
}

static comm_result_t handle(struct verbs_link *link, const struct ibv_wc *completion) {
    enum purpose purpose = completion->wr_id / VERBS_MAX_FLOWS;
    uint32_t flow = completion->wr_id % VERBS_MAX_FLOWS;
    if (completion->status != IBV_WC_SUCCESS) {
        if (purpose == PURPOSE_FLUSH && completion->status != IBV_WC_WR_FLUSH_ERR &&
            verbs_port_check(&link->port) == COMM_SUCCESS)
            return error_set(COMM_ERROR_REMOTE, "%s cannot read GPU memory: %s",
                             link->port.device->name, verbs.wc_status_str(completion->status));
        /* The requests that a fault takes with it say only that they were flushed. */
        if (link->fault == IBV_WC_SUCCESS || link->fault == IBV_WC_WR_FLUSH_ERR)
            link->fault = completion->status;
        return COMM_SUCCESS;
    }
    switch (purpose) {
    case PURPOSE_ARRIVAL:
        if (!link->is_halted && verbs_link_post_receive(link, flow) != COMM_SUCCESS)
            note_fault(link);
        if (link->ring->sending) {
            link->credit += (uint32_t)(ntohl(completion->imm_data) - (uint32_t)link->credit);
            break;
        }
        link->completed[flow]++;
        return take_arrivals(link);
    case PURPOSE_SLOT:
        for (link->completed[flow]++; is_complete(link, link->finished);) link->finished++;
        break;
    case PURPOSE_CREDIT: link->credits_in_flight--; break;
    case PURPOSE_FLUSH: link->finished = link->flushing; break;
    default: break;
    }
    return COMM_SUCCESS;
}

comm_result_t verbs_link_poll_completions(struct verbs_link *link) {
    enum { BATCH = 16 };
    struct ibv_wc completions[BATCH];
    for (int count = BATCH; count == BATCH;) {
        count = ibv_poll_cq(link->completions, BATCH, completions);
        if (count < 0)
            return error_set(COMM_ERROR_TIMEOUT, "%s has a broken completion queue",
                             link->port.device->name);
        for (int i = 0; i < count; i++) COMM_TRY(handle(link, &completions[i]));
        if (count > 0 && link->fault == IBV_WC_SUCCESS) link->silent_since_ms = 0;
    }
    return COMM_SUCCESS;
}

/* The peer's device acknowledges by itself, so silence is never a matter of a slow rank. */
static bool is_overdue(struct verbs_link *link, int64_t now_ms) {
    bool in_flight = link->posted > link->finished || link->credits_in_flight > 0;
    if (!in_flight || link->fault != IBV_WC_SUCCESS) return false;
    if (!link->silent_since_ms) link->silent_since_ms = now_ms;
    return now_ms - link->silent_since_ms > VERBS_SILENCE_MS;
}

/* An event spares the link the wait for its retries to run out. */
static void watch_port(struct verbs_link *link, int64_t now_ms) {
    verbs_device_poll_events(link->port.device, now_ms);
    unsigned changes = link->port.device->changes;
    if (changes == link->port.seen_changes) return;
    link->port.seen_changes = changes;
    if (verbs_port_check(&link->port) != COMM_SUCCESS) note_fault(link);
}

/* An end that is destroyed says on the socket how many slots reached it. Requests to it fail, which
 * is harmless if they were credits, or slots that lost only their acknowledgement. */
static void check_peer_left(struct verbs_link *link) {
    uint64_t arrived;
    ssize_t bytes = recv(link->ring->socket, &arrived, sizeof arrived, MSG_PEEK);
    if (link->fault == IBV_WC_SUCCESS && (bytes == 0 || (bytes < 0 && errno != EAGAIN))) {
        error_format("its other end broke off");
        note_fault(link);
    }
    if (bytes != sizeof arrived) return;
    link->peer_left = true;
    if (link->ring->sending && arrived > link->finished && arrived <= link->posted)
        link->finished = arrived;
}

static comm_result_t report_fault(struct verbs_link *link, uint64_t offered) {
    if (!link->peer_left) check_peer_left(link);
    if (!link->peer_left && *link->port_fault)
        return error_set(COMM_ERROR_TIMEOUT, "%s", link->port_fault);
    if (!link->peer_left)
        return error_set(COMM_ERROR_TIMEOUT, "%s port %d reports \"%s\"", link->port.device->name,
                         link->port.number, verbs.wc_status_str(link->fault));
    if (link->ring->sending && link->finished < offered)
        return error_set(COMM_ERROR_REMOTE, "it closed before receiving everything");
    return COMM_SUCCESS;
}

static comm_result_t post_work(struct verbs_link *link, uint64_t offered) {
    if (link->ring->sending) {
        while (link->posted < offered && link->posted < link->credit) COMM_TRY(post_slot(link));
    } else if (offered > link->credit && link->credits_in_flight < link->ring->depth) {
        return post_credit(link, offered);
    }
    return COMM_SUCCESS;
}

/* A sender that waits for credit has nothing in flight that could fail. */
static bool is_starved(const struct verbs_link *link, uint64_t offered) {
    return link->ring->sending && link->finished == link->credit && link->credit < offered;
}

/* An end that has left repeats no lost acknowledgement, and the watchdog would give up on it long
 * before the retries run out. */
static bool lacks_acknowledgement(const struct verbs_link *link, int64_t now_ms) {
    return link->ring->sending && link->posted > link->finished && link->silent_since_ms &&
           now_ms >= link->silent_since_ms + UNACKNOWLEDGED_MS;
}

comm_result_t verbs_link_progress(void *opaque, uint64_t offered, uint64_t *done) {
    struct verbs_link *link = opaque;
    link->offered = offered;
    if (link->is_halted) {
        *done = link->finished;
        return COMM_SUCCESS;
    }
    /* The clock is read before the poll, since the process may be stopped at any point. */
    int64_t now_ms = system_now_ms();
    bool overdue = is_overdue(link, now_ms);
    watch_port(link, now_ms);
    COMM_TRY(verbs_link_poll_completions(link));
    if (overdue && link->silent_since_ms && link->fault == IBV_WC_SUCCESS)
        link->fault = IBV_WC_RESP_TIMEOUT_ERR;
    if (is_starved(link, offered) || lacks_acknowledgement(link, now_ms)) check_peer_left(link);
    if (link->fault == IBV_WC_SUCCESS && !link->peer_left)
        COMM_TRY(post_work(link, offered));
    else if (link->finished == *done) /* Slots from before a fault are delivered first. */
        COMM_TRY(report_fault(link, offered));
    if (link->flush_pair.queues && link->flushing == link->finished &&
        link->arrived > link->flushing)
        COMM_TRY(post_flush(link));
    *done = link->finished;
    return COMM_SUCCESS;
}

comm_result_t verbs_link_probe(struct verbs_link *link) {
    int64_t now_ms = system_now_ms();
    if (link->probe_ms < 0) {
        link->probe_ms = now_ms;
        link->credits_in_flight++;
        COMM_TRY(
            post_send(link, &link->flows[0],
                      &(struct ibv_send_wr){.wr_id = request_id(PURPOSE_CREDIT, 0),
                                            .opcode = IBV_WR_RDMA_WRITE,
                                            .send_flags = IBV_SEND_SIGNALED,
                                            .wr.rdma = {link->peer.slots, link->peer.slots_key}}));
    }
    COMM_TRY(verbs_link_poll_completions(link));
    if (link->credits_in_flight == 0) return COMM_SUCCESS;
    if (link->fault == IBV_WC_SUCCESS && now_ms < link->probe_ms + PROBE_MS)
        return COMM_IN_PROGRESS;
    return error_set(COMM_ERROR_REMOTE,
                     "%s port %d gets no answer. Check the fabric, and that COMM_IB_HCA names "
                     "devices that reach each other",
                     link->port.device->name, link->port.number);
}
