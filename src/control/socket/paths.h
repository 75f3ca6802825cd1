/* The pairs of interfaces by which this host reaches another. No two of them share one. */
#ifndef COMM_CONTROL_SOCKET_PATHS_H
#define COMM_CONTROL_SOCKET_PATHS_H

#include "control/socket/endpoint.h"

struct interface_pair {
    const struct interface *from; /* NULL if the routing table is left to choose */
    union address to;
    bool is_on_link; /* no router lies between */
    bool is_pinned;  /* another interface is on the subnet, and the routing table may prefer it */
};

struct paths {
    int count;
    int equal; /* the first so many are the fastest */
    struct interface_pair list[];
};

/* The caller frees `*found`, which points into `interfaces`. There are none within a machine. */
comm_result_t paths_find(struct paths **found, const struct interfaces *interfaces,
                         const struct endpoint *endpoint);

/* Makes a socket that has yet to connect leave by the path's interface. Gives 0 or an errno. */
int paths_pin_socket(const struct interface_pair *path, int socket);

#endif
