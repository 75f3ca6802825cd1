/* A connection that carries messages and never blocks, from its dial to its end.
 *
 * One that `is_resumable` outlives its sockets. Each end keeps what it has sent until the other's
 * kernel has acknowledged it, and reads a socket dry before it lets go. On a new socket each first
 * says how many bytes it has received, and the other goes on from there. */
#ifndef COMM_CONTROL_SOCKET_CONNECTION_H
#define COMM_CONTROL_SOCKET_CONNECTION_H

#include "base/buffer.h"
#include "control/socket/connector.h"
#include "control/socket/wire.h"

enum connection_state {
    CONNECTION_UNUSED,
    CONNECTION_CONNECTING,
    CONNECTION_OPEN,
    CONNECTION_BROKEN, /* it heals, and has neither a socket nor a dial */
    CONNECTION_ENDED
};

/* Starts zeroed, but for `is_resumable`. Messages may be sent while it is not open, and wait. */
struct connection {
    bool is_resumable;
    enum connection_state state;
    struct connector *connector;
    int socket;
    bool was_open, has_read;
    struct buffer input, output;
    size_t written; /* of the output, to the present socket */
    int send_error; /* a send takes the socket's error, and leaves a read to find a plain end */
    comm_result_t end_result; /* classed as by connector_step */
    char reason[ERROR_MESSAGE_BYTES / 2];

    /* For healing. */
    uint64_t received, forgotten; /* bytes of all time; the second are those before the output */
    uint64_t mark;                /* the other end's `received` */
    size_t mark_bytes;
    bool was_broken, was_silent;
    bool is_ping;      /* its dial is only to see that the other end lives */
    int64_t broken_ms; /* or when it last had a ping answered */
    union address last_peer;
};

void connection_connect(struct connection *connection, const struct endpoint *endpoint,
                        struct auth_key secret, struct greeting greeting,
                        const struct connector_options *options);

/* Takes over `socket`, in place of any that it has. */
void connection_adopt(struct connection *connection, int socket);

/* `body` is the struct that goes with `type`. */
void connection_send(struct connection *connection, enum message_type type, const void *body);

/* Sends a MESSAGE_DATA made of two pieces. */
void connection_send_data(struct connection *connection, const void *first, size_t first_bytes,
                          const void *second, size_t second_bytes);

/* Moves the connection on. Call it until it gives no more; a message lasts until the next call. */
bool connection_receive(struct connection *connection, const struct poller *poller,
                        struct message *message);

/* Whether everything sent has left this host, or never will. If it heals, it must have arrived. */
bool connection_is_flushed(const struct connection *connection);

/* Spares the other end the wait for a delayed acknowledgement. */
void connection_acknowledge(const struct connection *connection);

void connection_watch(const struct connection *connection, struct poller *poller);

/* With the pending message as the reason. */
void connection_end(struct connection *connection, comm_result_t end_result);

/* Leaves the connection zeroed. */
void connection_close(struct connection *connection);

#endif
