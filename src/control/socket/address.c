#include "control/socket/address.h"
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

union address address_from_bytes(const void *bytes, size_t length, uint16_t port) {
    union address address = {
        .v6 = {.sin6_family = length == 4 ? AF_INET : AF_INET6, .sin6_port = htons(port)}};
    memcpy(length == 4 ? (void *)&address.v4.sin_addr : (void *)&address.v6.sin6_addr, bytes,
           length);
    return address;
}

union address address_from_socket(const struct sockaddr *any) {
    const struct sockaddr_in *v4 = (const struct sockaddr_in *)any;
    if (any->sa_family == AF_INET) return address_from_bytes(&v4->sin_addr, 4, ntohs(v4->sin_port));
    const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)any;
    size_t length = IN6_IS_ADDR_V4MAPPED(&v6->sin6_addr) ? 4 : 16;
    return address_from_bytes(v6->sin6_addr.s6_addr + 16 - length, length, ntohs(v6->sin6_port));
}

const uint8_t *address_bytes(const union address *address, size_t *length) {
    *length = address->any.sa_family == AF_INET ? 4 : address->any.sa_family == AF_INET6 ? 16 : 0;
    return *length == 4 ? (const uint8_t *)&address->v4.sin_addr : address->v6.sin6_addr.s6_addr;
}

union address address_as_destination(union address address) {
    if (address.any.sa_family == AF_INET && address.v4.sin_addr.s_addr == htonl(INADDR_ANY))
        address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr))
        address.v6.sin6_addr = in6addr_loopback;
    return address;
}

bool address_same_host(const union address *a, const union address *b) {
    size_t length, other_length;
    const uint8_t *bytes = address_bytes(a, &length), *other = address_bytes(b, &other_length);
    return length && length == other_length && memcmp(bytes, other, length) == 0;
}

bool address_is_loopback(const union address *address) {
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

void address_format_host(const union address *address, char text[INET6_ADDRSTRLEN]) {
    size_t length;
    if (!inet_ntop(address->any.sa_family, address_bytes(address, &length), text, INET6_ADDRSTRLEN))
        snprintf(text, INET6_ADDRSTRLEN, "nowhere");
}

void address_format(const union address *address, char text[ADDRESS_TEXT_BYTES]) {
    char host[INET6_ADDRSTRLEN];
    address_format_host(address, host);
    if (address->any.sa_family == AF_UNIX)
        snprintf(text, ADDRESS_TEXT_BYTES, "@%s", address->local.path + 1);
    else
        snprintf(text, ADDRESS_TEXT_BYTES, address->any.sa_family == AF_INET ? "%s:%d" : "[%s]:%d",
                 host, ntohs(address->v4.sin_port));
}
