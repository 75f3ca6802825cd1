#include "transport/net/nccl_plugin/stream.h"

#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

/* The messages of a slot, in their order. Each is also its message's tag. */
enum part { PART_PAYLOAD, PART_DESCRIPTOR };

static size_t descriptors_bytes(const struct nccl_stream *stream) {
    return roundup(stream->ring->depth * sizeof *stream->descriptors, (size_t)getpagesize());
}

static bool is_grouped(const struct nccl_stream *stream) {
    return !stream->ring->sending && !stream->payload_only && stream->device->group > 1;
}

static comm_result_t add_region(struct nccl_stream *stream, void *data, size_t bytes, bool on_gpu,
                                int dma_buf) {
    COMM_TRY(nccl_plugin_register(stream->plugin, stream->connection, data, bytes, on_gpu, dma_buf,
                                  &stream->regions[stream->region_count]));
    stream->region_count++;
    return COMM_SUCCESS;
}

comm_result_t nccl_stream_open(struct nccl_stream *stream) {
    const comm_transport_ring_t *ring = stream->ring;
    stream->shift = !stream->payload_only && !is_grouped(stream);
    stream->max_in_flight = stream->plugin->version > 6 ? NCCL_NET_REQUESTS : NCCL_NET_REQUESTS_V6;
    stream->max_in_flight -= stream->flushes;
    COMM_TRY(add_region(stream, ring->payload, (size_t)ring->depth * ring->slot_bytes,
                        ring->payload_on_gpu,
                        stream->device->takes_dma_buf ? ring->payload_dma_buf : -1));
    if (stream->payload_only) return COMM_SUCCESS;
    void *pages = mmap(NULL, descriptors_bytes(stream), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return error_from_errno("cannot map a page");
    stream->descriptors = pages;
    return add_region(stream, pages, descriptors_bytes(stream), false, -1);
}

void nccl_stream_close(struct nccl_stream *stream) {
    const struct nccl_net_table *table = &stream->plugin->table;
    while (stream->region_count > 0)
        table->deregister(stream->connection, stream->regions[--stream->region_count]);
    if (stream->connection)
        (stream->ring->sending ? table->close_sender : table->close_receiver)(stream->connection);
    if (stream->descriptors) munmap(stream->descriptors, descriptors_bytes(stream));
}

/* Gives the whole buffer for one part of the slot at `index`. */
static struct nccl_buffer buffer_of(const struct nccl_stream *stream, size_t index,
                                    enum part part) {
    const comm_transport_ring_t *ring = stream->ring;
    if (part == PART_DESCRIPTOR)
        return (struct nccl_buffer){&stream->descriptors[index], stream->regions[part],
                                    sizeof *stream->descriptors, part};
    return (struct nccl_buffer){ring->payload + index * ring->slot_bytes, stream->regions[part],
                                (int)ring->slot_bytes, part};
}

static comm_result_t post_next(struct nccl_stream *stream, void **request) {
    const comm_transport_ring_t *ring = stream->ring;
    uint64_t slot = stream->posted >> stream->shift;
    size_t index = slot % ring->depth;
    enum part part = stream->posted & stream->shift;
    struct nccl_buffer buffers[2] = {buffer_of(stream, index, part)};
    if (!ring->sending) {
        int count = 1;
        if (is_grouped(stream)) buffers[count++] = buffer_of(stream, index, PART_DESCRIPTOR);
        return nccl_plugin_receive(stream->plugin, stream->connection, buffers, count, request);
    }
    if (slot >= stream->first_padding)
        buffers->bytes = 0;
    else if (part == PART_PAYLOAD)
        buffers->bytes = (int)ring->slots[index].bytes;
    else
        stream->descriptors[index] = ring->slots[index];
    return nccl_plugin_send(stream->plugin, stream->connection, buffers, request);
}

comm_result_t nccl_stream_advance(struct nccl_stream *stream, uint64_t limit) {
    uint64_t end = MIN(limit << stream->shift, stream->completed + stream->max_in_flight);
    for (; stream->posted < end; stream->posted++) {
        void **request = &stream->requests[stream->posted % NCCL_NET_REQUESTS];
        COMM_TRY(post_next(stream, request));
        if (!*request) break;
    }
    /* Only the oldest request is tested. Some plug-ins insist on that, and it makes an idle link
     * cost one call. */
    for (int done = 1; done && stream->completed < stream->posted; stream->completed += !!done)
        COMM_TRY(nccl_plugin_test(stream->plugin,
                                  stream->requests[stream->completed % NCCL_NET_REQUESTS], &done));
    return COMM_SUCCESS;
}

/* Takes in the slots that have arrived, until as many need a flush as one call may name. */
static comm_result_t take_arrivals(struct nccl_stream *stream, uint64_t arrived) {
    const comm_transport_ring_t *ring = stream->ring;
    struct nccl_buffer unflushed[NCCL_MAX_GROUP];
    int count = 0;
    for (; stream->flushing < arrived && count < stream->device->group; stream->flushing++) {
        size_t index = stream->flushing % ring->depth;
        unflushed[count] = buffer_of(stream, index, PART_PAYLOAD);
        if (!stream->payload_only) {
            ring->slots[index] = stream->descriptors[index];
            if (ring->slots[index].bytes > ring->slot_bytes)
                return error_set(COMM_ERROR_REMOTE, "a slot is longer than the %u bytes agreed",
                                 ring->slot_bytes);
            unflushed[count].bytes = (int)ring->slots[index].bytes;
        }
        count += stream->flushes && unflushed[count].bytes > 0;
    }
    if (count == 0) return COMM_SUCCESS;
    return nccl_plugin_flush(stream->plugin, stream->connection, unflushed, count, &stream->flush);
}

comm_result_t nccl_stream_await_flush(struct nccl_stream *stream, bool *idle) {
    int done = 1;
    if (stream->flush) COMM_TRY(nccl_plugin_test(stream->plugin, stream->flush, &done));
    if (done) stream->flush = NULL;
    *idle = done;
    return COMM_SUCCESS;
}

comm_result_t nccl_stream_deliver(struct nccl_stream *stream) {
    uint64_t arrived = MIN(nccl_stream_complete(stream), stream->first_padding);
    for (bool idle = true; idle && stream->delivered < arrived;) {
        if (stream->flushing == stream->delivered) COMM_TRY(take_arrivals(stream, arrived));
        COMM_TRY(nccl_stream_await_flush(stream, &idle));
        if (idle) stream->delivered = stream->flushing;
    }
    return COMM_SUCCESS;
}
