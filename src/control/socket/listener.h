/* Accepting connections, of which only those that prove the secret get any further. */
#ifndef COMM_CONTROL_SOCKET_LISTENER_H
#define COMM_CONTROL_SOCKET_LISTENER_H

#include "control/socket/wire.h"
#include "control/sockets.h"

enum { LISTENER_MAX_PENDING = 128 };

struct listener;

/* Takes over a socket whose other end has proved `key`. */
typedef void listener_admit(void *context, int socket, const struct greeting *greeting,
                            struct auth_key key);

/* Finds the key, among several, that a hello proves. */
typedef bool listener_recognise(void *context, const struct challenge *challenge,
                                const struct hello *hello, struct auth_key *key);

struct listener_options {
    struct auth_key secret;
    listener_recognise *recognise; /* may be NULL; else it replaces `secret` */
    const int *port_range;         /* two ports, inclusive; zeros for any */
    int reserved_port;             /* is left for another listener */
    bool also_local;               /* listens on the contact's unix socket too */
    bool only_listed;              /* on loopback and the contact's addresses, not on all */
    listener_admit *admit;
    void *context;
};

/* Sets the contact's port. */
comm_result_t listener_open(struct listener **opened, struct endpoint *endpoint,
                            const struct listener_options *options);

/* These three accept NULL. An error says that this process cannot take another connection. */
comm_result_t listener_step(struct listener *listener, const struct poller *poller);
void listener_watch(const struct listener *listener, struct poller *poller);
void listener_close(struct listener *listener);

#endif
