/* What hwloc does not tell of RDMA devices: their ports' rates and link layer, and which devices
 * only manage the NVSwitches of a B200 or B300 board. */
#ifndef COMM_TOPOLOGY_PORTS_H
#define COMM_TOPOLOGY_PORTS_H

#include "topology/machine.h"

/* Of a machine that is not here, only the PCI identities can tell anything. */
void ports_read(struct machine *machine, bool is_here);

/* Gives the identity and the link's speed of the PCI function at a folder of /sys, which may also
 * be that of its RDMA device. */
struct pci_node ports_read_function(const char *folder);

/* Gives the width of a PCI function's link on this machine, or zero if it is unknown. */
int ports_count_lanes(uint32_t address);

/* Whether a card's product data say that it manages NVSwitches. `folder` is a device's in
 * /sys/class/infiniband. Slow, as the card's firmware answers. */
bool ports_card_has_mark(const char *folder);

#endif
