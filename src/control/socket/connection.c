#include "control/socket/connection.h"
#include "base/system.h"
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/param.h>

/* For those that do not heal. The peer's kernel answers the probes, so a stopped process stays
 * alive and a vanished host does not. */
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

/* Closing over unread input would reset the connection and lose what is on its way out. The bound
 * is for a peer that keeps sending. */
static void discard_input(int socket) {
    char unread[4096];
    for (int i = 0; i < 4096 && recv(socket, unread, sizeof unread, MSG_DONTWAIT) > 0; i++)
        continue;
}

void connection_close(struct connection *connection) {
    if (connection->state == CONNECTION_OPEN) discard_input(connection->socket);
    close_socket(connection);
    buffer_free(&connection->input);
    buffer_free(&connection->output);
    *connection = (struct connection){0};
}

/* ---- Sending ---- */

static bool awaits_mark(const struct connection *connection) {
    return connection->is_resumable && connection->mark_bytes < sizeof connection->mark;
}

static bool has_bytes_to_write(const struct connection *connection) {
    return connection->written < buffer_size(&connection->output) &&
           !(connection->was_broken && awaits_mark(connection));
}

static void forget(struct connection *connection, size_t bytes) {
    connection->output.start += bytes;
    connection->forgotten += bytes;
}

static void flush(struct connection *connection) {
    struct buffer *output = &connection->output;
    if (connection->state != CONNECTION_OPEN || !has_bytes_to_write(connection)) return;
    size_t bytes = buffer_size(output) - connection->written;
    ssize_t sent =
        send(connection->socket, output->bytes + output->end - bytes, bytes, MSG_NOSIGNAL);
    if (sent >= 0) connection->written += sent;
    /* The peer's last words are still to be read, so it is the reading that ends a connection. */
    else if (errno != EAGAIN && !connection->send_error)
        connection->send_error = errno;
    if (awaits_mark(connection)) return;
    size_t kept = connection->is_resumable ? socket_unacknowledged(connection->socket) : 0;
    kept = MIN(kept, connection->written);
    forget(connection, connection->written - kept);
    connection->written = kept;
}

static void send_frame(struct connection *connection, enum message_type type, const void *first,
                       size_t first_bytes, const void *second, size_t second_bytes) {
    if (connection->state == CONNECTION_ENDED) return;
    struct frame_header header = {type, first_bytes + second_bytes};
    if (buffer_append(&connection->output, &header, sizeof header) ||
        buffer_append(&connection->output, first, first_bytes) ||
        buffer_append(&connection->output, second, second_bytes))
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
    return connection->written == buffer_size(&connection->output) &&
           !(may_be_lost ? socket_unacknowledged : socket_unsent)(connection->socket);
}

void connection_acknowledge(const struct connection *connection) {
    if (connection->state == CONNECTION_OPEN)
        socket_set_option(connection->socket, IPPROTO_TCP, TCP_QUICKACK, 1);
}

/* ---- Receiving ---- */

static comm_result_t go_on_from_mark(struct connection *connection) {
    if (!connection->was_broken) return COMM_SUCCESS;
    if (connection->mark - connection->forgotten > buffer_size(&connection->output))
        return error_set(COMM_ERROR_TIMEOUT, "its connection broke, and could not be resumed");
    forget(connection, connection->mark - connection->forgotten);
    flush(connection);
    return COMM_SUCCESS;
}

/* Sets `*error` to 0 if it read something, else to EAGAIN or to why the socket has ended: EPIPE if
 * the other end closed it. */
static comm_result_t read_more(struct connection *connection, int *error) {
    struct buffer *input = &connection->input;
    COMM_TRY(buffer_reserve(input, READ_BYTES));
    bool is_mark = awaits_mark(connection);
    ssize_t got =
        is_mark
            ? recv(connection->socket, (char *)&connection->mark + connection->mark_bytes,
                   sizeof connection->mark - connection->mark_bytes, 0)
            : recv(connection->socket, input->bytes + input->end, input->capacity - input->end, 0);
    *error = got > 0                  ? 0
             : got < 0                ? errno
             : connection->send_error ? connection->send_error
                                      : EPIPE;
    if (got <= 0) return COMM_SUCCESS;
    if (is_mark) {
        connection->mark_bytes += got;
        return awaits_mark(connection) ? COMM_SUCCESS : go_on_from_mark(connection);
    }
    input->end += got;
    connection->received += got;
    return COMM_SUCCESS;
}

static void set_broken(struct connection *connection, bool was_silent) {
    socket_reset(&connection->socket);
    connection->state = CONNECTION_BROKEN;
    connection->was_broken = true;
    connection->was_silent = was_silent;
    connection->broken_ms = system_now_ms();
    connection->written = 0;
}

/* One read a round, so that a busy peer cannot starve the others. */
static comm_result_t step_socket(struct connection *connection) {
    int error = 0;
    flush(connection);
    if (awaits_mark(connection)) COMM_TRY(read_more(connection, &error));
    if (!error) COMM_TRY(read_more(connection, &error));
    if (!error || error == EAGAIN) return COMM_SUCCESS;
    bool is_reset = error == ECONNRESET || error == ECONNABORTED;
    if (connection->is_resumable && error != EPIPE) {
        set_broken(connection, !is_reset);
        return COMM_SUCCESS;
    }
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
    struct buffer *input = &connection->input;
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

/* The other end has stopped writing to the old socket, or it would not have dialed. */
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
    connection->mark_bytes = connection->send_error = 0;
    connection->is_ping = false;
    socket_watch_host(socket);
    if (!connection->is_resumable) {
        socket_set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_S);
        socket_set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_S * 1000);
    } else if (!socket_send_whole(socket, &connection->received, sizeof connection->received)) {
        connection->send_error = ECONNRESET;
    }
    flush(connection);
}
