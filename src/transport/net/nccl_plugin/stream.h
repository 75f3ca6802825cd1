/* Moves a ring's slots over one connection of an NCCL plug-in.
 *
 * A slot is a message with its payload, straight from ring to ring, and then one with its
 * descriptor: the processor can neither put a descriptor into GPU memory nor read it there. The
 * payload goes first, so that sending the descriptor adds little time. One receive takes both where
 * the device groups receives, and a ring that is `payload_only` has no second message. Receives
 * are posted as soon as their slots are free, so they are also the credit. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_STREAM_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_STREAM_H

#include "comm_transport.h"
#include "transport/net/nccl_plugin/plugin.h"

struct nccl_stream {
    /* The caller sets these before nccl_stream_open. */
    const struct nccl_plugin *plugin;
    const struct nccl_device *device;
    const comm_transport_ring_t *ring;
    void *connection;
    bool payload_only;
    bool flushes; /* The GPU may not see what has been received until it is flushed. */

    /* Slots from this number on are padding: empty messages that only use up posted receives. */
    uint64_t first_padding;

    /* The rest is private. */
    unsigned shift;             /* A slot takes 1 << shift requests at this end. */
    unsigned max_in_flight;     /* At most this many sends or receives are posted at once. */
    uint64_t posted, completed; /* These count requests. */
    uint64_t delivered;         /* This many slots have been given to the ring. */
    uint64_t flushing;          /* The request `flush` covers the slots below this number. */
    void *flush, *requests[NCCL_NET_REQUESTS];
    comm_transport_slot_t *descriptors; /* They have pages of their own, to be registered. */
    void *regions[2]; /* These are the registrations of the payload and of the descriptors. */
    int region_count;
};

/* Registers the memory. Close the stream whatever the result. */
comm_result_t nccl_stream_open(struct nccl_stream *stream);

/* Also closes the connection, if there is one. */
void nccl_stream_close(struct nccl_stream *stream);

/* Posts the slots below `limit` as far as the plug-in takes them, and collects completions. */
comm_result_t nccl_stream_advance(struct nccl_stream *stream, uint64_t limit);

/* At the receiving end, this gives the ring what has arrived, and raises `delivered`. */
comm_result_t nccl_stream_deliver(struct nccl_stream *stream);

/* These count the slots of which the plug-in has been given any part, and those that it has
 * completed. */
static inline uint64_t nccl_stream_begun(const struct nccl_stream *stream) {
    return (stream->posted + stream->shift) >> stream->shift;
}
static inline uint64_t nccl_stream_complete(const struct nccl_stream *stream) {
    return stream->completed >> stream->shift;
}

/* Sets `*idle` if no flush is in flight, and starts none. */
comm_result_t nccl_stream_await_flush(struct nccl_stream *stream, bool *idle);

#endif
