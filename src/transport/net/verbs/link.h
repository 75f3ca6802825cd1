/* Moves the slots of a verbs link over one or a few flows, each a reliable-connected queue pair.
 *
 * The sender writes a slot's payload straight into the receiver's ring, then its descriptor with
 * an immediate, whose completion tells the receiver that both are there. The receiver returns
 * credit in the immediate of an empty send. Neither can be more than a ring ahead of the other,
 * which bounds every queue. Slots take the flows in turn, and credit takes the first. */
#ifndef COMM_TRANSPORT_NET_VERBS_LINK_H
#define COMM_TRANSPORT_NET_VERBS_LINK_H

#include "comm_transport.h"
#include "transport/net/verbs/instance.h"
#include "transport/net/verbs/queue_pair.h"

enum { VERBS_MAX_FLOWS = 4 };

/* What the two ends exchange to connect: the queue pairs, and where to write into the ring. */
struct verbs_address {
    struct verbs_endpoint flows[VERBS_MAX_FLOWS];
    uint64_t payload, slots, credit;
    uint32_t payload_key, slots_key, flow_count;
};

struct verbs_link {
    struct verbs_instance *instance;
    const comm_transport_ring_t *ring;
    struct verbs_port port; /* The link holds a reference of its own to the port's device. */
    struct ibv_cq *completions;
    struct verbs_pair flows[VERBS_MAX_FLOWS];
    uint32_t flow_count;
    /* A receiver that must flush connects this pair to itself, and flushes by reading over it. */
    struct verbs_pair flush_pair;
    struct ibv_mr *payload_region, *slots_region;
    /* The descriptors have pages of their own, with a spare one at the end for a flush to read
     * into. */
    comm_transport_slot_t *slots;
    struct verbs_address peer;

    uint32_t connected;         /* This many pairs are connected: the flows, then the flush pair. */
    uint32_t tries, most_tries; /* These count and limit the tries to connect the next pair. */
    int64_t next_try_ms;

    /* These count slots from the link's start, over all of its connections. */
    uint64_t completed[VERBS_MAX_FLOWS]; /* Each flow has completed this many of its own slots. */
    uint64_t credit;   /* The sender has been told that the slots below this one are free. */
    uint64_t offered;  /* This is the latest argument of `progress`. */
    uint64_t posted;   /* A sender has given this many to the device. */
    uint64_t arrived;  /* A receiver has the completions of all slots below this one. */
    uint64_t flushing; /* A receiver's latest flush covers the slots below this one. */
    uint64_t finished; /* This is what `progress` reports as done. */
    uint64_t first;    /* The present queue pairs began with this slot. */
    uint64_t checked;  /* This was `finished` at the last health check. */

    uint32_t credits_in_flight;
    int64_t silent_since_ms; /* Requests have had no answer since this time, unless it is zero. */
    int64_t probe_ms; /* The probe was sent at this time. It is -1 before, and zero without one. */
    enum ibv_wc_status fault; /* This is the first error that a completion has shown. */
    char port_fault[128];     /* This says what has become of the port, if that is the cause. */
    bool peer_left;           /* The other end has been destroyed in order. */
    bool is_established, is_halted;
};

/* A dma-buf is registered at the address zero. */
static inline uint64_t verbs_link_payload_address(const struct verbs_link *link) {
    return link->ring->payload_dma_buf >= 0 ? 0 : (uintptr_t)link->ring->payload;
}

comm_result_t verbs_link_post_receive(const struct verbs_link *link, uint32_t flow);
comm_result_t verbs_link_poll_completions(struct verbs_link *link);
comm_result_t verbs_link_progress(void *opaque, uint64_t offered, uint64_t *done);

/* After a failover, this sends an empty write, which shows whether the two NICs reach each other,
 * sooner than a slot would. */
comm_result_t verbs_link_probe(struct verbs_link *link);

#endif
