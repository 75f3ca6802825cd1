#!/usr/bin/env bash
# The drop-in against an installed NCCL: sizes, offsets, values, prototypes and exported names.
# NCCL_HOME names one with include/ and lib/; else the usual places are tried.
set -euo pipefail
BUILD=${BUILD:-build}
cuda=${CUDA_HOME:-/usr/local/cuda}
for home in ${NCCL_HOME:-"$cuda" /usr/local /usr}; do
    [ ! -f "$home/include/nccl.h" ] || break
done
if [ ! -f "$home/include/nccl.h" ] || [ ! -f "$cuda/include/cuda_runtime.h" ]; then
    echo "skipped: NCCL's and CUDA's headers are not installed"
    exit 77
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

gcc -std=c11 -Iinclude -Isrc -I"$home/include" -isystem "$cuda/include" -fsyntax-only \
    -aux-info "$work/theirs" -x c - <<'C'
#include "comm.h"
#include "compat/nccl_types.h"
#include <nccl.h>

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours " is not " #theirs);
#define SAME_SIZE(ours, theirs) SAME(sizeof(ours), sizeof(theirs))
#define SAME_FIELD(ours, field, theirs, their_field)                                               \
    SAME(offsetof(struct ours, field), offsetof(theirs, their_field))                              \
    SAME_SIZE(((struct ours *)0)->field, ((theirs *)0)->their_field)

SAME_SIZE(comm_unique_id_t, ncclUniqueId) SAME_SIZE(comm_result_t, ncclResult_t)
SAME_SIZE(comm_type_t, ncclDataType_t) SAME_SIZE(comm_op_t, ncclRedOp_t)
SAME(COMM_SUCCESS, ncclSuccess) SAME(COMM_ERROR_CUDA, ncclUnhandledCudaError)
SAME(COMM_ERROR_SYSTEM, ncclSystemError) SAME(COMM_ERROR_INTERNAL, ncclInternalError)
SAME(COMM_ERROR_ARGUMENT, ncclInvalidArgument) SAME(COMM_ERROR_USAGE, ncclInvalidUsage)
SAME(COMM_ERROR_REMOTE, ncclRemoteError) SAME(COMM_IN_PROGRESS, ncclInProgress)
SAME(COMM_INT8, ncclInt8) SAME(COMM_UINT8, ncclUint8) SAME(COMM_INT32, ncclInt32)
SAME(COMM_UINT32, ncclUint32) SAME(COMM_INT64, ncclInt64) SAME(COMM_UINT64, ncclUint64)
SAME(COMM_FLOAT16, ncclFloat16) SAME(COMM_FLOAT32, ncclFloat32) SAME(COMM_FLOAT64, ncclFloat64)
SAME(COMM_BFLOAT16, ncclBfloat16)
SAME(COMM_SUM, ncclSum) SAME(COMM_PROD, ncclProd) SAME(COMM_MAX, ncclMax) SAME(COMM_MIN, ncclMin)
SAME(COMM_AVG, ncclAvg) SAME(COMM_OP_LIMIT, ncclMaxRedOp)
SAME(COMPAT_SCALAR_DEVICE, ncclScalarDevice) SAME(COMPAT_SCALAR_HOST, ncclScalarHostImmediate)
SAME(COMM_SPLIT_NO_COLOR, NCCL_SPLIT_NOCOLOR) SAME(COMPAT_UNSET, NCCL_CONFIG_UNDEF_INT)
SAME_FIELD(compat_config, header.size, ncclConfig_t, size)
SAME_FIELD(compat_config, header.magic, ncclConfig_t, magic)
#define SAME_SETTING(field) SAME_FIELD(compat_config, field, ncclConfig_t, field)
#define SAME_HINT(field) SAME_FIELD(compat_call_config, field, ncclCollConfig_t, field)
SAME_SETTING(blocking) SAME_SETTING(cgaClusterSize) SAME_SETTING(minCTAs) SAME_SETTING(maxCTAs)
SAME_SETTING(netName)
SAME_FIELD(compat_estimate, microseconds, ncclSimInfo_t, estimatedTime)
#if NCCL_VERSION_CODE >= 22400
SAME(COMM_FLOAT8_E4M3, ncclFloat8e4m3) SAME(COMM_FLOAT8_E5M2, ncclFloat8e5m2)
#endif
#ifdef NCCL_SHRINK_ABORT
SAME_SETTING(splitShare) SAME_SETTING(trafficClass) SAME_SETTING(commName)
SAME_SETTING(collnetEnable) SAME_SETTING(CTAPolicy) SAME_SETTING(shrinkShare) SAME_SETTING(nvlsCTAs)
SAME(COMPAT_SHRINK_ABORT, NCCL_SHRINK_ABORT)
#endif
#ifdef NCCL_SUSPEND_MEM
SAME(COMPAT_SUSPEND_MEMORY, NCCL_SUSPEND_MEM) SAME(COMPAT_RELEASABLE, ncclStatGpuMemSuspend)
SAME(COMPAT_IS_SUSPENDED, ncclStatGpuMemSuspended) SAME(COMPAT_FIXED, ncclStatGpuMemPersist)
SAME(COMPAT_TOTAL, ncclStatGpuMemTotal)
#endif
#if NCCL_VERSION_CODE >= 23200
SAME(COMPAT_MAGIC, NCCL_API_MAGIC)
SAME_SETTING(nChannelsPerNetPeer) SAME_SETTING(nvlinkCentricSched) SAME_SETTING(graphUsageMode)
SAME_SETTING(numRmaCtx) SAME_SETTING(maxP2pPeers) SAME_SETTING(graphStreamOrdering)
SAME_SETTING(launchOrderImplicit) SAME_SETTING(numRmaSig) SAME_SETTING(rmaEagerInit)
SAME_SETTING(hostCftMode) SAME_SETTING(nvlsHostMode)
SAME_HINT(minCTAs) SAME_HINT(maxCTAs) SAME_HINT(nvlsCTAs) SAME_HINT(cgaClusterSize)
SAME_HINT(algSelection) SAME_HINT(CTAPolicy) SAME_HINT(launchCompletionEvent)
#endif
C

# A prototype a line, in our type names, without what makes no difference to a caller.
prototypes() {
    sed -n 's/.* extern \(.*\bnccl[A-Za-z]* (.*\)/\1/p' "$1" | sed -E '
        s/\(\/\* \?\?\? \*\/\)/(void)/; s/const ncclComm_t */comm_t/; s/ncclComm_t/comm_t/g
        s/ncclResult_t/comm_result_t/g; s/ncclUniqueId/comm_unique_id_t/; s/ncclRedOp_t/comm_op_t/
        s/ncclDataType_t/comm_type_t/; s/cudaStream_t/comm_stream_t/
        s/ncclWindow_t \*/struct compat_window **/; s/ncclWindow_t/struct compat_window */
        s/ncclWaitSignalDesc_t/struct compat_wait/; s/ncclScalarResidence_t/enum compat_residence/
        s/ncclCommMemStat_t/enum compat_statistic/; s/ncclSimInfo_t/struct compat_estimate/
        s/ncclConfig_t/struct compat_config/; s/ncclCollConfig_t/struct compat_call_config/; s/ +/ /g' |
        sort
}
gcc -Iinclude -Isrc -fsyntax-only -aux-info "$work/ours" -x c src/compat/nccl_api.h
in_both() { prototypes "$1" | grep -F -f <(prototypes "$2" | grep -o 'nccl[A-Za-z]* ('); }
diff <(in_both "$work/ours" "$work/theirs") <(in_both "$work/theirs" "$work/ours")
count=$(in_both "$work/ours" "$work/theirs" | wc -l)
echo "values, layouts and $count prototypes match $home/include/nccl.h"

if [ -f "$home/include/nccl_device.h" ]; then
    g++ -std=c++17 -Isrc -isystem "$home/include" -isystem "$cuda/include" \
        tests/compat/nccl_device_abi.cpp -o "$work/device"
    "$work/device"
    echo "the device API's layouts match $home/include/nccl_device.h"
fi

names() { nm -D --defined-only "$1" | awk '$3 ~ /^nccl/ { print $3 }' | sort; }
library=$(find -L "$home"/lib* -maxdepth 2 -name libnccl.so.2 -not -path '*/libcomm/*' -print -quit)
[ -n "$library" ] || { echo "skipped the names: no libnccl.so.2 under $home"; exit 77; }
missing=$(comm -23 <(names "$library") <(names "$BUILD/lib/compat/libnccl.so.2"))
[ -z "$missing" ] || { echo "the drop-in lacks $missing"; exit 1; }
echo "the drop-in has all $(names "$library" | wc -l) names of $library"
