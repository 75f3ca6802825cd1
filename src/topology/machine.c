#include "topology/machine.h"

const struct machine_gpu *machine_find_gpu(const struct machine *machine, const char *bus_id) {
    uint32_t address;
    if (!pci_parse_address(bus_id, &address)) return NULL;
    for (int i = 0; i < machine->gpu_count; i++)
        if (machine->gpus[i].place.address == address) return &machine->gpus[i];
    return NULL;
}
