/* Warns of a GPU or a NIC whose links are slower than those of others like it. A collective goes at
 * the pace of its slowest rank, so one such part slows the whole job. */
#ifndef COMM_TOPOLOGY_SLOW_LINKS_H
#define COMM_TOPOLOGY_SLOW_LINKS_H

#include "topology/plan_data.h"

/* Every rank of a host calls these, and one reports. A process that has seen a fault, in whatever
 * communicator, never reports it again. */

/* Compares the host's GPUs and planned NICs with those of all ranks. */
void slow_links_check_plan(const struct plan *plan, int rank);

/* Compares the devices that a transport offers with each other. */
void slow_links_check_offered(const struct rank_facts *facts, int rank,
                              const struct offered_nic *nics, int count);

#endif
