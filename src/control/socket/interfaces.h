/* Lists this host's network interfaces that COMM_SOCKET_IFNAME allows, with the best first. */
#ifndef COMM_CONTROL_SOCKET_INTERFACES_H
#define COMM_CONTROL_SOCKET_INTERFACES_H

#include "comm.h"
#include "control/socket/address.h"
#include <net/if.h>

enum { MAX_INTERFACES = 24 };

#define INTERFACE_ADVICE "Set COMM_SOCKET_IFNAME to an interface that the hosts share."

/* A later class is preferred. The unlikely ones are container bridges, interfaces without a
 * carrier, and self-assigned addresses. */
enum interface_class {
    INTERFACE_UNUSABLE,
    INTERFACE_LOOPBACK,
    INTERFACE_UNLIKELY,
    INTERFACE_IPV6,
    INTERFACE_IPV4
};

/* One address of an interface. */
struct interface {
    char name[IF_NAMESIZE];
    union address address, netmask;
    enum interface_class preference;
    long megabits;
};

struct interfaces {
    int count;
    struct interface list[MAX_INTERFACES];
};

/* Loopback is listed only if there is nothing else. Finding none is an error. */
comm_result_t interfaces_list(struct interfaces *interfaces, const char *allowed);

/* Returns a positive number if `a` is better, a negative one if `b` is, and otherwise zero. */
int interfaces_compare(const struct interface *a, const struct interface *b);

bool interfaces_is_on_subnet(const struct interface *interface, const union address *address);

/* The interface that has this address, or NULL. */
const struct interface *interfaces_find(const struct interfaces *interfaces,
                                        const union address *address);

#endif
