// Compares the drop-in's structs of the device API with those of the NCCL whose headers are given.
#include <cstdio>
#include <nccl_device.h>

#include "compat/nccl_device_types.h"

#define SAME(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours " is not " #theirs);
#define SAME_SIZE(ours, theirs) SAME(sizeof(ours), sizeof(theirs))
#define FIELD_FROM(start, ours, field, theirs, their_field)                                        \
    SAME(offsetof(ours, field) - (start), offsetof(theirs, their_field))                           \
    SAME_SIZE(ours::field, theirs::their_field)
#define FIELD(...) FIELD_FROM(0, __VA_ARGS__)

SAME_SIZE(compat_team, ncclTeam)
FIELD(compat_team, rank, ncclTeam, rank)
FIELD(compat_team, stride, ncclTeam, stride)
SAME_SIZE(compat_multimem, ncclMultimemHandle)

static_assert(sizeof(compat_window) >= sizeof(ncclWindow_vidmem));
FIELD(compat_window, base, ncclWindow_vidmem, lsaFlatBase)
FIELD(compat_window, lsa_rank, ncclWindow_vidmem, lsaRank)
FIELD(compat_window, rank, ncclWindow_vidmem, worldRank)
FIELD(compat_window, stride_4g, ncclWindow_vidmem, stride4G)
#ifdef NCCL_LSA_PEER_DELTA4G_INVALID
SAME(offsetof(compat_window, distances), offsetof(ncclWindow_vidmem, lsaPeerDelta4G))
SAME(COMPAT_NO_DISTANCE, NCCL_LSA_PEER_DELTA4G_INVALID)
#endif
FIELD(compat_table, entries, ncclDevCommWindowTable, entries)
SAME(offsetof(compat_table, next), offsetof(ncclDevCommWindowTable, next))
FIELD(compat_table_entry, bytes, ncclDevCommWindowTable::Entry, size)
FIELD(compat_table_entry, window, ncclDevCommWindowTable::Entry, window)

SAME_SIZE(compat_resource_handle, ncclLsaBarrierHandle)
SAME_SIZE(compat_resource_handle, ncclLLA2AHandle)
FIELD(compat_resource_handle, count, ncclLsaBarrierHandle, nBarriers)
FIELD(compat_resource_handle, count, ncclLLA2AHandle, nSlots)
SAME_SIZE(compat_resource, ncclDevResourceRequirements)
FIELD(compat_resource, bytes, ncclDevResourceRequirements, bufferSize)
FIELD(compat_resource, alignment, ncclDevResourceRequirements, bufferAlign)
FIELD(compat_resource, handle, ncclDevResourceRequirements, outBufferHandle)
FIELD(compat_resource, gin_signals, ncclDevResourceRequirements, ginSignalCount)
FIELD(compat_resource, gin_counters, ncclDevResourceRequirements, ginCounterCount)
FIELD(compat_team_requirement, multimem, ncclTeamRequirements, multimem)

constexpr size_t missing_bytes = NCCL_VERSION_CODE < 22900 ? sizeof(compat_header) : 0;
#define REQUIREMENT(ours, theirs)                                                                  \
    FIELD_FROM(missing_bytes, compat_requirements, ours, ncclDevCommRequirements, theirs)
#define PROPERTY(ours, theirs) FIELD(compat_properties, ours, ncclCommProperties, theirs)

REQUIREMENT(resources, resourceRequirementsList)
REQUIREMENT(teams, teamRequirementsList)
REQUIREMENT(multimem, lsaMultimem)
REQUIREMENT(barriers, barrierCount)
REQUIREMENT(lsa_barriers, lsaBarrierCount)
REQUIREMENT(rail_barriers, railGinBarrierCount)
REQUIREMENT(forces_gin, ginForceEnable)
REQUIREMENT(gin_signals, ginSignalCount)
REQUIREMENT(gin_counters, ginCounterCount)

#if NCCL_VERSION_CODE >= 22900
SAME_SIZE(compat_wait, ncclWaitSignalDesc_t)
FIELD(compat_wait, peer, ncclWaitSignalDesc_t, peer)
FIELD(compat_wait, signal, ncclWaitSignalDesc_t, sigIdx)
FIELD(compat_wait, context, ncclWaitSignalDesc_t, ctx)
PROPERTY(rank, rank)
PROPERTY(nranks, nRanks)
PROPERTY(device, cudaDev)
PROPERTY(has_device_api, deviceApiSupport)
#endif
#if NCCL_VERSION_CODE >= 22907
REQUIREMENT(gin_connection, ginConnectionType)
PROPERTY(lsa_teams, nLsaTeams)
PROPERTY(has_one_sided, hostRmaSupport)
SAME(0, NCCL_GIN_TYPE_NONE)
SAME(0, NCCL_GIN_CONNECTION_NONE)
#endif
#if NCCL_VERSION_CODE >= 23000
REQUIREMENT(world_barriers, worldGinBarrierCount)
#endif
#if NCCL_VERSION_CODE >= 23100
REQUIREMENT(cft_capabilities, cftCaps)
REQUIREMENT(cft_barriers, cftBarrierCount)
PROPERTY(device_comm_bytes, devCommRuntimeVersionSize)
SAME(0, NCCL_CFT_NONE)
#endif

#define AT(field) offsetof(ncclDevComm, field)
#define COMMON(ours, theirs) SAME(AT(rank) + offsetof(compat_device_comm, ours), AT(theirs))
COMMON(nranks, nRanks)
COMMON(nranks_reciprocal, nRanks_rcp32)
COMMON(lsa_rank, lsaRank)
COMMON(lsa_size, lsaSize)
COMMON(lsa_size_reciprocal, lsaSize_rcp32)
COMMON(table, windowTable)
COMMON(resources, resourceWindow)

static bool agrees(const char *name, size_t ours, size_t theirs) {
    if (ours != theirs) printf("ncclDevComm's %s is %zu, not %zu\n", name, theirs, ours);
    return ours == theirs;
}

int main() {
    const compat_layout *layout = compat_layout_of(NCCL_VERSION_CODE);
    if (!layout) return printf("the drop-in does not know release %d\n", NCCL_VERSION_CODE), 1;
    size_t abort_flag = 0, rail_resource = 0;
#if NCCL_VERSION_CODE >= 22907
    abort_flag = AT(abortFlag);
#else
    rail_resource = AT(railGinBarrier.bufHandle);
#endif
#define AGREES(field, theirs) agrees(#field, layout->field, theirs)
    return !(AGREES(bytes, sizeof(ncclDevComm)) && AGREES(common, AT(rank)) &&
             AGREES(resource_base, AT(resourceWindow_inlined.lsaFlatBase)) &&
             AGREES(resource_stride, AT(resourceWindow_inlined.stride4G)) &&
             AGREES(lsa_barrier, AT(lsaBarrier)) && AGREES(abort_flag, abort_flag) &&
             AGREES(rail_resource, rail_resource));
}
