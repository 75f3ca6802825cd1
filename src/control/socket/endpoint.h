/* Where a listener can be reached, and the unique id, which says so of a rendezvous. */
#ifndef COMM_CONTROL_SOCKET_ENDPOINT_H
#define COMM_CONTROL_SOCKET_ENDPOINT_H

#include "base/settings.h"
#include "control/rendezvous/id_stamp.h"
#include "control/socket/auth.h"
#include "control/socket/interfaces.h"

enum { ENDPOINT_MAX_ADDRESSES = MAX_INTERFACES };

/* Travels as it is; any bytes are safe to read as one. */
struct endpoint {
    uint64_t name;    /* public: tells this listener from another at the same address */
    uint64_t salt;    /* told only to the communicator's ranks; part of the listener's key */
    uint64_t machine; /* endpoint_machine of its process, or zero if unknown */
    uint16_t port;
    uint8_t addresses[166]; /* best first: a length of 4 or 16, then that many bytes */
};

/* A unique id, decoded. */
struct unique_id {
    struct auth_key key;
    struct endpoint endpoint;
    char host[SETTING_TEXT_BYTES]; /* from COMM_ID, to be resolved; else empty */
    struct id_stamp stamp;         /* if it has a host */
};

/* The same for processes that share a kernel and a network namespace. */
uint64_t endpoint_machine(void);

/* Draws a name and a salt, and lists the interfaces' addresses. */
comm_result_t endpoint_create(struct endpoint *endpoint, const struct interfaces *interfaces);

/* Replaces the addresses by those of `host`. */
comm_result_t endpoint_resolve(struct endpoint *endpoint, const char *host);

/* Appends an address, unless it is listed already or the list is full. */
void endpoint_add_address(struct endpoint *endpoint, union address address);

/* The addresses to try from this process, in order. Gives their number. */
int endpoint_addresses(const struct endpoint *endpoint, union address list[ENDPOINT_MAX_ADDRESSES]);

/* The listener's abstract unix socket. */
union address endpoint_local_address(const struct endpoint *endpoint);

static inline struct auth_key endpoint_key(const struct endpoint *endpoint,
                                           struct auth_key secret) {
    return auth_derive_key(secret, &endpoint->salt, sizeof endpoint->salt);
}

/* The invitation that COMM_ID and COMM_SECRET make, but for its ticket. */
void unique_id_from_settings(struct unique_id *unique_id, const struct settings *settings);

/* False for an id that was made under COMM_ID without a COMM_SECRET. */
bool unique_id_has_secret(const struct unique_id *unique_id);

void unique_id_encode(const struct unique_id *unique_id, comm_unique_id_t *id);

/* False if the bytes are no id. */
bool unique_id_decode(struct unique_id *unique_id, const comm_unique_id_t *id);

#endif
