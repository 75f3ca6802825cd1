/* A GPU's NVLinks, from the three sources there are: NVML, an export, and the GPU's model. */
#ifndef COMM_TOPOLOGY_NVLINKS_H
#define COMM_TOPOLOGY_NVLINKS_H

#include "topology/machine.h"

/* False, and `nvlinks` untouched, if NVML is missing or does not know the GPU. */
bool nvlinks_ask_nvml(struct nvlinks *nvlinks, const char *bus_id);

/* Fills in every GPU of the machine from its NVLink matrix, or without one, from the model. */
void nvlinks_read(struct machine *machine);

#endif
