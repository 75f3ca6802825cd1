/* What a rank knows of its place in its machine. It is plain data, which init gathers from all
 * ranks. */
#ifndef COMM_TOPOLOGY_RANK_FACTS_H
#define COMM_TOPOLOGY_RANK_FACTS_H

#include "topology/path.h"
#include <stdbool.h>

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

enum fabric_state {
    FABRIC_NONE,    /* NVLink does not leave the GPU's host, or is not to be used for that. */
    FABRIC_READY,   /* GPUs with the same cluster and clique are in one NVLink domain. */
    FABRIC_PENDING, /* The GPU has not joined its fabric yet, or has failed to. */
    FABRIC_UNKNOWN, /* The GPU's model is built for racks, but there is no NVML to ask. */
};

struct fabric_info {
    uint8_t cluster[16];
    uint32_t clique;
    int32_t state; /* enum fabric_state */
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
    int32_t demands_mnnvl;     /* COMM_MNNVL is 1. */
    int32_t has_multicast;     /* The settings and the GPU allow NVLS. */
    uint8_t uuid[16];
    char bus_id[16]; /* as in "0000:3b:00.0" */

    /* Filled in by facts_detect. Left zero, they describe a flat machine. */
    int32_t is_placed; /* The machine's PCI tree has the GPU. Otherwise no distance is known. */
    struct place place;
    struct nvlinks nvlinks;
    struct fabric_info fabric;
    struct nearest_nics nics;
    uint16_t model;               /* the GPU's PCI device id, or zero */
    uint8_t pcie_lanes;           /* of its link, or zero if unknown */
    uint8_t has_c2c;              /* NVLink-C2C joins it to its processor, as on Grace hosts. */
    int32_t has_measured_nvlinks; /* They come from NVML or a record, and not from the model. */
    int32_t emulated_gpus; /* With COMM_PLAN_FOR, the number of GPUs in that machine, whose place,
                           NVLinks and NICs these are. */
};

/* A device of a network transport. */
struct offered_nic {
    const char *name, *pci_path; /* the second is a folder in /sys, or NULL */
    float gigabytes_s;           /* zero if unknown */
    bool is_rdma;
    bool is_too_slow; /* for the plan, beside the others */
};

#endif
