#include "control/socket/connection.h"
#include "base/system.h"
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/param.h>

/* These are for connections that are not resumable. The peer's kernel answers the probes, so a
 * stopped process counts as alive and a vanished host does not. */
enum { PROBE_AFTER_S = 3, SILENCE_S = 25 };

enum { READ_BYTES = 4096 };

static void close_socket(struct connection *connection) {
    if (connection->state == CONNECTION_OPEN) socket_close(&connection->socket);
    connector_free(connection->connector);
    connection->connector = NULL;
}

void connection_end(struct connection *connection, comm_result_t end_result) {
    close_socket(connection);
    connection->state = CONNECTION_ENDED;
    connection->end_result = end_result;
    snprintf(connection->reason, sizeof connection->reason, "%s", error_message());
}

/* Closing a socket with unread input would reset it, and lose what is on its way out. The bound is
 * for a peer that keeps sending. */
static void discard_input(int socket) {
    char unread[4096];
    for (int i = 0; i < 4096 && recv(socket, unread, sizeof unread, MSG_DONTWAIT) > 0; i++)
        continue;
}

void connection_close(struct connection *connection) {
    if (connection->state == CONNECTION_OPEN) discard_input(connection->socket);
    close_socket(connection);
    resumable_stream_free(&connection->stream);
    *connection = (struct connection){0};
}

void connection_reset(struct connection *connection) {
    if (connection->state == CONNECTION_OPEN) socket_reset(&connection->socket);
    connection_close(connection);
}

/* ---- Sending ---- */

static bool awaits_offset(const struct connection *connection) {
    return connection->is_resumable &&
           connection->peer_offset_bytes < sizeof connection->peer_offset;
}

/* The first socket starts at offset zero, so sending on it need not wait for the peer's offset. */
static bool is_resuming(const struct connection *connection) {
    return connection->was_broken && awaits_offset(connection);
}

static bool has_bytes_to_write(const struct connection *connection) {
    return !is_resuming(connection) && resumable_stream_has_unwritten(&connection->stream);
}

static void flush(struct connection *connection) {
    struct resumable_stream *stream = &connection->stream;
    if (connection->state != CONNECTION_OPEN || !has_bytes_to_write(connection)) return;
    int error = resumable_stream_send(stream, connection->socket, NULL, 0);
    /* The peer's last messages may still be unread, so only reading ends a connection. */
    if (error != EAGAIN && !connection->send_error) connection->send_error = error;
    /* Only the peer's offset shows that the peer has adopted this socket, and so will read it. */
    if (!connection->is_resumable)
        resumable_stream_forget_written(stream);
    else if (!awaits_offset(connection))
        resumable_stream_poll_acknowledged(stream, connection->socket);
}

static void send_frame(struct connection *connection, enum message_type type, const void *first,
                       size_t first_bytes, const void *second, size_t second_bytes) {
    if (connection->state == CONNECTION_ENDED) return;
    struct frame_header header = {type, first_bytes + second_bytes};
    if (resumable_stream_append(&connection->stream, &header, sizeof header) ||
        resumable_stream_append(&connection->stream, first, first_bytes) ||
        resumable_stream_append(&connection->stream, second, second_bytes))
        connection_end(connection, COMM_ERROR_SYSTEM);
    flush(connection);
}

void connection_send(struct connection *connection, enum message_type type, const void *body) {
    send_frame(connection, type, body, wire_body_bytes(type), NULL, 0);
}

void connection_send_data(struct connection *connection, const void *first, size_t first_bytes,
                          const void *second, size_t second_bytes) {
    send_frame(connection, MESSAGE_DATA, first, first_bytes, second, second_bytes);
}

bool connection_is_flushed(const struct connection *connection) {
    if (connection->state != CONNECTION_OPEN) return connection->state == CONNECTION_ENDED;
    bool may_be_lost = connection->is_resumable && !address_is_loopback(&connection->last_peer);
    bool has_more = is_resuming(connection)
                        ? resumable_stream_has_unacknowledged(&connection->stream)
                        : resumable_stream_has_unwritten(&connection->stream);
    return !has_more && !(may_be_lost ? socket_unacknowledged : socket_unsent)(connection->socket);
}

void connection_acknowledge(const struct connection *connection) {
    if (connection->state == CONNECTION_OPEN)
        socket_set_option(connection->socket, IPPROTO_TCP, TCP_QUICKACK, 1);
}

/* ---- Receiving ---- */

static comm_result_t read_offset(struct connection *connection, int *error) {
    ssize_t got =
        recv(connection->socket, (char *)&connection->peer_offset + connection->peer_offset_bytes,
             sizeof connection->peer_offset - connection->peer_offset_bytes, 0);
    *error = got > 0 ? 0 : got < 0 ? errno : EPIPE;
    if (got > 0) connection->peer_offset_bytes += got;
    if (awaits_offset(connection) || !connection->was_broken) return COMM_SUCCESS;
    if (!resumable_stream_resume(&connection->stream, connection->peer_offset))
        return error_set(COMM_ERROR_TIMEOUT, "its connection broke, and could not be resumed");
    flush(connection);
    return COMM_SUCCESS;
}

/* Sets `*error` to 0 if it has read something. Otherwise that is EAGAIN, or the reason why the
 * socket has ended, which is EPIPE if the other end closed it in order. */
static comm_result_t read_more(struct connection *connection, int *error) {
    if (awaits_offset(connection))
        COMM_TRY(read_offset(connection, error));
    else
        COMM_TRY(resumable_stream_receive(&connection->stream, connection->socket, NULL, READ_BYTES,
                                          error));
    if (*error == EPIPE && connection->send_error) *error = connection->send_error;
    return COMM_SUCCESS;
}

static void set_broken(struct connection *connection, bool was_silent) {
    socket_reset(&connection->socket);
    connection->state = CONNECTION_BROKEN;
    connection->was_broken = true;
    connection->was_silent = was_silent;
    connection->broken_ms = system_now_ms();
}

/* There is one read in each round, so that a busy peer cannot starve the others. */
static comm_result_t step_socket(struct connection *connection) {
    int error = 0;
    flush(connection);
    if (awaits_offset(connection)) COMM_TRY(read_more(connection, &error));
    if (!error) COMM_TRY(read_more(connection, &error));
    if (!error || error == EAGAIN) return COMM_SUCCESS;
    bool is_reset = error == ECONNRESET || error == ECONNABORTED;
    if (connection->is_resumable && error != EPIPE) {
        set_broken(connection, !is_reset);
        return COMM_SUCCESS;
    }
    connection->was_reset = is_reset;
    if (is_reset || error == EPIPE) return error_set(COMM_ERROR_REMOTE, "its connection closed");
    return error_set(COMM_ERROR_TIMEOUT, "its host has not answered for %d s", SILENCE_S);
}

static comm_result_t step_connector(struct connection *connection, const struct poller *poller) {
    int socket = -1;
    COMM_TRY(connector_step(connection->connector, poller, &socket));
    if (!connection->is_ping) {
        connection_adopt(connection, socket);
        return COMM_SUCCESS;
    }
    socket_close(&socket);
    close_socket(connection);
    connection->state = CONNECTION_BROKEN;
    connection->was_silent = false;
    connection->broken_ms = system_now_ms();
    return COMM_SUCCESS;
}

static comm_result_t take_message(struct connection *connection, struct message *message) {
    struct buffer *input = &connection->stream.input;
    if (!buffer_size(input)) return COMM_IN_PROGRESS;
    COMM_TRY(wire_decode(message, input->bytes + input->start, buffer_size(input)));
    input->start += sizeof(struct frame_header) + message->bytes;
    return COMM_SUCCESS;
}

bool connection_receive(struct connection *connection, const struct poller *poller,
                        struct message *message) {
    if (connection->state == CONNECTION_ENDED) return false;
    comm_result_t result = take_message(connection, message);
    if (result == COMM_IN_PROGRESS && !connection->has_read) {
        connection->has_read = true;
        if (connection->state == CONNECTION_CONNECTING)
            result = step_connector(connection, poller);
        else if (connection->state == CONNECTION_OPEN &&
                 poller_is_ready(poller, connection->socket))
            result = step_socket(connection);
        if (result == COMM_SUCCESS) result = take_message(connection, message);
    }
    if (result == COMM_SUCCESS) return true;
    if (result != COMM_IN_PROGRESS) connection_end(connection, result);
    connection->has_read = false;
    return false;
}

void connection_watch(const struct connection *connection, struct poller *poller) {
    if (connection->state == CONNECTION_CONNECTING) connector_watch(connection->connector, poller);
    if (connection->state == CONNECTION_OPEN)
        poller_watch(poller, connection->socket,
                     POLLIN | (has_bytes_to_write(connection) ? POLLOUT : 0));
}

/* ---- Sockets ---- */

void connection_connect(struct connection *connection, const struct endpoint *endpoint,
                        struct auth_key secret, struct greeting greeting,
                        const struct connector_options *options) {
    connection->state = CONNECTION_CONNECTING;
    connection->is_ping = greeting.purpose == PURPOSE_PING;
    comm_result_t result =
        connector_start(&connection->connector, endpoint, secret, greeting, options);
    if (result != COMM_SUCCESS) connection_end(connection, result);
}

/* The other end has stopped writing to the old socket, or it would not have connected again. */
static void drain_old_socket(struct connection *connection) {
    for (int error = 0; !error && read_more(connection, &error) == COMM_SUCCESS;) continue;
    set_broken(connection, false);
}

void connection_adopt(struct connection *connection, int socket) {
    if (connection->state == CONNECTION_OPEN) drain_old_socket(connection);
    close_socket(connection);
    connection->state = CONNECTION_OPEN;
    connection->was_open = true;
    connection->socket = socket;
    connection->last_peer = socket_peer_address(socket);
    connection->peer_offset_bytes = connection->send_error = 0;
    connection->is_ping = false;
    socket_watch_host(socket);
    if (!connection->is_resumable) {
        socket_set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_S);
        socket_set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_S * 1000);
    } else if (!socket_send_whole(socket, &connection->stream.received,
                                  sizeof connection->stream.received)) {
        connection->send_error = ECONNRESET;
    }
    flush(connection);
}

void connection_replace(struct connection *connection, int socket) {
    connection_reset(connection);
    connection_adopt(connection, socket);
}
