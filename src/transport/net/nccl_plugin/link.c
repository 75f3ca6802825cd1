#include "transport/net/nccl_plugin/link.h"

#include "base/system.h"
#include <errno.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/socket.h>

/* A control message is a count of slots, with its kind in the low bits. */
enum { CONTROL_KIND_BITS = 2 };

/* When the other end's process ends, the plug-in and the socket may tell of it this far apart. */
enum { SETTLE_MS = 200 };

static bool is_sending(const struct nccl_link *link) { return link->stream.ring->sending; }

/* Records an error, and returns whether there was none. The first fault stays, whichever thread
 * found it, and nothing more is posted after it. */
static bool succeeds(struct nccl_link *link, comm_result_t result) {
    if (result != COMM_SUCCESS && link->fault == COMM_SUCCESS) {
        link->fault = result;
        link->fault_ms = system_now_ms();
        snprintf(link->fault_text, sizeof link->fault_text, "%s", error_message());
    }
    return result == COMM_SUCCESS;
}

static comm_result_t report_fault(const struct nccl_link *link) {
    return error_set(link->fault, "%s", link->fault_text);
}

/* Gives the number of slots at which both ends stop, as far as this one knows. */
static uint64_t last_slots(const struct nccl_link *link) {
    return MAX(link->own_slots, link->peer_slots);
}

/* A receiver that stays open must not write past what it was offered. One that is closing may,
 * since nobody reads its ring any more. */
static uint64_t slot_limit(const struct nccl_link *link) {
    if (!link->sent[NCCL_CONTROL_CLOSE]) return link->offered;
    if (is_sending(link) || link->closing) return last_slots(link);
    return MIN(link->offered, last_slots(link));
}

/* ---- Control messages ---- */

/* A link's few messages always fit the socket. If that is broken, the next read finds out. */
static void send_control(struct nccl_link *link, enum nccl_control kind, uint64_t slots) {
    uint64_t control = slots << CONTROL_KIND_BITS | kind;
    if (!link->sent[kind]) send(link->stream.ring->socket, &control, sizeof control, MSG_NOSIGNAL);
    link->sent[kind] = true;
}

static void handle_control(struct nccl_link *link) {
    unsigned kind = link->control % (1 << CONTROL_KIND_BITS);
    if (kind == NCCL_CONTROL_CLOSE) link->peer_slots = link->control >> CONTROL_KIND_BITS;
    if (kind < NCCL_CONTROL_KINDS) link->received[kind] = true;
    link->control_bytes = 0;
}

static void receive_controls(struct nccl_link *link) {
    while (!link->peer_gone) {
        ssize_t bytes =
            recv(link->stream.ring->socket, (char *)&link->control + link->control_bytes,
                 sizeof link->control - link->control_bytes, 0);
        if (bytes > 0) {
            link->control_bytes += bytes;
            if (link->control_bytes == sizeof link->control) handle_control(link);
        } else if (bytes == 0 || errno == ECONNRESET) {
            link->peer_gone = true;
            link->gone_ms = system_now_ms();
        } else if (errno != EINTR) {
            if (errno == EAGAIN) return;
            error_format_errno("cannot reach it");
            succeeds(link, COMM_ERROR_REMOTE);
            return;
        }
    }
}

/* ---- Connecting ---- */

static int device_index(const struct nccl_stream *stream) {
    return (int)(stream->device - stream->plugin->devices);
}

/* The next two functions run on the setup thread. */
struct listen_call {
    struct nccl_link *link;
    void *handle;
};

static comm_result_t call_listen(void *argument) {
    const struct listen_call *call = argument;
    const struct nccl_stream *stream = &call->link->stream;
    return nccl_plugin_listen(stream->plugin, device_index(stream), call->handle,
                              &call->link->listener);
}

static comm_result_t call_connect_or_accept(void *argument) {
    struct nccl_link *link = argument;
    struct nccl_stream *stream = &link->stream;
    if (!is_sending(link))
        return nccl_plugin_accept(stream->plugin, link->listener, &stream->connection);
    return nccl_plugin_connect(stream->plugin, device_index(stream), link->peer.handle,
                               &stream->connection);
}

comm_result_t nccl_link_open(struct nccl_link *link, struct nccl_address *address) {
    struct nccl_stream *stream = &link->stream;
    const comm_transport_ring_t *ring = stream->ring;
    const struct nccl_device *device = stream->device;
    stream->first_padding = UINT64_MAX;
    if (ring->slot_bytes > device->most_message_bytes)
        return error_set(COMM_ERROR_SYSTEM, "%s takes messages of %zu bytes, and a slot has %u",
                         device->name, device->most_message_bytes, ring->slot_bytes);
    if (ring->payload_on_gpu && !device->takes_gpu_pointer &&
        !(device->takes_dma_buf && ring->payload_dma_buf >= 0))
        return error_set(COMM_ERROR_SYSTEM, "%s cannot reach GPU memory", device->name);
    *address = (struct nccl_address){.payload_only = ring->payload_only};
    if (ring->sending) return COMM_SUCCESS;
    return setup_thread_call(link->setup_thread, call_listen,
                             &(struct listen_call){link, address->handle});
}

static void close_listener(struct nccl_link *link) {
    if (link->listener) link->stream.plugin->table.close_listener(link->listener);
    link->listener = NULL;
}

void nccl_link_close(struct nccl_link *link) {
    nccl_stream_close(&link->stream);
    close_listener(link);
}

/* The receiver accepts only once the sender has begun to connect, since FastSocket's accept blocks.
 */
static comm_result_t try_connecting(struct nccl_link *link) {
    struct nccl_stream *stream = &link->stream;
    if (link->peer_gone) return error_set(COMM_ERROR_REMOTE, "it closed while connecting");
    if (!is_sending(link) && !link->received[NCCL_CONTROL_CONNECTING]) return COMM_SUCCESS;
    COMM_TRY(setup_thread_call(link->setup_thread, call_connect_or_accept, link));
    if (is_sending(link)) send_control(link, NCCL_CONTROL_CONNECTING, 0);
    if (!stream->connection) return COMM_SUCCESS;
    close_listener(link);
    stream->payload_only = stream->ring->payload_only && link->peer.payload_only;
    COMM_TRY(nccl_stream_open(stream));
    link->established = true;
    if (!is_sending(link)) link->offered = stream->ring->depth;
    return nccl_stream_advance(stream, slot_limit(link));
}

comm_result_t nccl_link_establish(struct nccl_link *link) {
    receive_controls(link);
    if (link->fault == COMM_SUCCESS && !link->established) succeeds(link, try_connecting(link));
    if (link->fault != COMM_SUCCESS) return report_fault(link);
    return link->established ? COMM_SUCCESS : COMM_IN_PROGRESS;
}

/* ---- Closing ---- */

static comm_result_t progress_handshake(struct nccl_link *link) {
    struct nccl_stream *stream = &link->stream;
    if (!link->sent[NCCL_CONTROL_CLOSE]) {
        link->own_slots = nccl_stream_begun(stream);
        /* A receiver that closes first delivers nothing more. */
        stream->first_padding = is_sending(link) ? link->own_slots : link->peer_slots;
        send_control(link, NCCL_CONTROL_CLOSE, link->own_slots);
    }
    /* A connection that is half made cannot be cancelled, so it is completed first. */
    if (!link->established) COMM_TRY(try_connecting(link));
    if (!link->established) return COMM_SUCCESS;
    COMM_TRY(nccl_stream_advance(stream, slot_limit(link)));
    if (link->received[NCCL_CONTROL_CLOSE] && nccl_stream_complete(stream) == last_slots(link))
        send_control(link, NCCL_CONTROL_DRAINED, 0);
    return COMM_SUCCESS;
}

bool nccl_link_progress_close(struct nccl_link *link) {
    receive_controls(link);
    bool is_connecting =
        link->sent[NCCL_CONTROL_CONNECTING] || link->received[NCCL_CONTROL_CONNECTING];
    if (!is_connecting || (!link->closing && !link->received[NCCL_CONTROL_CLOSE])) return false;
    bool flushed = true;
    if (link->fault == COMM_SUCCESS && !link->peer_gone) succeeds(link, progress_handshake(link));
    if (link->fault == COMM_SUCCESS && link->closing)
        succeeds(link, nccl_stream_await_flush(&link->stream, &flushed));
    if (link->fault != COMM_SUCCESS) {
        shutdown(link->stream.ring->socket, SHUT_WR); /* The other end then stops waiting. */
        return false;
    }
    if (!flushed) return true;
    if (link->peer_gone) return false;
    return !link->sent[NCCL_CONTROL_DRAINED] ||
           (link->closing && !link->received[NCCL_CONTROL_DRAINED]);
}

/* ---- Progress ---- */

static bool has_settled(int64_t since_ms) { return system_now_ms() - since_ms >= SETTLE_MS; }

static comm_result_t send_slots(struct nccl_link *link, uint64_t *done) {
    struct nccl_stream *stream = &link->stream;
    *done = link->finished = MIN(nccl_stream_complete(stream), stream->first_padding);
    if (*done == link->offered) return COMM_SUCCESS;
    if (link->offered > stream->first_padding)
        return error_set(COMM_ERROR_REMOTE, "it closed before receiving everything");
    if (link->peer_gone && has_settled(link->gone_ms))
        return error_set(COMM_ERROR_REMOTE,
                         "its socket was closed or reset with slots still to go");
    return link->fault == COMM_SUCCESS ? COMM_SUCCESS : report_fault(link);
}

static comm_result_t receive_slots(struct nccl_link *link, uint64_t *done) {
    struct nccl_stream *stream = &link->stream;
    if (!succeeds(link, nccl_stream_deliver(stream))) return report_fault(link);
    *done = stream->delivered;
    if (link->fault == COMM_SUCCESS) return COMM_SUCCESS;
    /* Whether a rank should have ended is for the control plane to judge. */
    if (link->peer_gone && nccl_stream_complete(stream) >= link->peer_slots) return COMM_SUCCESS;
    return has_settled(link->fault_ms) ? report_fault(link) : COMM_SUCCESS;
}

comm_result_t nccl_link_progress(struct nccl_link *link, uint64_t offered, uint64_t *done) {
    link->offered = offered;
    if (link->fault == COMM_SUCCESS)
        succeeds(link, nccl_stream_advance(&link->stream, slot_limit(link)));
    return is_sending(link) ? send_slots(link, done) : receive_slots(link, done);
}
