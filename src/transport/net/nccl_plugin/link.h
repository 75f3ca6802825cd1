/* One end of a link over an NCCL plug-in: how it connects, runs, and parts from the other end.
 *
 * A connection cannot simply be closed. A finished send may still be lost, a receive cannot be
 * cancelled, and aws-ofi-nccl answers a close with requests in flight by breaking the connections
 * of other communicators too. So the ends part by notes on the link's socket:
 *
 *   1. The end that leaves says how many slots it has begun, and the other answers likewise.
 *   2. Both work up to the greater number: the receiver takes all that was sent, and the sender
 *      fills the remaining receives with blanks.
 *   3. Each says when it has nothing in flight, and may close once both have.
 *
 * No function here blocks, and calls on one link must not overlap. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_LINK_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_LINK_H

#include "transport/net/nccl_plugin/stream.h"

/* It crosses the network as it is. */
struct nccl_address {
    _Alignas(16) char handle[NCCL_NET_HANDLE_BYTES]; /* the receiving end's */
    uint32_t payload_only;
};

enum nccl_note { NCCL_NOTE_DIALLED, NCCL_NOTE_PARTING, NCCL_NOTE_CLEAR, NCCL_NOTE_KINDS };

struct nccl_link {
    struct nccl_stream stream; /* the caller sets its plug-in, device, ring and `flushes` */
    struct nccl_address peer;  /* the caller sets it before nccl_link_establish */
    bool leaving;              /* the caller sets it when this end is to be closed */

    /* The rest is private. */
    void *listener;
    bool established, peer_gone;
    bool said[NCCL_NOTE_KINDS], heard[NCCL_NOTE_KINDS];
    uint64_t offered, finished, own_slots, peer_slots;
    uint64_t note;
    size_t note_bytes;
    comm_result_t fault;
    int64_t fault_ms, gone_ms;
    char fault_text[ERROR_MESSAGE_BYTES / 2];
};

/* Close the link whatever the result. */
comm_result_t nccl_link_open(struct nccl_link *link, struct nccl_address *address);
void nccl_link_close(struct nccl_link *link);

/* As in comm_transport_t. */
comm_result_t nccl_link_establish(struct nccl_link *link);
comm_result_t nccl_link_progress(struct nccl_link *link, uint64_t offered, uint64_t *done);

/* Reads the socket, and works on the parting if either end is leaving. True while that lasts. */
bool nccl_link_attend(struct nccl_link *link);

/* Whether this end has called slots finished that may not have arrived. */
static inline bool nccl_link_owes_slots(const struct nccl_link *link) {
    return link->finished > 0 && !link->heard[NCCL_NOTE_CLEAR];
}

#endif
