/* How quick each class of link is, for the sizes of a plan and the costs of its algorithms. */
#ifndef COMM_TOPOLOGY_SPEEDS_H
#define COMM_TOPOLOGY_SPEEDS_H

#include "topology/plan_data.h"

/* The payload that one thread block sends on, in a large ring all-reduce. A little under what ranks
 * that share an H100 reach. */
enum { BLOCK_GIGABYTES_S = 19 };

/* The arrays have the bandwidth protocol's figure first, and then the latency protocol's. */
struct link_speed {
    float start_us;       /* of any operation */
    float hop_us[2];      /* from a send to its receive */
    float peer_us;        /* for each further peer that a rank serves in one hop */
    float gigabytes_s[2]; /* of payload that one rank sends; over the network, one host */
};

/* `spread` is the share of the rings' NVLinks and NICs that the traffic uses. */
struct link_speed speeds_of(const struct plan *plan, enum path path, float spread);

#endif
