/* A link of the verbs transport: one or a few flows, each a reliable-connected queue pair.
 *
 * The sender writes a slot's payload straight into the receiver's ring, then its descriptor with
 * an immediate, whose completion tells the receiver that both are there. The receiver returns
 * credit in the immediate of an empty send. Neither can be more than a ring ahead of the other,
 * which bounds every queue. Slots take the flows in turn, and credit takes the first. */
#ifndef COMM_TRANSPORT_NET_VERBS_LINK_H
#define COMM_TRANSPORT_NET_VERBS_LINK_H

#include "comm_transport.h"
#include "transport/net/verbs/instance.h"

enum { MAX_FLOWS = 4 };

struct verbs_address {
    struct verbs_endpoint flows[MAX_FLOWS];
    uint64_t payload, slots, credit;
    uint32_t payload_key, slots_key, flow_count;
};

struct verbs_link {
    struct verbs_instance *context;
    const comm_transport_ring_t *ring;
    struct verbs_port port; /* with a hold of its own on the device */
    struct ibv_cq *completions;
    struct verbs_pair flows[MAX_FLOWS];
    uint32_t flow_count;
    struct verbs_pair flush_pair; /* connected to itself, at the receiving end of GPU memory */
    struct ibv_mr *payload_region, *slots_region;
    comm_transport_slot_t *slots; /* in pages of their own, and a spare for a flush to read into */
    struct verbs_address peer;

    uint32_t connected, tries, most_tries; /* the flows, and then the flush pair */
    int64_t next_try_ms;

    uint64_t completed[MAX_FLOWS]; /* slots of each flow */
    uint64_t credit; /* slots below it are free at the receiver, as the sender has been told */
    uint64_t offered;
    uint64_t posted;   /* sender: slots given to the device */
    uint64_t arrived;  /* receiver: slots whose completion has come, with all before them */
    uint64_t flushing; /* receiver: slots covered by the latest flush */
    uint64_t finished;
    uint32_t credits_in_flight;
    int64_t silent_since_ms;  /* zero unless a request is in flight and nothing has come since */
    enum ibv_wc_status fault; /* the first */
    char port_fault[128];     /* what has become of the port, if that is the cause */
    bool peer_left, is_established, is_halted;

    uint64_t first,
        examined;     /* the slot that these queue pairs began with, and `finished` of late */
    int64_t probe_ms; /* -1 while a probe is yet to be sent, else zero or when it was */
};

static inline uint64_t payload_address(const struct verbs_link *link) {
    return link->ring->payload_dma_buf >= 0 ? 0 : (uintptr_t)link->ring->payload;
}

comm_result_t verbs_link_post_receive(const struct verbs_link *link, uint32_t flow);
comm_result_t verbs_link_poll_completions(struct verbs_link *link);
comm_result_t verbs_link_progress(void *opaque, uint64_t offered, uint64_t *done);

/* An empty write shows whether the two NICs reach each other, sooner than a slot would. */
comm_result_t verbs_link_probe(struct verbs_link *link);

#endif
