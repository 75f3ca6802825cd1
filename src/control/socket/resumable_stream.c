#include "control/socket/resumable_stream.h"
#include "base/error.h"
#include "control/socket/socket.h"
#include <errno.h>
#include <sys/param.h>
#include <sys/socket.h>

enum { DRAIN_ROOM_BYTES = 16 * 1024 };

void resumable_stream_free(struct resumable_stream *stream) {
    buffer_free(&stream->output);
    buffer_free(&stream->input);
    *stream = (struct resumable_stream){0};
}

/* ---- Sending ---- */

static uint64_t bytes_between(uint64_t from, uint64_t to) { return from < to ? to - from : 0; }

static void acknowledge(struct resumable_stream *stream, uint64_t offset) {
    struct buffer *output = &stream->output;
    size_t kept = bytes_between(offset, stream->appended);
    stream->acknowledged = offset;
    output->start = output->end - kept;
    if (!kept) output->start = output->end = 0;
}

comm_result_t resumable_stream_append(struct resumable_stream *stream, const void *bytes,
                                      size_t count) {
    size_t skipped = bytes_between(stream->appended, stream->acknowledged);
    if (skipped < count)
        COMM_TRY(buffer_append(&stream->output, (const char *)bytes + skipped, count - skipped));
    stream->appended += count;
    return COMM_SUCCESS;
}

int resumable_stream_send(struct resumable_stream *stream, int socket, const struct iovec *pieces,
                          size_t piece_count) {
    struct iovec all[1 + RESUMABLE_STREAM_MAX_PIECES];
    struct msghdr message = {.msg_iov = all};
    size_t unwritten = bytes_between(stream->written, stream->appended);
    if (unwritten)
        all[message.msg_iovlen++] =
            (struct iovec){stream->output.bytes + stream->output.end - unwritten, unwritten};
    for (size_t i = 0; i < MIN(piece_count, RESUMABLE_STREAM_MAX_PIECES); i++)
        all[message.msg_iovlen++] = pieces[i];
    ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    if (sent < 0) return errno;
    stream->written += sent;
    return 0;
}

void resumable_stream_poll_acknowledged(struct resumable_stream *stream, int socket) {
    uint64_t unknown = stream->written - stream->acknowledged;
    if (!unknown) return;
    /* The kernel's count may include the caller's own bytes at the start of the socket. */
    uint64_t in_flight = socket_unacknowledged(socket);
    acknowledge(stream, stream->written - MIN(in_flight, unknown));
}

void resumable_stream_forget_written(struct resumable_stream *stream) {
    acknowledge(stream, stream->written);
}

void resumable_stream_forget_all(struct resumable_stream *stream) {
    stream->written = MAX(stream->written, stream->appended);
    resumable_stream_forget_written(stream);
}

bool resumable_stream_resume(struct resumable_stream *stream, uint64_t peer_received) {
    if (peer_received < stream->acknowledged || peer_received > stream->written) return false;
    stream->written = peer_received;
    acknowledge(stream, peer_received);
    return true;
}

/* ---- Receiving ---- */

comm_result_t resumable_stream_receive(struct resumable_stream *stream, int socket,
                                       struct iovec *direct, size_t room_bytes, int *error) {
    struct buffer *input = &stream->input;
    COMM_TRY(buffer_reserve(input, room_bytes));
    struct iovec pieces[2];
    struct msghdr message = {.msg_iov = pieces};
    if (direct) pieces[message.msg_iovlen++] = *direct;
    pieces[message.msg_iovlen++] =
        (struct iovec){input->bytes + input->end, input->capacity - input->end};
    ssize_t got = recvmsg(socket, &message, 0);
    *error = got > 0 ? 0 : got < 0 ? errno : EPIPE;
    size_t bytes = MAX(got, 0);
    if (direct) direct->iov_len = MIN(bytes, direct->iov_len);
    input->end += bytes - (direct ? direct->iov_len : 0);
    stream->received += bytes;
    return COMM_SUCCESS;
}

comm_result_t resumable_stream_drain(struct resumable_stream *stream, int socket) {
    for (int error = 0; !error;)
        COMM_TRY(resumable_stream_receive(stream, socket, NULL, DRAIN_ROOM_BYTES, &error));
    return COMM_SUCCESS;
}
