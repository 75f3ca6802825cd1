#include "topology/hwloc_tree.h"
#include "base/error.h"
#include "topology/xml_file.h"
#include <stdio.h>
#include <string.h>

/* Linux's own files tell all that is needed. The other sources are slow, start other vendors'
 * runtimes, connect to displays, or move the calling thread from core to core. */
static comm_result_t discover(hwloc_topology_t topology) {
    static const char *const unwanted[] = {"x86",  "pci",  "gl",   "opencl",
                                           "cuda", "nvml", "rsmi", "levelzero"};
    for (size_t i = 0; i < sizeof unwanted / sizeof *unwanted; i++)
        hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                      unwanted[i]);
    if (hwloc_topology_load(topology) == 0) return COMM_SUCCESS;
    return error_from_errno(
        "hwloc cannot discover this machine, which COMM_TOPO_FILE can describe");
}

comm_result_t hwloc_tree_load(hwloc_topology_t *topology, const char *file, char *text) {
    if (hwloc_topology_init(topology) != 0) {
        *topology = NULL;
        return error_from_errno("cannot start hwloc");
    }
    /* A container's cpuset must not hide the sockets that its devices hang from. An export is taken
     * to describe this machine, so that binding threads by it has an effect. */
    hwloc_topology_set_flags(*topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED |
                                            (text ? HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM : 0));
    hwloc_topology_set_cache_types_filter(*topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_topology_set_type_filter(*topology, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_NONE);
    /* The filter for important devices would drop NVSwitches, which only an export links to. */
    hwloc_topology_set_io_types_filter(*topology, text ? HWLOC_TYPE_FILTER_KEEP_ALL
                                                       : HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    return text ? xml_file_parse_export(*topology, file, text) : discover(*topology);
}

int hwloc_tree_count(hwloc_topology_t topology) {
    int count = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_BRIDGE) +
                hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PCI_DEVICE) +
                hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_OS_DEVICE);
    for (int depth = 0; depth < hwloc_topology_get_depth(topology); depth++)
        count += hwloc_get_nbobjs_by_depth(topology, depth);
    return count;
}

/* On a flat tree, devices hang from the whole machine, and their socket is unknown. */
static void locate(struct pci_node *node, hwloc_topology_t topology) {
    hwloc_obj_t object = hwloc_get_non_io_ancestor_obj(topology, node->object), package = NULL;
    node->socket = -1;
    while ((package = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PACKAGE, package)))
        if (hwloc_bitmap_isincluded(object->cpuset, package->cpuset) &&
            hwloc_bitmap_intersects(object->cpuset, package->cpuset))
            node->socket = package->logical_index;
    bool is_somewhere = object->parent || hwloc_bitmap_weight(object->nodeset) == 1;
    node->numa_node = is_somewhere ? hwloc_bitmap_first(object->nodeset) : -1;
}

static void identify(struct pci_node *node, const struct hwloc_pcidev_attr_s *pci) {
    node->is_function = true;
    node->address = pci_address(pci->domain, pci->bus, pci->dev, pci->func);
    node->class_id = pci->class_id;
    node->vendor = pci->vendor_id;
    node->device = pci->device_id;
    node->subsystem_device = pci->subdevice_id;
    node->link_gigabytes_s = pci->linkspeed > 0 && pci->linkspeed < 1000 ? pci->linkspeed : 0;
}

/* Adds the object and all above it, unless an earlier call has. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the machine's tree
static struct pci_node *node_of(struct machine *machine, hwloc_obj_t object) {
    if (object->userdata) return object->userdata;
    struct pci_tree *tree = &machine->tree;
    struct pci_node *parent = object->parent ? node_of(machine, object->parent) : NULL;
    struct pci_node *node = object->userdata = &tree->nodes[parent ? tree->count++ : 0];
    *node = (struct pci_node){.parent = parent, .object = object};
    node->is_port = object->type == HWLOC_OBJ_BRIDGE &&
                    object->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI;
    if (node->is_port)
        identify(node, &object->attr->bridge.upstream.pci);
    else if (object->type == HWLOC_OBJ_PCI_DEVICE)
        identify(node, &object->attr->pcidev);
    else
        locate(node, machine->topology);
    return node;
}

static void add_nic(struct machine *machine, hwloc_obj_t device) {
    struct machine_nic *nic = &machine->nics[machine->nic_count++];
    snprintf(nic->name, sizeof nic->name, "%s", device->name);
    nic->function = node_of(machine, device->parent);
    nic->is_infiniband = nic->function->class_id == CLASS_INFINIBAND;
    for (int port = 0; port < MACHINE_MAX_PORTS; port++) {
        char key[32];
        snprintf(key, sizeof key, "Port%dState", port + 1);
        /* 4 is IBV_PORT_ACTIVE. A description without states gets the benefit of the doubt. */
        const char *state = hwloc_obj_get_info_by_name(device, key);
        nic->ports[port].is_active = state ? strcmp(state, "4") == 0 : port == 0;
    }
}

void hwloc_tree_list(struct machine *machine) {
    hwloc_topology_t topology = machine->topology;
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_pcidev(topology, device));) {
        const struct pci_node *function = node_of(machine, device);
        if (pci_is_gpu(function)) machine->gpus[machine->gpu_count++].function = function;
    }
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(topology, device));)
        if (device->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS && device->name)
            add_nic(machine, device);
}
