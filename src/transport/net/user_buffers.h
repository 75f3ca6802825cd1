/* Lets parts of a caller's buffers take the place of the payloads of a link's slots, which saves
 * the host engine a copy at each end. A transport that copies with the processor needs only the
 * address. */
#ifndef COMM_TRANSPORT_NET_USER_BUFFERS_H
#define COMM_TRANSPORT_NET_USER_BUFFERS_H

#include "base/fifo.h"
#include <stdatomic.h>

/* The caller's memory for one slot. It is used only if the payload has exactly this length. */
struct user_buffer {
    char *at; /* With NULL the slot's own payload is used. */
    uint32_t bytes;
};

/* The engine writes an entry for every slot, at that slot's index in the ring: a sender before it
 * publishes the slot, and a receiver before it asks for it. */
struct user_buffers {
    struct user_buffer slots[FIFO_HEADERS];
    _Atomic uint64_t
        asked; /* The engine has asked for this many slots, and no more are received. */
};

/* Gives the address of a payload of `bytes`, for the slot at `index`. `buffers` may be NULL. */
static inline char *user_buffers_payload(const struct user_buffers *buffers, size_t index,
                                         uint64_t bytes, char *own_payload) {
    const struct user_buffer *buffer = buffers ? &buffers->slots[index] : NULL;
    return buffer && buffer->at && buffer->bytes == bytes ? buffer->at : own_payload;
}

#endif
