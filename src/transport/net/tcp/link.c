/* Each slot is sent as its descriptor and then its payload.
 *
 * The bytes form a resumable stream. Slots are written from where they lie, and are appended to the
 * stream only when they are finished, so that the stream copies little or nothing. */
#include "transport/net/tcp/link.h"

#include "base/error.h"
#include "base/system.h"
#include "control/socket/resumable_stream.h"
#include "control/socket/socket.h"
#include <errno.h>
#include <linux/tcp.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

enum {
    DESCRIPTOR_BYTES = sizeof(comm_transport_slot_t),
    /* Read ahead of a slot whose length is not yet known, so that a small one takes one call. */
    READ_AHEAD_BYTES = 8192 + DESCRIPTOR_BYTES,
    /* Slots share a call up to these limits; a longer call would hold their credit back. */
    BATCH_SLOTS = RESUMABLE_STREAM_MAX_PIECES / 2,
    BATCH_BYTES = 128 * 1024,
    /* The acknowledgement of the last two segments may be delayed, so up to this many bytes are
     * copied instead of waited for. */
    MAX_COPIED_BYTES = 132 * 1024,
    /* Up to this many are copied without first asking the kernel what has been acknowledged. */
    COPY_WITHOUT_POLL_BYTES = 16 * 1024,
    /* A path is dead after this long with two packets in a row unanswered. */
    UNANSWERED_MS = 600,
    /* No packets are sent once the receiver's TCP window has long been shut. The path then counts
     * as dead when the receiver's keep-alive probes have ceased for this long. */
    NO_KEEPALIVE_MS = 3 * SOCKET_KEEP_ALIVE_S * 1000,
    STATE_ESTABLISHED = 1,
};

struct tcp_link {
    const comm_transport_ring_t *ring;
    const struct user_buffers *user_buffers; /* It is NULL if all payloads are in the ring. */
    uint64_t slot; /* The next byte to write or read belongs to this slot. */
    size_t offset; /* That byte is this far into the slot's descriptor and payload together. */
    bool ended;    /* The sender has closed the socket in order. */
    bool halted;   /* Failover has taken the socket away. */
    struct resumable_stream stream;

    /* The rest is for the sending end. */
    uint64_t offered, finished; /* These count slots, as `progress` does. */
    uint64_t checked_offset;    /* This was the stream's `acknowledged` at the last health check. */
    uint32_t segments_received; /* This was the kernel's count at the last check during a stall. */
    int64_t stalled_ms;         /* The stall began at this time. It is zero while all is well. */
    int64_t heard_ms;           /* During a stall, a segment last arrived at this time. */
};

static size_t wire_bytes(const comm_transport_ring_t *ring, uint64_t slot) {
    return DESCRIPTOR_BYTES + ring->slots[slot % ring->depth].bytes;
}

/* Gives the rest of the slot's descriptor, or of its payload if `offset` is past that. */
static struct iovec piece_at(const struct tcp_link *link, uint64_t slot, size_t offset) {
    const comm_transport_ring_t *ring = link->ring;
    size_t index = slot % ring->depth;
    if (offset < DESCRIPTOR_BYTES)
        return (struct iovec){(char *)&ring->slots[index] + offset, DESCRIPTOR_BYTES - offset};
    char *payload = user_buffers_payload(link->user_buffers, index, ring->slots[index].bytes,
                                         ring->payload + index * ring->slot_bytes);
    return (struct iovec){payload + (offset - DESCRIPTOR_BYTES), wire_bytes(ring, slot) - offset};
}

static comm_result_t check_error(int error, const char *action) {
    if (!error || error == EAGAIN || error == EINTR) return COMM_SUCCESS;
    errno = error;
    error_format_errno("cannot %s", action);
    return COMM_ERROR_TIMEOUT;
}

/* ---- Sending ---- */

/* Finds the slot and the offset at which the stream will go on writing. */
static void locate_next_byte(struct tcp_link *link) {
    const struct resumable_stream *stream = &link->stream;
    link->slot = link->finished;
    link->offset = stream->written > stream->appended ? stream->written - stream->appended : 0;
    while (link->slot < link->offered && link->offset >= wire_bytes(link->ring, link->slot))
        link->offset -= wire_bytes(link->ring, link->slot++);
}

/* With nothing left to write, the empty call still reports a broken connection. */
static comm_result_t write_slots(struct tcp_link *link) {
    const comm_transport_ring_t *ring = link->ring;
    struct iovec pieces[2 * BATCH_SLOTS];
    size_t count = 0, offset = link->offset, batch_bytes = 0;
    uint64_t end = MIN(link->offered, link->slot + BATCH_SLOTS);
    for (uint64_t slot = link->slot; slot < end && batch_bytes < BATCH_BYTES; slot++, offset = 0) {
        batch_bytes += wire_bytes(ring, slot) - offset;
        while (offset < wire_bytes(ring, slot)) {
            pieces[count] = piece_at(link, slot, offset);
            offset += pieces[count++].iov_len;
        }
    }
    int error = resumable_stream_send(&link->stream, ring->socket, pieces, count);
    if (!error) locate_next_byte(link);
    return check_error(error, "send");
}

static void poll_acknowledged(struct tcp_link *link) {
    if (!link->halted) resumable_stream_poll_acknowledged(&link->stream, link->ring->socket);
}

static comm_result_t finish_slot(struct tcp_link *link) {
    for (size_t offset = 0; offset < wire_bytes(link->ring, link->finished);) {
        struct iovec piece = piece_at(link, link->finished, offset);
        COMM_TRY(resumable_stream_append(&link->stream, piece.iov_base, piece.iov_len));
        offset += piece.iov_len;
    }
    link->finished++;
    return COMM_SUCCESS;
}

/* A slot is not finished before the peer's TCP window has admitted it, even if it is copied. Linux
 * soon drops what a closed socket still holds back, which would fail a late receiver whose sender
 * has exited. */
static comm_result_t finish_slots(struct tcp_link *link) {
    const struct resumable_stream *stream = &link->stream;
    if (link->finished == link->slot) return COMM_SUCCESS;
    if (stream->written - stream->acknowledged > COPY_WITHOUT_POLL_BYTES) poll_acknowledged(link);
    uint64_t end = stream->acknowledged, unknown = stream->written - end;
    if (unknown && unknown <= MAX_COPIED_BYTES && link->slot == link->offered && !link->halted) {
        uint64_t unsent = socket_unsent(link->ring->socket);
        end = stream->written - MIN(unsent, unknown);
    }
    while (link->finished < link->slot &&
           stream->appended + wire_bytes(link->ring, link->finished) <= end)
        COMM_TRY(finish_slot(link));
    if (link->finished < link->slot) poll_acknowledged(link);
    return COMM_SUCCESS;
}

static comm_result_t send_slots(struct tcp_link *link, uint64_t offered, uint64_t *done) {
    link->offered = offered;
    if (!link->halted) COMM_TRY(write_slots(link));
    COMM_TRY(finish_slots(link));
    *done = link->finished;
    return COMM_SUCCESS;
}

/* ---- Receiving ---- */

/* Accounts for bytes that were put into the current piece. */
static comm_result_t advance(struct tcp_link *link, size_t bytes) {
    const comm_transport_ring_t *ring = link->ring;
    link->offset += bytes;
    if (link->offset < DESCRIPTOR_BYTES) return COMM_SUCCESS;
    if (ring->slots[link->slot % ring->depth].bytes > ring->slot_bytes)
        return error_set(COMM_ERROR_REMOTE, "a slot is longer than the %u bytes agreed",
                         ring->slot_bytes);
    if (link->offset == wire_bytes(ring, link->slot)) {
        link->slot++;
        link->offset = 0;
    }
    return COMM_SUCCESS;
}

/* Reads into `piece` and, past its end, ahead. Sets `drained` if the socket had nothing. */
static comm_result_t read_more(struct tcp_link *link, struct iovec piece, bool *drained) {
    struct buffer *ahead = &link->stream.input;
    if (ahead->capacity > READ_AHEAD_BYTES) buffer_free(ahead);
    ahead->start = ahead->end = 0;
    int error;
    COMM_TRY(resumable_stream_receive(&link->stream, link->ring->socket, &piece, READ_AHEAD_BYTES,
                                      &error));
    *drained = error && error != EINTR;
    if (!error) return advance(link, piece.iov_len);
    if (error != EPIPE) return check_error(error, "receive");
    if (link->offset > 0)
        return error_set(COMM_ERROR_REMOTE, "it closed in the middle of a message");
    link->ended = true;
    return COMM_SUCCESS;
}

static comm_result_t receive_slots(struct tcp_link *link, uint64_t offered, uint64_t *done) {
    struct buffer *ahead = &link->stream.input;
    for (bool drained = false; link->slot < offered && !drained;) {
        struct iovec piece = piece_at(link, link->slot, link->offset);
        size_t ready = MIN(buffer_size(ahead), piece.iov_len);
        if (ready > 0) {
            memcpy(piece.iov_base, ahead->bytes + ahead->start, ready);
            ahead->start += ready;
            COMM_TRY(advance(link, ready));
        } else if (link->slot > *done || link->ended || link->halted) {
            break; /* Whole slots are delivered before the next system call. */
        } else {
            COMM_TRY(read_more(link, piece, &drained));
        }
    }
    *done = link->slot;
    return COMM_SUCCESS;
}

/* ---- The table ---- */

static comm_result_t tcp_progress(void *opaque, uint64_t offered, uint64_t *done) {
    struct tcp_link *link = opaque;
    return (link->ring->sending ? send_slots : receive_slots)(link, offered, done);
}

static comm_result_t tcp_create(void **created, void *context, const comm_transport_ring_t *ring,
                                void *address) {
    (void)context, (void)address;
    struct tcp_link *link;
    COMM_TRY(SYSTEM_ALLOCATE(link, 1));
    link->ring = ring;
    *created = link;
    return COMM_SUCCESS;
}

static void tcp_destroy(void *link) {
    resumable_stream_free(&((struct tcp_link *)link)->stream);
    free(link);
}

bool tcp_link_has_partial_slot(const void *link) {
    return ((const struct tcp_link *)link)->offset > 0;
}

void tcp_link_set_user_buffers(void *link, const struct user_buffers *buffers) {
    ((struct tcp_link *)link)->user_buffers = buffers;
}

const comm_transport_t tcp_transport = {
    .version = COMM_TRANSPORT_VERSION,
    .name = "tcp",
    .create = tcp_create,
    .progress = tcp_progress,
    .destroy = tcp_destroy,
};

/* ---- Failover ---- */

comm_result_t tcp_link_halt(void *opaque, uint64_t *resume_offset) {
    struct tcp_link *link = opaque;
    if (!link->halted && !link->ring->sending)
        COMM_TRY(resumable_stream_drain(&link->stream, link->ring->socket));
    link->halted = true;
    *resume_offset = link->stream.received;
    return COMM_SUCCESS;
}

comm_result_t tcp_link_reopen(void **opaque, void *context, const comm_transport_ring_t *ring,
                              uint64_t resume_offset, void *address) {
    (void)context, (void)address;
    struct tcp_link *link = *opaque;
    if (ring->sending && !resumable_stream_resume(&link->stream, resume_offset))
        return error_set(COMM_ERROR_SYSTEM, "its connection broke, and could not be resumed");
    if (ring->sending) locate_next_byte(link);
    link->checked_offset = resume_offset;
    link->stalled_ms = 0;
    link->halted = link->ended = false;
    return COMM_SUCCESS;
}

static enum link_health diagnose_stall(struct tcp_link *link, int64_t *silent_ms) {
    struct tcp_info info = {.tcpi_state = STATE_ESTABLISHED};
    getsockopt(link->ring->socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    if (info.tcpi_state != STATE_ESTABLISHED) return error_format("it was reset"), LINK_RESET;
    int64_t now_ms = system_now_ms();
    if (!link->stalled_ms || info.tcpi_segs_in != link->segments_received) link->heard_ms = now_ms;
    if (!link->stalled_ms) link->stalled_ms = now_ms;
    link->segments_received = info.tcpi_segs_in;
    if (now_ms >= link->heard_ms + NO_KEEPALIVE_MS && info.tcpi_segs_in)
        *silent_ms = NO_KEEPALIVE_MS - SOCKET_KEEP_ALIVE_S * 1000;
    else if (MAX(info.tcpi_retransmits, info.tcpi_probes) >= 2 &&
             now_ms >= link->stalled_ms + UNANSWERED_MS)
        *silent_ms = MIN(now_ms - link->stalled_ms, 2L * UNANSWERED_MS);
    else
        return LINK_WAITING;
    return error_format("its packets got no answer"), LINK_SILENT;
}

enum link_health tcp_link_check_health(void *opaque, int64_t *silent_ms) {
    struct tcp_link *link = opaque;
    const struct resumable_stream *stream = &link->stream;
    if (resumable_stream_has_unwritten(stream) && write_slots(link) != COMM_SUCCESS)
        return LINK_RESET;
    poll_acknowledged(link);
    bool is_settled = stream->acknowledged >= MAX(stream->written, stream->appended);
    if (stream->acknowledged > link->checked_offset ||
        (is_settled && link->slot == link->offered)) {
        link->checked_offset = stream->acknowledged;
        link->stalled_ms = 0;
        return LINK_HEALTHY;
    }
    return is_settled ? LINK_WAITING : diagnose_stall(link, silent_ms);
}

bool tcp_link_has_unacknowledged(void *opaque) {
    struct tcp_link *link = opaque;
    poll_acknowledged(link);
    return resumable_stream_has_unacknowledged(&link->stream);
}

void tcp_link_abandon(void *opaque) {
    struct tcp_link *link = opaque;
    resumable_stream_forget_all(&link->stream);
    locate_next_byte(link);
}
