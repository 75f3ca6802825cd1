/* What comm-topo reports on: a machine, a rank on each of its GPUs, and the library's plan. */
#ifndef COMM_TOPO_OVERVIEW_H
#define COMM_TOPO_OVERVIEW_H

#include "collectives/choices.h"
#include "topology/discovery.h"
#include "topology/explain.h"

struct gpu_details {
    char name[128];
    char uuid[48];       /* "" if unknown */
    char capability[8];  /* as in "9.0"; "" if unknown */
    int multiprocessors; /* zero if unknown */
    float pcie_gigabytes_s;
};

struct overview {
    int domain_hosts;          /* The caller may set how many hosts NVLink joins into a domain. */
    struct fabric_info fabric; /* of the first GPU, as NVML reports it */
    struct settings settings;
    struct machine *machine;
    const char *source;
    bool from_cuda;     /* else the GPUs are those of the description, and peer access is assumed */
    bool lacks_nvlinks; /* some GPU may have NVLinks of which nothing tells */
    int gpu_count;      /* of one host; without any, a host has one rank in host memory */
    struct gpu_details gpus[FACTS_MAX_PEERS];
    struct rank_facts *facts; /* rank r < gpu_count is GPU r of the first host */
    struct plan *plan;
    struct choices choices;
};

/* `file` describes another machine, or is NULL for this one. With `hosts` zero, there are as many
 * as it records. Finish with overview_release even on failure. */
comm_result_t overview_take(struct overview *overview, const char *file, int hosts);
void overview_release(struct overview *overview);

/* Where the NVLinks of the report come from. */
const char *overview_nvlink_source(const struct overview *overview);

enum { OVERVIEW_SIZES = 7 };

struct prediction {
    uint64_t bytes;
    const char *algorithm, *protocol;
    float time_us;
    char reason[128];
    int stage_count;
    struct overview_stage {
        const char *does, *group, *pattern; /* "reduce-scatter", "host", "direct" */
    } stages[3];
    int channels, rounds;
    uint32_t piece_bytes;
};

/* The plan's choice at one of OVERVIEW_SIZES sizes from 8 bytes to 1 GiB. */
struct prediction overview_predict(const struct overview *overview, enum kind kind, int size_index);

#endif
