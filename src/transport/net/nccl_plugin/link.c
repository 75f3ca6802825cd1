#include "transport/net/nccl_plugin/link.h"

#include "base/system.h"
#include <errno.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/socket.h>

/* A note is a count of slots, with its kind in the low bits. */
enum { NOTE_KIND_BITS = 2 };

/* When the other end's process ends, the plug-in and the socket may tell of it this far apart. */
enum { DOUBT_MS = 200 };

static bool is_sending(const struct nccl_link *link) { return link->stream.ring->sending; }

/* The first fault stays, whichever thread found it, and nothing more is posted after it. */
static bool succeeds(struct nccl_link *link, comm_result_t result) {
    if (result != COMM_SUCCESS && link->fault == COMM_SUCCESS) {
        link->fault = result;
        link->fault_ms = system_now_ms();
        snprintf(link->fault_text, sizeof link->fault_text, "%s", error_message());
    }
    return result == COMM_SUCCESS;
}

static comm_result_t recall_fault(const struct nccl_link *link) {
    return error_set(link->fault, "%s", link->fault_text);
}

/* Where both ends stop, as far as this one knows. */
static uint64_t last_slots(const struct nccl_link *link) {
    return MAX(link->own_slots, link->peer_slots);
}

/* A receiver that stays must not write past what it was offered. One that leaves has no reader. */
static uint64_t slot_limit(const struct nccl_link *link) {
    if (!link->said[NCCL_NOTE_PARTING]) return link->offered;
    if (is_sending(link) || link->leaving) return last_slots(link);
    return MIN(link->offered, last_slots(link));
}

/* ---- Notes ---- */

/* A link's few notes always fit the socket. If that is broken, `hear` finds out. */
static void say(struct nccl_link *link, enum nccl_note kind, uint64_t slots) {
    uint64_t note = slots << NOTE_KIND_BITS | kind;
    if (!link->said[kind]) send(link->stream.ring->socket, &note, sizeof note, MSG_NOSIGNAL);
    link->said[kind] = true;
}

static void take_note(struct nccl_link *link) {
    unsigned kind = link->note % (1 << NOTE_KIND_BITS);
    if (kind == NCCL_NOTE_PARTING) link->peer_slots = link->note >> NOTE_KIND_BITS;
    if (kind < NCCL_NOTE_KINDS) link->heard[kind] = true;
    link->note_bytes = 0;
}

static void hear(struct nccl_link *link) {
    while (!link->peer_gone) {
        ssize_t bytes = recv(link->stream.ring->socket, (char *)&link->note + link->note_bytes,
                             sizeof link->note - link->note_bytes, 0);
        if (bytes > 0) {
            link->note_bytes += bytes;
            if (link->note_bytes == sizeof link->note) take_note(link);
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

comm_result_t nccl_link_open(struct nccl_link *link, struct nccl_address *address) {
    struct nccl_stream *stream = &link->stream;
    const comm_transport_ring_t *ring = stream->ring;
    const struct nccl_device *device = stream->device;
    stream->first_blank = UINT64_MAX;
    if (ring->slot_bytes > device->most_message_bytes)
        return error_set(COMM_ERROR_SYSTEM, "%s takes messages of %zu bytes, and a slot has %u",
                         device->name, device->most_message_bytes, ring->slot_bytes);
    if (ring->payload_on_gpu && !device->takes_gpu_pointer &&
        !(device->takes_dma_buf && ring->payload_dma_buf >= 0))
        return error_set(COMM_ERROR_SYSTEM, "%s cannot reach GPU memory", device->name);
    *address = (struct nccl_address){.payload_only = ring->payload_only};
    if (ring->sending) return COMM_SUCCESS;
    return nccl_plugin_listen(stream->plugin, device_index(stream), address->handle,
                              &link->listener);
}

static void close_listener(struct nccl_link *link) {
    if (link->listener) link->stream.plugin->table.close_listener(link->listener);
    link->listener = NULL;
}

void nccl_link_close(struct nccl_link *link) {
    nccl_stream_close(&link->stream);
    close_listener(link);
}

/* The receiver accepts only once the sender has dialled, since FastSocket's accept blocks. */
static comm_result_t try_connecting(struct nccl_link *link) {
    struct nccl_stream *stream = &link->stream;
    if (link->peer_gone) return error_set(COMM_ERROR_REMOTE, "it closed while connecting");
    if (is_sending(link)) {
        COMM_TRY(nccl_plugin_connect(stream->plugin, device_index(stream), link->peer.handle,
                                     &stream->connection));
        say(link, NCCL_NOTE_DIALLED, 0);
    } else if (link->heard[NCCL_NOTE_DIALLED]) {
        COMM_TRY(nccl_plugin_accept(stream->plugin, link->listener, &stream->connection));
    }
    if (!stream->connection) return COMM_SUCCESS;
    close_listener(link);
    stream->payload_only = stream->ring->payload_only && link->peer.payload_only;
    COMM_TRY(nccl_stream_open(stream));
    link->established = true;
    if (!is_sending(link)) link->offered = stream->ring->depth;
    return nccl_stream_advance(stream, slot_limit(link));
}

comm_result_t nccl_link_establish(struct nccl_link *link) {
    hear(link);
    if (link->fault == COMM_SUCCESS && !link->established) succeeds(link, try_connecting(link));
    if (link->fault != COMM_SUCCESS) return recall_fault(link);
    return link->established ? COMM_SUCCESS : COMM_IN_PROGRESS;
}

/* ---- Parting ---- */

static comm_result_t part(struct nccl_link *link) {
    struct nccl_stream *stream = &link->stream;
    if (!link->said[NCCL_NOTE_PARTING]) {
        link->own_slots = nccl_stream_begun(stream);
        /* A receiver that leaves first delivers nothing more. */
        stream->first_blank = is_sending(link) ? link->own_slots : link->peer_slots;
        say(link, NCCL_NOTE_PARTING, link->own_slots);
    }
    /* A connection cannot be called off half-way either. */
    if (!link->established) COMM_TRY(try_connecting(link));
    if (!link->established) return COMM_SUCCESS;
    COMM_TRY(nccl_stream_advance(stream, slot_limit(link)));
    if (link->heard[NCCL_NOTE_PARTING] && nccl_stream_complete(stream) == last_slots(link))
        say(link, NCCL_NOTE_CLEAR, 0);
    return COMM_SUCCESS;
}

bool nccl_link_attend(struct nccl_link *link) {
    hear(link);
    bool dialled = link->said[NCCL_NOTE_DIALLED] || link->heard[NCCL_NOTE_DIALLED];
    if (!dialled || (!link->leaving && !link->heard[NCCL_NOTE_PARTING])) return false;
    bool flushed = true;
    if (link->fault == COMM_SUCCESS && !link->peer_gone) succeeds(link, part(link));
    if (link->fault == COMM_SUCCESS && link->leaving)
        succeeds(link, nccl_stream_await_flush(&link->stream, &flushed));
    if (link->fault != COMM_SUCCESS) {
        shutdown(link->stream.ring->socket, SHUT_WR); /* so that the other end stops waiting */
        return false;
    }
    if (!flushed) return true;
    if (link->peer_gone) return false;
    return !link->said[NCCL_NOTE_CLEAR] || (link->leaving && !link->heard[NCCL_NOTE_CLEAR]);
}

/* ---- Progress ---- */

static bool is_beyond_doubt(int64_t since_ms) { return system_now_ms() - since_ms >= DOUBT_MS; }

static comm_result_t send_slots(struct nccl_link *link, uint64_t *done) {
    struct nccl_stream *stream = &link->stream;
    *done = link->finished = MIN(nccl_stream_complete(stream), stream->first_blank);
    if (*done == link->offered) return COMM_SUCCESS;
    if (link->offered > stream->first_blank)
        return error_set(COMM_ERROR_REMOTE, "it closed before receiving everything");
    if (link->peer_gone && is_beyond_doubt(link->gone_ms))
        return error_set(COMM_ERROR_REMOTE,
                         "its socket was closed or reset with slots still to go");
    return link->fault == COMM_SUCCESS ? COMM_SUCCESS : recall_fault(link);
}

static comm_result_t receive_slots(struct nccl_link *link, uint64_t *done) {
    struct nccl_stream *stream = &link->stream;
    if (!succeeds(link, nccl_stream_deliver(stream))) return recall_fault(link);
    *done = stream->delivered;
    if (link->fault == COMM_SUCCESS) return COMM_SUCCESS;
    /* Whether a rank should have ended is for the control plane to judge. */
    if (link->peer_gone && nccl_stream_complete(stream) >= link->peer_slots) return COMM_SUCCESS;
    return is_beyond_doubt(link->fault_ms) ? recall_fault(link) : COMM_SUCCESS;
}

comm_result_t nccl_link_progress(struct nccl_link *link, uint64_t offered, uint64_t *done) {
    link->offered = offered;
    if (link->fault == COMM_SUCCESS)
        succeeds(link, nccl_stream_advance(&link->stream, slot_limit(link)));
    return is_sending(link) ? send_slots(link, done) : receive_slots(link, done);
}
