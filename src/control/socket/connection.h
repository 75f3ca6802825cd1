/* A non-blocking connection that carries the control plane's messages.
 *
 * A resumable connection outlives its sockets, as resumable_stream.h describes. On every socket,
 * each end first sends the number of bytes that it has received so far. */
#ifndef COMM_CONTROL_SOCKET_CONNECTION_H
#define COMM_CONTROL_SOCKET_CONNECTION_H

#include "control/socket/connector.h"
#include "control/socket/resumable_stream.h"
#include "control/socket/wire.h"

enum connection_state {
    CONNECTION_UNUSED,
    CONNECTION_CONNECTING,
    CONNECTION_OPEN,
    CONNECTION_BROKEN, /* It is resumable, and has neither a socket nor a connector at present. */
    CONNECTION_ENDED
};

/* It starts zeroed, except for `is_resumable`. Messages that are sent while it is not open wait. */
struct connection {
    bool is_resumable;
    enum connection_state state;
    struct connector *connector;
    int socket;
    struct resumable_stream stream;
    bool was_open;
    bool has_read; /* The socket has been read in this round of connection_receive calls. */
    /* A failed send clears the socket's error, after which a read sees an orderly close. So the
     * error is kept here. */
    int send_error;
    comm_result_t end_result; /* This says why it ended, in the same way as connector_step. */
    bool was_reset; /* It ended by a reset, which does not show that the other end has gone. */
    char reason[ERROR_MESSAGE_BYTES / 2];

    /* The rest is for resuming. */
    uint64_t peer_offset;     /* The peer had received this many bytes when the socket opened. */
    size_t peer_offset_bytes; /* This much of that number has arrived. */
    bool was_broken;          /* At least one of its sockets has broken. */
    bool was_silent;          /* The last socket broke by silence, and not by a reset. */
    bool is_ping;             /* The latest connector only checks that the peer is alive. */
    int64_t broken_ms;        /* The socket broke, or a ping was last answered, at this time. */
    union address last_peer;  /* The last socket led to this address. */
};

void connection_connect(struct connection *connection, const struct endpoint *endpoint,
                        struct auth_key secret, struct greeting greeting,
                        const struct connector_options *options);

/* Takes over `socket`, in place of any that the connection has. */
void connection_adopt(struct connection *connection, int socket);

/* Starts anew on `socket`, and resets the one before. The connection must not be resumable. */
void connection_replace(struct connection *connection, int socket);

/* `body` is the struct that goes with `type`. */
void connection_send(struct connection *connection, enum message_type type, const void *body);

/* Sends one MESSAGE_DATA that is made of two pieces. */
void connection_send_data(struct connection *connection, const void *first, size_t first_bytes,
                          const void *second, size_t second_bytes);

/* Makes progress on the connection, and returns true with each message that has arrived. Call it
 * until it returns false. A message is valid until the next call. */
bool connection_receive(struct connection *connection, const struct poller *poller,
                        struct message *message);

/* Whether everything that was sent has left this host, or never will. For a resumable connection to
 * another host, it must also have been acknowledged. */
bool connection_is_flushed(const struct connection *connection);

/* Acknowledges what has arrived at once, so that the other end need not wait for a delayed ACK. */
void connection_acknowledge(const struct connection *connection);

void connection_watch(const struct connection *connection, struct poller *poller);

/* Ends the connection, with the pending message as the reason. */
void connection_end(struct connection *connection, comm_result_t end_result);

/* Frees what the connection holds, and leaves it zeroed. */
void connection_close(struct connection *connection);

/* Does the same, but the other end sees a reset, and so does not take this process for dead. */
void connection_reset(struct connection *connection);

#endif
