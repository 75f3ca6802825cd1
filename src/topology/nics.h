/* Which RDMA devices of a machine are usable, and which of them a GPU should use. */
#ifndef COMM_TOPOLOGY_NICS_H
#define COMM_TOPOLOGY_NICS_H

#include "topology/machine.h"

/* Why verbs cannot use the device, or NULL if it can. */
const char *nics_obstacle(const struct machine_nic *nic, const struct settings *settings);

struct nearest_nics nics_nearest(const struct machine *machine, const struct machine_gpu *gpu,
                                 const struct settings *settings);

#endif
