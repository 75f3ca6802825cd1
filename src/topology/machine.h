/* The GPUs and RDMA devices of one machine, as they are discovered or as a file records them. */
#ifndef COMM_TOPOLOGY_MACHINE_H
#define COMM_TOPOLOGY_MACHINE_H

#include "comm.h"
#include "topology/pci_tree.h"
#include "topology/rank_facts.h"

struct machine_gpu {
    const struct pci_node *function; /* its link is only to show: an idle GPU slows it down */
    struct place place;
    struct nvlinks nvlinks;
    enum { NVLINKS_UNKNOWN, NVLINKS_OF_MODEL, NVLINKS_RECORDED } nvlink_source;
    bool has_c2c; /* as a file or the GPU's model tells */
};

enum { MACHINE_MAX_PORTS = 4 };

struct machine_nic {
    char name[2 * NIC_NAME_BYTES];   /* as long as the kernel allows */
    const struct pci_node *function; /* or the part of the host that a device off PCI is in */
    struct place place;
    bool is_infiniband; /* else it is Ethernet */
    bool manages_nvswitches;
    struct machine_port {
        bool is_active;
        float gigabytes_s; /* zero if unknown */
    } ports[MACHINE_MAX_PORTS];

    /* Set by nics_judge. */
    float gigabytes_s;    /* the lesser of its usable ports' and its link's; zero if unknown */
    const char *obstacle; /* why verbs cannot use it, or NULL */
};

struct machine {
    hwloc_topology_t topology; /* NULL for another machine that a file in NCCL's XML describes */
    struct pci_tree tree;
    int gpu_count, nic_count;
    struct machine_gpu *gpus; /* in the order of the PCI tree */
    struct machine_nic *nics;
    bool nvlinks_recorded; /* else they are at most assumed from the GPUs' model */
    int recorded_hosts;    /* in its file, of which it is one; at least 1 */
    bool is_partial;       /* its file is in NCCL's XML, which discovery and NVML complete */
    bool file_has_gpus;    /* aws-ofi-nccl writes such a file with only bridges and NICs */
};

/* NULL if the machine has no such GPU. */
const struct machine_gpu *machine_find_gpu(const struct machine *machine, const char *bus_id);

#endif
