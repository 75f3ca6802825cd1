/* Finds the pairs of interfaces by which this host reaches another. No two pairs share one. */
#ifndef COMM_CONTROL_SOCKET_PATHS_H
#define COMM_CONTROL_SOCKET_PATHS_H

#include "control/socket/endpoint.h"

struct interface_pair {
    const struct interface *from; /* This is NULL if the routing table is left to choose. */
    union address to;
    bool is_on_link; /* No router lies between the two. */
    bool is_pinned;  /* The routing table may prefer another interface, allowed or not. */
};

struct paths {
    int count;
    int fastest_count; /* The list starts with this many paths of the same, highest speed. */
    struct interface_pair list[];
};

/* The caller frees `*found`, which points into `interfaces`. There are no paths within a machine.
 */
comm_result_t paths_find(struct paths **found, const struct interfaces *interfaces,
                         const struct endpoint *endpoint);

/* Makes a socket that has yet to connect leave by the path's interface. Returns 0 or an errno. */
int paths_pin_socket(const struct interface_pair *path, int socket);

#endif
