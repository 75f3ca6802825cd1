/* The address of a socket, of any family that the control plane uses. */
#ifndef COMM_CONTROL_SOCKET_ADDRESS_H
#define COMM_CONTROL_SOCKET_ADDRESS_H

#include <netinet/in.h>
#include <stdbool.h>

enum { ADDRESS_TEXT_BYTES = 64 };

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct {
        sa_family_t family;
        char path[sizeof(struct sockaddr_in6) - sizeof(sa_family_t)];
    } local;
};

/* Takes an IPv4 or IPv6 address. An IPv4-mapped IPv6 address becomes a plain IPv4 address. */
union address address_from_socket(const struct sockaddr *any);

/* Makes an address from a host's 4 or 16 bytes and a port. */
union address address_from_bytes(const void *bytes, size_t length, uint16_t port);

/* Returns the host's bytes, and sets their number: 4, 16, or zero for a unix socket. */
const uint8_t *address_bytes(const union address *address, size_t *length);

/* Where a connection to `address` goes: to loopback for 0.0.0.0 and ::, else to itself. */
union address address_as_destination(union address address);

bool address_same_host(const union address *a, const union address *b);
bool address_is_loopback(const union address *address);

void address_format_host(const union address *address, char text[INET6_ADDRSTRLEN]);
void address_format(const union address *address, char text[ADDRESS_TEXT_BYTES]);

#endif
