/* NCCL's structs and constants, as far as the drop-in reads them.
 *
 * Its handles, unique id, element types, operators and results up to ncclInProgress are comm.h's
 * in size and value. tests/compat/nccl_abi_test.sh compares all of it with NCCL's own header. */
#ifndef COMM_COMPAT_NCCL_TYPES_H
#define COMM_COMPAT_NCCL_TYPES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COMPAT_VERSION 23007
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

/* ncclConfig_t as of NCCL 2.32. Messages name these fields, so they have NCCL's names. */
struct compat_config {
    struct compat_header header;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
    int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
    int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering;
    int launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
};

/* ncclCollConfig_t. */
struct compat_call_config {
    struct compat_header header;
    void *ext;
    int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
    const char *algSelection;
    int forceAlgSelection, CTAPolicy;
    uint64_t userProfilerTag;
    void *launchCompletionEvent;
};

/* ncclSimInfo_t. */
struct compat_estimate {
    struct compat_header header;
    float microseconds;
};

#endif
