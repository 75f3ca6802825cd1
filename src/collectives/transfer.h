/* A send or a receive. It is partitioned into pieces like one chunk of a collective, and runs over
 * links of its own. Shared with kernels. */
#ifndef COMM_COLLECTIVES_TRANSFER_H
#define COMM_COLLECTIVES_TRANSFER_H

#include "base/signature.h"

/* At least SMALL_SENDS sends to a peer, of up to SMALL_SEND_BYTES, end before they are received. */
enum { SMALL_SENDS = 8, SMALL_SEND_BYTES = 4096 };

/* This many sends of a group, and as many receives, are sure to progress together. */
enum { MAX_TRANSFERS = 32 };

struct transfer {
    const char *input; /* of a send */
    char *output;      /* of a receive, or of a send to the own rank */
    uint64_t bytes;
    uint32_t piece_bytes;
    int32_t peer;
    /* The index of a transfer in the same list that must move each byte of the buffer before this
     * one does, or -1. */
    int32_t after;
    uint16_t channels;
    bool sending;
    /* This many of the first channels have slots too small for its pieces. Each of them carries an
     * empty piece, so that a peer's transfer of another size meets it and reports a mismatch. */
    uint8_t leading;
};

/* A failure leaves a copy onto itself alone, since that buffer already holds its right result. */
PORTABLE bool transfer_is_poisoned(const struct transfer *transfer) {
    return transfer->output && transfer->output != transfer->input;
}

/* The number of channels that take its pieces in turn. */
PORTABLE uint32_t transfer_width(const struct transfer *transfer) {
    return transfer->channels - transfer->leading;
}

PORTABLE uint64_t transfer_first_start(const struct transfer *transfer, int channel) {
    if (channel < transfer->leading) return transfer->bytes;
    return (uint64_t)(channel - transfer->leading) * transfer->piece_bytes;
}

/* An empty transfer still takes one slot, so that it pairs with its other half. */
PORTABLE bool transfer_has_piece(const struct transfer *transfer, uint64_t start) {
    return start < transfer->bytes || start == 0;
}

PORTABLE uint64_t transfer_signature(const struct transfer *transfer) {
    return signature_pack(transfer->bytes, KIND_TRANSFER, 0, 0);
}

#endif
