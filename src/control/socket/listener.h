/* Accepts connections, and passes on only those whose other end knows the secret. */
#ifndef COMM_CONTROL_SOCKET_LISTENER_H
#define COMM_CONTROL_SOCKET_LISTENER_H

#include "control/socket/endpoint.h"
#include "control/socket/socket.h"

enum { LISTENER_MAX_PENDING = 128 };

struct listener;

/* Takes over a socket whose other end has authenticated with `key`. */
typedef void listener_admit(void *context, int socket, const struct greeting *greeting,
                            struct auth_key key);

/* Finds the key, among several, with which a hello was made. Returns false if there is none. */
typedef bool listener_recognise(void *context, const struct challenge *challenge,
                                const struct hello *hello, struct auth_key *key);

struct listener_options {
    struct auth_key secret;
    listener_recognise *recognise; /* Unless this is NULL, it is used in place of `secret`. */
    const int *port_range;         /* These are the first and last port, or zeros for any. */
    int reserved_port;             /* This port is left for another listener. */
    bool also_local;               /* It listens on the endpoint's unix socket too. */
    bool only_listed;              /* It listens only on loopback and the endpoint's addresses. */
    listener_admit *admit;
    void *context;
};

/* Sets the endpoint's port. */
comm_result_t listener_open(struct listener **opened, struct endpoint *endpoint,
                            const struct listener_options *options);

/* These three accept NULL. An error says that this process cannot take another connection. */
comm_result_t listener_step(struct listener *listener, const struct poller *poller);
void listener_watch(const struct listener *listener, struct poller *poller);
void listener_close(struct listener *listener);

#endif
