/* NCCL's structs and constants, as far as the drop-in reads them.
 *
 * Its handles, unique id, element types, operators and results up to ncclInProgress are comm.h's
 * in size and value. tests/compat/nccl_abi_test.sh compares all of it with NCCL's own header. */
#ifndef COMM_COMPAT_NCCL_TYPES_H
#define COMM_COMPAT_NCCL_TYPES_H

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define COMPAT_VERSION 22809
#define COMPAT_MAGIC 0xcafebeefU
#define COMPAT_ESTIMATE_MAGIC 0x74685283U
#define COMPAT_UNSET INT_MIN

enum { COMPAT_SHRINK_ABORT = 1, COMPAT_SUSPEND_MEMORY = 1 };

enum compat_statistic { COMPAT_RELEASABLE, COMPAT_IS_SUSPENDED, COMPAT_FIXED, COMPAT_TOTAL };

enum compat_residence { COMPAT_SCALAR_DEVICE = 0, COMPAT_SCALAR_HOST = 1 };

/* The start of each of NCCL's growing structs. */
struct compat_header {
    size_t size;
    unsigned magic;
    unsigned version;
};

/* The start of ncclConfig_t. The rest is hints. */
struct compat_config {
    struct compat_header header;
    int blocking;
    int cluster_size;
    int min_blocks;
    int max_blocks;
    const char *network;
    int shares_resources, traffic_class;
    const char *name;
};

/* ncclCollConfig_t. */
struct compat_call_config {
    struct compat_header header;
    uint64_t hints[6];
    void *launch_event;
};

/* ncclSimInfo_t. */
struct compat_estimate {
    struct compat_header header;
    float microseconds;
};

/* The start of ncclCommProperties_t. */
struct compat_properties {
    struct compat_header header;
    int rank, nranks, device, nvml_device;
};

/* ncclTeam_t. */
struct compat_team {
    int nranks, rank, stride;
};

#endif
