/* Which RDMA devices of a machine are usable, and which of them a GPU should use. */
#ifndef COMM_TOPOLOGY_NICS_H
#define COMM_TOPOLOGY_NICS_H

#include "base/settings.h"
#include "topology/machine.h"

/* Gives each of the machine's devices its speed and its obstacle under these settings. */
void nics_judge(struct machine *machine, const struct settings *settings);

struct nearest_nics nics_nearest(const struct machine *machine, const struct machine_gpu *gpu);

/* The same among a transport's devices. `gpu` may be NULL, and `machine` too. Where a place is
 * unknown, gives the devices that fall to one of `ranks` if they are divided in order. */
struct nearest_nics nics_nearest_offered(const struct machine *machine,
                                         const struct machine_gpu *gpu,
                                         const struct offered_nic *offered, int count, int index,
                                         int ranks);

#endif
