/* The handshake by which both ends of a connection show that they know a secret without sending it.
 *
 * The listener sends a challenge, and the connector answers with a hello that carries its message
 * authentication code (MAC). Only then does the listener send its own MAC, so a stranger learns
 * nothing. The handshake is the same in every wire version. */
#ifndef COMM_CONTROL_SOCKET_AUTH_H
#define COMM_CONTROL_SOCKET_AUTH_H

#include <stddef.h>
#include <stdint.h>

#define AUTH_MAGIC 0x0a6d6d6f6362696cULL /* "libcomm\n" */

struct auth_key {
    uint64_t words[2];
};

struct challenge {
    uint64_t magic, name, nonce;
};

/* What a connection is for. */
enum purpose {
    PURPOSE_JOIN,       /* A rank joins a rendezvous. */
    PURPOSE_CALLBACK,   /* The rendezvous delivers its result to a rank. */
    PURPOSE_NEIGHBOUR,  /* A rank connects to the one that is 2^tag ranks ahead. */
    PURPOSE_RING,       /* A rank connects to the next one that has not left. */
    PURPOSE_PROBE,      /* A rank asks for another's progress, and may close without a goodbye. */
    PURPOSE_SOCKET,     /* The socket is handed to a transport. */
    PURPOSE_DESCRIPTOR, /* A rank fetches the descriptor that is offered under the tag. */
    PURPOSE_PING,       /* A rank checks that another is alive. The connection closes at once. */
    PURPOSE_CONSENSUS,  /* The connection carries one request of Paxos, and its reply. */
    PURPOSE_STATUS,     /* An observer asks for a status report, with the observers' secret. */
    PURPOSE_BYTES,      /* A rank fetches the bytes that are offered under the tag. */
};

struct greeting {
    uint32_t purpose;
    int32_t rank;
    uint64_t tag;
};

struct hello {
    struct greeting greeting;
    uint64_t nonce, mac;
};

enum auth_side { AUTH_CONNECTOR, AUTH_LISTENER };

/* SipHash-2-4, a keyed hash made to authenticate short messages. */
uint64_t auth_hash(struct auth_key key, const void *message, size_t bytes);

/* Makes a key that cannot be found without both `key` and `salt`. */
struct auth_key auth_derive_key(struct auth_key key, const void *salt, size_t bytes);

/* The MAC that one side sends in the handshake. */
uint64_t auth_mac(struct auth_key key, enum auth_side side, const struct challenge *challenge,
                  const struct hello *hello);

/* The observers' secret, which is good only for PURPOSE_STATUS. */
static inline struct auth_key auth_observer_secret(struct auth_key secret) {
    return auth_derive_key(secret, "status", sizeof "status");
}

#endif
