/* Showing knowledge of a secret without sending it. */
#ifndef COMM_CONTROL_SOCKET_AUTH_H
#define COMM_CONTROL_SOCKET_AUTH_H

#include <stddef.h>
#include <stdint.h>

struct auth_key {
    uint64_t words[2];
};

/* SipHash-2-4, a keyed hash made to authenticate short messages. */
uint64_t auth_hash(struct auth_key key, const void *message, size_t bytes);

/* A key that takes both `key` and `salt` to know. */
struct auth_key auth_derive_key(struct auth_key key, const void *salt, size_t bytes);

#endif
