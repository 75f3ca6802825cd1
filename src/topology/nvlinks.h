/* A GPU's NVLinks, from the three sources there are: NVML, a file, and the GPU's model. */
#ifndef COMM_TOPOLOGY_NVLINKS_H
#define COMM_TOPOLOGY_NVLINKS_H

#include "topology/machine.h"

/* False, and `nvlinks` untouched, if NVML is missing or does not know the GPU. */
bool nvlinks_ask_nvml(struct nvlinks *nvlinks, const char *bus_id);

/* Whether NVML knows of a C2C link between the GPU and its processor. */
bool nvlinks_ask_nvml_for_c2c(const char *bus_id);

/* The GPU's NVLink domain. Its state is FABRIC_UNKNOWN if NVML is missing. */
struct fabric_info nvlinks_ask_nvml_for_fabric(const char *bus_id);

/* Counts links to the GPU at `address`. */
void nvlinks_add(struct nvlinks *nvlinks, uint32_t address, uint32_t gigabytes_s);

/* Fills in the machine's GPUs from its export's NVLink matrix. Without one, those that no
 * file has recorded get the links of their model. */
void nvlinks_read(struct machine *machine);

#endif
