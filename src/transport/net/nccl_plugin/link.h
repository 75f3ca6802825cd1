/* One end of a link over an NCCL plug-in: how it connects, runs and closes.
 *
 * A connection cannot simply be closed. A finished send may still be lost, a receive cannot be
 * cancelled, and aws-ofi-nccl answers a close with requests in flight by breaking the
 * communicator's other connections too. So the ends agree to close, by control messages on the
 * link's socket:
 *
 *   1. The end that closes says how many slots it has begun, and the other answers likewise.
 *   2. Both work up to the greater number: the receiver takes all that was sent, and the sender
 *      fills the remaining receives with empty messages.
 *   3. Each says when it has nothing in flight, and may close once both have.
 *
 * No function here waits for the other end, and calls on one link must not overlap. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_LINK_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_LINK_H

#include "transport/net/nccl_plugin/setup_thread.h"
#include "transport/net/nccl_plugin/stream.h"

/* What the two ends exchange to connect. It is sent as plain bytes. */
struct nccl_address {
    _Alignas(16) char handle[NCCL_NET_HANDLE_BYTES]; /* The receiving end's `listen` writes it. */
    uint32_t payload_only;
};

enum nccl_control {
    NCCL_CONTROL_CONNECTING, /* The sender has called `connect`, so the receiver may call `accept`.
                              */
    NCCL_CONTROL_CLOSE,      /* This is step 1 above, and carries the number of slots. */
    NCCL_CONTROL_DRAINED,    /* This is step 3. */
    NCCL_CONTROL_KINDS
};

struct nccl_link {
    struct nccl_stream stream; /* The caller sets its plug-in, device, ring and `flushes`. */
    struct setup_thread *setup_thread; /* The caller sets it before nccl_link_open. */
    struct nccl_address peer;          /* The caller sets it before nccl_link_establish. */
    bool closing;                      /* The caller sets it when this end is to be closed. */
    bool peer_gone; /* The other end has closed the socket. The caller only reads it. */

    /* The rest is private. */
    void *listener;
    bool established;
    bool sent[NCCL_CONTROL_KINDS], received[NCCL_CONTROL_KINDS];
    uint64_t offered, finished;     /* These count slots, as `progress` does. */
    uint64_t own_slots, peer_slots; /* These are the numbers in the two ends' CLOSE messages. */
    uint64_t control;               /* This is the control message that is being received. */
    size_t control_bytes;           /* This much of it has arrived. */
    comm_result_t fault;            /* This is the first error, which `fault_text` describes. */
    int64_t fault_ms, gone_ms;      /* `fault` and `peer_gone` were set at these times. */
    char fault_text[ERROR_MESSAGE_BYTES / 2];
};

/* Close the link whatever the result. */
comm_result_t nccl_link_open(struct nccl_link *link, struct nccl_address *address);
void nccl_link_close(struct nccl_link *link);

/* These two behave as comm_transport_t describes. */
comm_result_t nccl_link_establish(struct nccl_link *link);
comm_result_t nccl_link_progress(struct nccl_link *link, uint64_t offered, uint64_t *done);

/* Reads the socket, and progresses the handshake if either end is closing. Returns true for as long
 * as that lasts. */
bool nccl_link_progress_close(struct nccl_link *link);

/* Whether this end has called slots finished that may not have arrived. */
static inline bool nccl_link_has_unacknowledged(const struct nccl_link *link) {
    return link->finished > 0 && !link->received[NCCL_CONTROL_DRAINED];
}

#endif
