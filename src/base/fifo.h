/* The memory of a link: a ring of slots from one rank to another. Shared with kernels.
 *
 * Each end counts the slots it has handled, for ever. The sender publishes slot s by writing its
 * header, which lives at the receiver; the receiver returns it by raising the credit, which lives
 * at the sender. So each side polls its own memory, and every word has one writer. */
#ifndef COMM_BASE_FIFO_H
#define COMM_BASE_FIFO_H

#include "base/journal.h"
#include <stddef.h>

enum {
    FIFO_HEADERS = 16,     /* Every link has this many headers, and at most this many slots. */
    FIFO_LINE_BYTES = 128, /* Words with different writers or readers stay this far apart. */
    FIFO_MAX_SLOT_BYTES = 1 << 21,
    FIFO_SEQUENCE_BITS = 20,
    FIFO_TAG_BITS = 13,
    FIFO_OFFER_LINES = 5,
};

/* Only 8-byte stores are atomic between devices, so each word carries the lap of the ring in its
 * top four bits, and the header has arrived when both do. */
struct __attribute__((aligned(16))) fifo_header {
    uint64_t signature; /* lap:4, signature_pack:60 */
    uint64_t envelope;  /* lap:4, payload bytes:22, sequence:20, root:18 */
};

/* The words that both protocols poll. For a mapped link, the credit here belongs to the link in the
 * opposite direction. For a network link, it is this link's own. */
struct fifo_control {
    uint64_t credit __attribute__((aligned(FIFO_LINE_BYTES)));
    /* These serve the handshake of zero_copy.h. They take no slot, and so need no credit. */
    uint64_t done_flag, offer[FIFO_OFFER_LINES][2];
    struct {
        struct fifo_header header
            __attribute__((aligned(32))); /* A GPU writes sectors of 32 bytes. */
    } slots[FIFO_HEADERS] __attribute__((aligned(FIFO_LINE_BYTES)));
};

/* All sizes are powers of two, and equal at both ends. A link that does not exist has
 * depth zero. */
struct fifo_size {
    uint32_t depth;      /* the number of slots */
    uint32_t slot_bytes; /* the payload of a slot in the bandwidth protocol */
    /* The payload of a slot in the latency protocol, whose lines take twice as much memory. It is
     * zero for a network link, which carries lines in its ordinary slots. */
    uint32_t line_bytes;
};

/* One end of a link, as its user addresses it. Zeroed memory is an empty link. */
struct fifo_end {
    struct fifo_control *control; /* the headers; the latency protocol's lines follow them */
    char *payload;                /* the slots */
    uint64_t *credit;             /* how many slots the receiver is done with */
};

/* The distance between slots. Between GPUs on an RDMA network, slots are labelled: a copy of the
 * header lies FIFO_LINE_BYTES before the payload and travels with it. Where the header itself would
 * need a second message, the one in fifo_control then carries only the lap. */
PORTABLE uint32_t fifo_stride(uint32_t slot_bytes, bool labelled) {
    return slot_bytes + (labelled ? FIFO_LINE_BYTES : 0);
}

/* Short messages of the latency protocol have a class from 1 up; see kernels/network_lines.cuh. */
enum { FIFO_LINE_CLASSES = 3 };
PORTABLE uint32_t fifo_line_class_bytes(int line_class) { return 512U << 2 * line_class; }

PORTABLE uint64_t fifo_lap(uint64_t slot) { return (slot / FIFO_HEADERS + 1) << 60; }

PORTABLE struct fifo_header *fifo_header_at(struct fifo_control *control, uint64_t slot) {
    return &control->slots[slot % FIFO_HEADERS].header;
}

PORTABLE bool fifo_has_arrived(struct fifo_header header, uint64_t slot) {
    return ((header.signature ^ fifo_lap(slot)) | (header.envelope ^ fifo_lap(slot))) >> 60 == 0;
}

PORTABLE bool fifo_has_room(uint64_t credit, uint64_t slot, uint32_t depth) {
    return slot < credit + depth;
}

/* A stamp is the part of the header that all slots of one operation share. fifo_seal adds the lap
 * and the length, and fifo_unseal removes them. */
PORTABLE struct fifo_header fifo_stamp(uint64_t signature, int root, uint64_t sequence) {
    struct fifo_header stamp = {signature,
                                sequence % (1 << FIFO_SEQUENCE_BITS) << RANK_BITS | (uint64_t)root};
    return stamp;
}

/* A merged call's tag changes the top of its sequence number. So ranks that group their calls
 * differently, and would partition them differently, find a mismatch. */
PORTABLE struct fifo_header fifo_add_tag(struct fifo_header stamp, uint64_t tag) {
    stamp.envelope ^= tag << (RANK_BITS + FIFO_SEQUENCE_BITS - FIFO_TAG_BITS);
    return stamp;
}

PORTABLE struct fifo_header fifo_seal(struct fifo_header stamp, uint64_t slot, uint32_t bytes) {
    struct fifo_header header = {stamp.signature | fifo_lap(slot),
                                 stamp.envelope | fifo_lap(slot) | (uint64_t)bytes << 38};
    return header;
}

PORTABLE uint32_t fifo_payload_bytes(struct fifo_header header) {
    return (uint32_t)(header.envelope << 4 >> 42);
}

PORTABLE struct fifo_header fifo_unseal(struct fifo_header header) {
    struct fifo_header stamp = {header.signature << 4 >> 4, header.envelope << 26 >> 26};
    return stamp;
}

PORTABLE bool fifo_matches(struct fifo_header header, struct fifo_header stamp) {
    struct fifo_header theirs = fifo_unseal(header);
    return theirs.signature == stamp.signature && theirs.envelope == stamp.envelope;
}

PORTABLE struct journal_entry fifo_journal_entry(struct fifo_header stamp) {
    return journal_pack_entry(stamp.signature, (int)(stamp.envelope % MAX_RANKS),
                              stamp.envelope >> RANK_BITS);
}

#ifndef __cplusplus
/* On the host, the payload may be read once its header has arrived. */
static inline struct fifo_header fifo_load_header(struct fifo_control *control, uint64_t slot) {
    struct fifo_header *at = fifo_header_at(control, slot);
    return (struct fifo_header){__atomic_load_n(&at->signature, __ATOMIC_ACQUIRE),
                                __atomic_load_n(&at->envelope, __ATOMIC_ACQUIRE)};
}

static inline void fifo_store_header(struct fifo_control *control, uint64_t slot,
                                     struct fifo_header header) {
    struct fifo_header *at = fifo_header_at(control, slot);
    __atomic_store_n(&at->signature, header.signature, __ATOMIC_RELEASE);
    __atomic_store_n(&at->envelope, header.envelope, __ATOMIC_RELEASE);
}
#endif

#endif
