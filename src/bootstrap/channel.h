/* A connection that carries messages and never blocks, from its dial to its end. */
#ifndef COMM_BOOTSTRAP_CHANNEL_H
#define COMM_BOOTSTRAP_CHANNEL_H

#include "bootstrap/dial.h"

/* A queue of bytes. Starts zeroed. */
struct buffer {
    char *bytes;
    size_t start, end, capacity;
};

static inline size_t buffer_size(const struct buffer *buffer) {
    return buffer->end - buffer->start;
}
comm_result_t buffer_append(struct buffer *buffer, const void *bytes, size_t count);
void buffer_free(struct buffer *buffer);

enum channel_state { CHANNEL_UNUSED, CHANNEL_DIALING, CHANNEL_OPEN, CHANNEL_ENDED };

/* Starts zeroed. Messages may be sent before it is open, and wait until it is. */
struct channel {
    enum channel_state state;
    struct dial *dial;
    int socket;
    bool was_open, has_read;
    struct buffer input, output;
    comm_result_t ending; /* classed as by dial_step */
    char reason[ERROR_MESSAGE_BYTES / 2];
};

void channel_dial(struct channel *channel, const struct contact *contact, struct key secret,
                  struct greeting greeting);
void channel_adopt(struct channel *channel, int socket);

/* `body` is the struct that goes with `type`. */
void channel_send(struct channel *channel, enum message_type type, const void *body);

/* Sends a MESSAGE_GATHER made of two pieces. */
void channel_send_blocks(struct channel *channel, const void *first, size_t first_bytes,
                         const void *second, size_t second_bytes);

/* Moves the channel on. Call it until it gives no more; a message lasts until the next call. */
bool channel_receive(struct channel *channel, const struct poller *poller, struct message *message);

/* Whether everything sent has left this host, or never will. */
bool channel_is_flushed(const struct channel *channel);

void channel_watch(const struct channel *channel, struct poller *poller);

/* Leaves the channel zeroed. */
void channel_close(struct channel *channel);

#endif
