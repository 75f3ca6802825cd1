/* The addresses and the port at which a listener can be reached. */
#ifndef COMM_CONTROL_SOCKET_ENDPOINT_H
#define COMM_CONTROL_SOCKET_ENDPOINT_H

#include "control/socket/auth.h"
#include "control/socket/interfaces.h"

enum { ENDPOINT_MAX_ADDRESSES = MAX_INTERFACES };

/* It is sent as it lies in memory, and any bytes are safe to read as one. */
struct endpoint {
    uint64_t name;    /* This public number tells the listener from another at the same address. */
    uint64_t salt;    /* This is part of the listener's key, and is told only to the other ranks. */
    uint64_t machine; /* This is the listener's endpoint_machine, or zero if that is unknown. */
    uint16_t port;
    uint8_t addresses[166]; /* Each is a length of 4 or 16 and then its bytes. The best is first. */
};

/* A number that is the same for the processes that share a kernel and a network namespace. */
uint64_t endpoint_machine(void);

/* Draws a random name and salt, and lists the interfaces' addresses. */
comm_result_t endpoint_create(struct endpoint *endpoint, const struct interfaces *interfaces);

/* Replaces the addresses by those of `host`. */
comm_result_t endpoint_resolve(struct endpoint *endpoint, const char *host);

/* Appends an address, unless it is listed already or the list is full. */
void endpoint_add_address(struct endpoint *endpoint, union address address);

/* Copies as many whole entries of `addresses` as fit into `bytes`. */
void endpoint_copy_addresses(const struct endpoint *endpoint, uint8_t *copy, size_t bytes);

/* Lists the addresses to try from this process, in order, and returns their number. */
int endpoint_addresses(const struct endpoint *endpoint, union address list[ENDPOINT_MAX_ADDRESSES]);

/* The address of the listener's abstract unix socket. */
union address endpoint_local_address(const struct endpoint *endpoint);

static inline struct auth_key endpoint_key(const struct endpoint *endpoint,
                                           struct auth_key secret) {
    return auth_derive_key(secret, &endpoint->salt, sizeof endpoint->salt);
}

#endif
