/* Builds a machine from hwloc or from a file, and describes a GPU's place in it. */
#ifndef COMM_TOPOLOGY_DISCOVERY_H
#define COMM_TOPOLOGY_DISCOVERY_H

#include "topology/machine.h"

/* Discovers this machine if `file` is "". Else reads a file that describes this machine, if
 * `is_here`, or another. A file that records several hosts gives its first. */
comm_result_t machine_load(struct machine **machine, const char *file, bool is_here);

/* Reads any of those hosts, which is not this machine. */
comm_result_t machine_load_recorded(struct machine **machine, const char *file, int host);
void machine_destroy(struct machine *machine);

/* Fills in what facts_detect does, for the GPU at facts->bus_id, once nics_judge has run. If that
 * GPU is `present` here, NVML supplies the NVLinks that the description lacks. False for a
 * GPU that may have NVLinks of which nothing tells. */
bool machine_describe(const struct machine *machine, struct rank_facts *facts, bool present);

#endif
