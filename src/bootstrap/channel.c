#include "bootstrap/channel.h"
#include "core/system.h"
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>

/* The peer's kernel answers the probes, so a stopped process stays alive and a vanished host does
 * not. Sending restarts the count, so the worst case is twice SILENCE_S. */
enum { PROBE_AFTER_S = 3, SILENCE_S = 14, READ_BYTES = 4096 };

static comm_result_t buffer_reserve(struct buffer *buffer, size_t count) {
    if (buffer->capacity - buffer->end >= count) return COMM_SUCCESS;
    size_t size = buffer_size(buffer);
    if (buffer->start) memmove(buffer->bytes, buffer->bytes + buffer->start, size);
    buffer->start = 0;
    buffer->end = size;
    if (buffer->capacity - size >= count) return COMM_SUCCESS;
    size_t capacity = MAX(2 * buffer->capacity, size + count);
    char *grown = realloc(buffer->bytes, capacity);
    if (!grown) return system_out_of_memory(capacity, 1), COMM_ERROR_SYSTEM;
    buffer->bytes = grown;
    buffer->capacity = capacity;
    return COMM_SUCCESS;
}

comm_result_t buffer_append(struct buffer *buffer, const void *bytes, size_t count) {
    if (!count) return COMM_SUCCESS;
    COMM_TRY(buffer_reserve(buffer, count));
    memcpy(buffer->bytes + buffer->end, bytes, count);
    buffer->end += count;
    return COMM_SUCCESS;
}

void buffer_free(struct buffer *buffer) {
    free(buffer->bytes);
    *buffer = (struct buffer){0};
}

static void hang_up(struct channel *channel) {
    if (channel->state == CHANNEL_OPEN) socket_close(&channel->socket);
    dial_free(channel->dial);
    channel->dial = NULL;
}

static void end(struct channel *channel, comm_result_t ending) {
    hang_up(channel);
    channel->state = CHANNEL_ENDED;
    channel->ending = ending;
    snprintf(channel->reason, sizeof channel->reason, "%s", error_message());
}

/* Closing over unread input would reset the connection and lose what is on its way out. The bound
 * is for a peer that keeps sending. */
static void discard_input(int socket) {
    char unread[4096];
    for (int i = 0; i < 4096 && recv(socket, unread, sizeof unread, MSG_DONTWAIT) > 0; i++)
        continue;
}

void channel_close(struct channel *channel) {
    if (channel->state == CHANNEL_OPEN) discard_input(channel->socket);
    hang_up(channel);
    buffer_free(&channel->input);
    buffer_free(&channel->output);
    *channel = (struct channel){0};
}

static void flush(struct channel *channel) {
    struct buffer *output = &channel->output;
    if (channel->state != CHANNEL_OPEN || !buffer_size(output)) return;
    ssize_t sent =
        send(channel->socket, output->bytes + output->start, buffer_size(output), MSG_NOSIGNAL);
    if (sent >= 0) output->start += sent;
    /* The peer's last words are still to be read, so it is the reading that ends a channel. */
    else if (errno != EAGAIN)
        output->start = output->end;
}

void channel_dial(struct channel *channel, const struct contact *contact, struct key secret,
                  struct greeting greeting) {
    channel->state = CHANNEL_DIALING;
    comm_result_t result = dial_start(&channel->dial, contact, secret, greeting);
    if (result != COMM_SUCCESS) end(channel, result);
}

void channel_adopt(struct channel *channel, int socket) {
    hang_up(channel);
    socket_set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, SILENCE_S - PROBE_AFTER_S);
    socket_set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_S * 1000);
    channel->state = CHANNEL_OPEN;
    channel->was_open = true;
    channel->socket = socket;
    flush(channel);
}

static void send_frame(struct channel *channel, enum message_type type, const void *first,
                       size_t first_bytes, const void *second, size_t second_bytes) {
    if (channel->state == CHANNEL_ENDED) return;
    struct frame_header header = {type, first_bytes + second_bytes};
    if (buffer_append(&channel->output, &header, sizeof header) ||
        buffer_append(&channel->output, first, first_bytes) ||
        buffer_append(&channel->output, second, second_bytes))
        end(channel, COMM_ERROR_SYSTEM);
    flush(channel);
}

void channel_send(struct channel *channel, enum message_type type, const void *body) {
    send_frame(channel, type, body, wire_body_bytes(type), NULL, 0);
}

void channel_send_blocks(struct channel *channel, const void *first, size_t first_bytes,
                         const void *second, size_t second_bytes) {
    send_frame(channel, MESSAGE_GATHER, first, first_bytes, second, second_bytes);
}

static comm_result_t read_more(struct channel *channel) {
    struct buffer *input = &channel->input;
    COMM_TRY(buffer_reserve(input, READ_BYTES));
    size_t room = input->capacity - input->end;
    ssize_t got = recv(channel->socket, input->bytes + input->end, room, 0);
    if (got > 0) input->end += got;
    if (got > 0 || (got < 0 && errno == EAGAIN)) return COMM_SUCCESS;
    if (got == 0 || errno == ECONNRESET || errno == EPIPE)
        return error_set(COMM_ERROR_REMOTE, "its connection closed");
    return error_set(COMM_ERROR_TIMEOUT, "its host has not answered for %d s", SILENCE_S);
}

static comm_result_t take_message(struct channel *channel, struct message *message) {
    struct buffer *input = &channel->input;
    if (!buffer_size(input)) return COMM_IN_PROGRESS;
    COMM_TRY(wire_decode(message, input->bytes + input->start, buffer_size(input)));
    input->start += sizeof(struct frame_header) + message->bytes;
    return COMM_SUCCESS;
}

bool channel_receive(struct channel *channel, const struct poller *poller,
                     struct message *message) {
    comm_result_t result = COMM_IN_PROGRESS;
    if (channel->state == CHANNEL_DIALING) {
        int socket = -1;
        result = dial_step(channel->dial, poller, &socket);
        if (result == COMM_SUCCESS) {
            channel_adopt(channel, socket);
            return false;
        }
    } else if (channel->state == CHANNEL_OPEN) {
        /* One read a round, so that a busy peer cannot starve the others. */
        if (!channel->has_read && poller_is_ready(poller, channel->socket)) {
            channel->has_read = true;
            flush(channel);
            result = read_more(channel);
        }
        if (result == COMM_SUCCESS || result == COMM_IN_PROGRESS)
            result = take_message(channel, message);
    }
    if (result == COMM_SUCCESS) return true;
    if (result != COMM_IN_PROGRESS) end(channel, result);
    channel->has_read = false;
    return false;
}

bool channel_is_flushed(const struct channel *channel) {
    if (channel->state != CHANNEL_OPEN) return channel->state == CHANNEL_ENDED;
    int unsent = 0;
    ioctl(channel->socket, SIOCOUTQNSD, &unsent);
    return !buffer_size(&channel->output) && !unsent;
}

void channel_watch(const struct channel *channel, struct poller *poller) {
    if (channel->state == CHANNEL_DIALING) dial_watch(channel->dial, poller);
    if (channel->state == CHANNEL_OPEN)
        poller_watch(poller, channel->socket,
                     POLLIN | (buffer_size(&channel->output) ? POLLOUT : 0));
}
