#include "topology/discovery.h"
#include "base/error.h"
#include "base/system.h"
#include "topology/hwloc_tree.h"
#include "topology/nccl_xml.h"
#include "topology/nics.h"
#include "topology/nvlinks.h"
#include "topology/ports.h"
#include "topology/xml_file.h"
#include <stdlib.h>

/* `text` is that of the file, or NULL without one. */
static comm_result_t list_devices(struct machine *machine, const char *file, char *text,
                                  bool is_here, int host) {
    machine->recorded_hosts = 1;
    machine->is_partial = text && nccl_xml_recognise(text);
    if (is_here || !machine->is_partial)
        COMM_TRY(hwloc_tree_load(&machine->topology, file, machine->is_partial ? NULL : text));
    int room = 1 + (machine->topology ? hwloc_tree_count(machine->topology) : 0) +
               (machine->is_partial ? NCCL_XML_MAX_ELEMENTS : 0);
    COMM_TRY(SYSTEM_ALLOCATE(machine->tree.nodes, room));
    COMM_TRY(SYSTEM_ALLOCATE(machine->gpus, room));
    COMM_TRY(SYSTEM_ALLOCATE(machine->nics, room));
    machine->tree.nodes[machine->tree.count++] = (struct pci_node){.socket = -1, .numa_node = -1};
    if (machine->topology) hwloc_tree_list(machine);
    return machine->is_partial ? nccl_xml_apply(machine, file, text, host) : COMM_SUCCESS;
}

static comm_result_t fill(struct machine *machine, const char *file, bool is_here, int host) {
    char *text = NULL;
    if (*file) COMM_TRY(xml_file_read(&text, file));
    comm_result_t result = list_devices(machine, file, text, is_here, host);
    free(text);
    COMM_TRY(result);
    for (int i = 0; i < machine->gpu_count; i++)
        machine->gpus[i].place = pci_tree_place(machine->gpus[i].function);
    for (int i = 0; i < machine->nic_count; i++)
        machine->nics[i].place = pci_tree_place(machine->nics[i].function);
    ports_read(machine, is_here);
    nvlinks_read(machine);
    return COMM_SUCCESS;
}

static comm_result_t load(struct machine **machine, const char *file, bool is_here, int host) {
    COMM_TRY(SYSTEM_ALLOCATE(*machine, 1));
    comm_result_t result = fill(*machine, file, is_here, host);
    if (result != COMM_SUCCESS) {
        machine_destroy(*machine);
        *machine = NULL;
    }
    return result;
}

comm_result_t machine_load(struct machine **machine, const char *file, bool is_here) {
    return load(machine, file, is_here, 0);
}

comm_result_t machine_load_recorded(struct machine **machine, const char *file, int host) {
    return load(machine, file, false, host);
}

void machine_destroy(struct machine *machine) {
    if (!machine) return;
    if (machine->topology) hwloc_topology_destroy(machine->topology);
    free(machine->tree.nodes);
    free(machine->gpus);
    free(machine->nics);
    free(machine);
}

bool machine_describe(const struct machine *machine, struct rank_facts *facts, bool present) {
    const struct machine_gpu *gpu = machine_find_gpu(machine, facts->bus_id);
    facts->is_placed = gpu != NULL;
    facts->place = gpu ? gpu->place : (struct place){.socket = -1, .numa_node = -1};
    pci_parse_address(facts->bus_id, &facts->place.address);
    facts->nvlinks = gpu ? gpu->nvlinks : (struct nvlinks){0};
    facts->nics = gpu ? nics_nearest(machine, gpu) : (struct nearest_nics){0};
    facts->model = gpu ? gpu->function->device : 0;
    facts->has_c2c = (gpu && gpu->has_c2c) || (present && nvlinks_ask_nvml_for_c2c(facts->bus_id));
    facts->pcie_lanes = present ? ports_count_lanes(facts->place.address) : 0;
    facts->has_measured_nvlinks = gpu && gpu->nvlink_source == NVLINKS_RECORDED;
    facts->fabric = present ? nvlinks_ask_nvml_for_fabric(facts->bus_id) : (struct fabric_info){0};
    if (facts->fabric.state == FABRIC_UNKNOWN &&
        !(facts->has_c2c && facts->nvlinks.switch_gigabytes_s))
        facts->fabric.state = FABRIC_NONE;
    bool is_alone = machine->gpu_count == 1 && facts->fabric.state != FABRIC_READY;
    bool is_exported = machine->nvlinks_recorded && !machine->is_partial;
    if (gpu && (is_exported || is_alone)) return true;
    if (present) facts->has_measured_nvlinks |= nvlinks_ask_nvml(&facts->nvlinks, facts->bus_id);
    return !gpu || facts->has_measured_nvlinks || gpu->nvlink_source == NVLINKS_OF_MODEL;
}
