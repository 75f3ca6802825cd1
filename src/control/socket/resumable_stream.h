/* A stream of bytes, in both directions, that outlives the TCP sockets which carry it.
 *
 * What a receiver's kernel has acknowledged can still be read after the socket has broken. So a
 * sender keeps a copy of only the other bytes, and a working stream sends nothing extra. To move to
 * a new socket:
 *
 *   1. The sender stops writing to the old socket.
 *   2. The receiver reads the old socket dry, and sends its `received` to the sender.
 *   3. The sender passes that offset to resumable_stream_resume, and writes to the new socket.
 *
 * The caller owns the sockets, which are non-blocking, and carries the offset in its own way. It
 * may send and receive bytes of its own at the start of a socket, which the stream does not count.
 * Every offset counts bytes from the start of the stream, over all of its sockets. */
#ifndef COMM_CONTROL_SOCKET_RESUMABLE_STREAM_H
#define COMM_CONTROL_SOCKET_RESUMABLE_STREAM_H

#include "base/buffer.h"
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

enum { RESUMABLE_STREAM_MAX_PIECES = 8 };

/* Starts zeroed. The caller reads any field, and changes only `input`. */
struct resumable_stream {
    uint64_t appended;     /* The caller has handed over the bytes before this offset. */
    uint64_t written;      /* The next send starts at this offset. */
    uint64_t acknowledged; /* The peer's kernel is known to have the bytes before this offset. */
    struct buffer output;  /* A copy of the bytes from `acknowledged` to `appended`, if any. */

    uint64_t received;   /* The bytes before this offset have been read from the sockets. */
    struct buffer input; /* Received bytes that the caller has yet to take, by raising `start`. */
};

void resumable_stream_free(struct resumable_stream *stream);

/* ---- Sending ---- */

/* Hands over the `count` bytes that follow `appended`, so that the caller may reuse their memory.
 * Those that are not yet acknowledged are copied. It needs no socket, and sends nothing. */
comm_result_t resumable_stream_append(struct resumable_stream *stream, const void *bytes,
                                      size_t count);

/* Makes one system call that writes the appended bytes from `written` on, and then `pieces`.
 * Returns 0 or the call's errno, which may be EAGAIN. With nothing to write it still reports a
 * broken socket.
 *
 * A caller that appends first passes no pieces. One that wants to avoid the copy passes its own
 * memory, from the later of `written` and `appended` on. It keeps that memory unchanged until it
 * appends those bytes, which costs nothing once they are acknowledged. */
int resumable_stream_send(struct resumable_stream *stream, int socket, const struct iovec *pieces,
                          size_t piece_count);

/* Asks the kernel what the peer has acknowledged on `socket`, and drops the copy of that. Call it
 * only when the peer is sure to read this socket, and on a new socket only after resuming. */
void resumable_stream_poll_acknowledged(struct resumable_stream *stream, int socket);

/* Treats every written byte as acknowledged, for a stream that will never be resumed. */
void resumable_stream_forget_written(struct resumable_stream *stream);

/* Treats every written or appended byte as acknowledged, for a peer that is gone. */
void resumable_stream_forget_all(struct resumable_stream *stream);

/* Makes sending go on from `peer_received`. Returns false, and changes nothing, if the peer cannot
 * have that offset. Until this call `written` still describes the old socket, so the caller neither
 * sends on the new one nor trusts resumable_stream_has_unwritten. */
bool resumable_stream_resume(struct resumable_stream *stream, uint64_t peer_received);

/* Whether a send without pieces has something to write. */
static inline bool resumable_stream_has_unwritten(const struct resumable_stream *stream) {
    return stream->written < stream->appended;
}

/* Whether some appended bytes may have to be sent again, as far as the last poll knows. */
static inline bool resumable_stream_has_unacknowledged(const struct resumable_stream *stream) {
    return stream->acknowledged < stream->appended;
}

/* ---- Receiving ---- */

/* Makes one system call that reads into `input`, which is first given room for `room_bytes`. It
 * fails only for lack of memory. `*error` becomes 0 if something was read, EPIPE if the peer has
 * closed the socket in order, and otherwise the call's errno, which may be EAGAIN.
 *
 * `direct` may be NULL. Otherwise `input` must be empty: the first bytes go to `direct` without a
 * copy, and its length becomes their number. */
comm_result_t resumable_stream_receive(struct resumable_stream *stream, int socket,
                                       struct iovec *direct, size_t room_bytes, int *error);

/* Reads all that `socket` holds into `input`, before the caller closes it. It fails only for lack
 * of memory. A socket whose read has failed with anything but EAGAIN or EINTR is dry already. */
comm_result_t resumable_stream_drain(struct resumable_stream *stream, int socket);

#endif
