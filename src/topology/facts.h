/* What a rank knows of its place in its machine: plain data, gathered from all ranks at init. */
#ifndef COMM_TOPOLOGY_FACTS_H
#define COMM_TOPOLOGY_FACTS_H

#include "base/settings.h"
#include "topology/path.h"

/* Peer access is tracked among this many ranks of a host, in rank order; others go without. */
enum { FACTS_MAX_PEERS = 64 };

enum {
    FACTS_MAX_NVLINK_PEERS = 8,
    FACTS_MAX_NICS = 4,
    FACTS_MAX_OFFERED_NICS = 64,
    NIC_NAME_BYTES = 32
};

/* Speeds are those of one direction. */
struct nvlinks {
    uint32_t switch_gigabytes_s;
    struct {
        uint32_t address, gigabytes_s; /* unused entries are zero */
    } peers[FACTS_MAX_NVLINK_PEERS];
};

/* The usable RDMA devices nearest to a GPU. GPUs that share some list a different one first. */
struct nearest_nics {
    uint8_t count;
    uint8_t path; /* PATH_PCIE_SWITCH, PATH_HOST_BRIDGE, PATH_ACROSS_SOCKETS or PATH_UNKNOWN */
    uint16_t gigabytes_s; /* of each, by its port and its link; zero for one that is not RDMA */
    char names[FACTS_MAX_NICS][NIC_NAME_BYTES];
};

struct rank_facts {
    /* Filled in by the caller of facts_detect. */
    uint64_t host, process;
    uint64_t peer_access; /* bit i: this rank can write the GPU memory of its host's i-th rank */
    int32_t cores;        /* that this rank may run on */
    int32_t first_core;   /* the lowest of them */
    int32_t device;       /* CUDA ordinal, or COMM_DEVICE_HOST */
    int32_t multiprocessors;
    int32_t gpu_sharers;       /* ranks known to be on its GPU, in whatever communicator; or zero */
    int32_t denied_transports; /* as in the settings */
    uint8_t uuid[16];
    char bus_id[16]; /* as in "0000:3b:00.0" */

    /* Filled in by facts_detect. Left zero, they describe a flat machine. */
    int32_t is_placed; /* else the machine's PCI tree lacks the GPU, so no distance is known */
    struct place place;
    struct nvlinks nvlinks;
    struct nearest_nics nics;
    int32_t posed_gpus; /* if the three above are those of another machine, its number of GPUs */
};

/* A rank's cores, divided among the ranks of its host that have the same. Launchers give two ranks
 * either the same cores or none in common. */
int facts_core_share(const struct rank_facts *facts, int nranks, int rank);

/* Given what the callers filled in for all ranks: whether facts_detect could change anything. */
bool facts_worth_detecting(const struct rank_facts *facts, int nranks,
                           const struct settings *settings);

/* Adds what hwloc and NVML know of the rank's GPU. The machine is discovered once a process. */
comm_result_t facts_detect(struct rank_facts *facts, const struct settings *settings);

/* Instead: gives the rank the place of GPU number `index` in the machine of COMM_PLAN_FOR. */
comm_result_t facts_pose(struct rank_facts *facts, int index, const struct settings *settings);

/* A device of a network transport. */
struct offered_nic {
    const char *name, *pci_path; /* the second is a folder in /sys, or NULL */
    float gigabytes_s;           /* zero if unknown */
    bool is_rdma;
};

/* Afterwards: gives the rank the nearest of these in place of the devices that were detected, but
 * none that only manages NVSwitches. Where their places are unknown, the `local_ranks` of the host
 * divide them in order. */
void facts_choose_nics(struct rank_facts *facts, const struct offered_nic *nics, int count,
                       int local_index, int local_ranks);

/* Move the calling thread, or memory not yet touched, near the rank's GPU, as far as allowed. */
void facts_bind_thread(const struct rank_facts *facts);
void facts_bind_memory(const struct rank_facts *facts, void *memory, size_t bytes);

#endif
