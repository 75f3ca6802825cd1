/* The rest of NCCL's names, which say that they are not supported.
 *
 * They must exist: a missing one would stop a program from loading, or resolve into a real NCCL and
 * hand it our communicator. None reads its arguments, so none declares them. */
#include "compat/errors.h"
#include "compat/nccl_device_types.h"

static comm_result_t refuse(const char *name) {
    return compat_fail(COMM_ERROR_USAGE,
                       "%s is not supported by libcomm. Turn off the feature that calls it, or "
                       "run this program with NCCL.",
                       name);
}

#define RETURNING(type, name, value)                                                               \
    COMM_API type name(void);                                                                      \
    type name(void) {                                                                              \
        refuse(#name);                                                                             \
        return value;                                                                              \
    }
#define UNSUPPORTED(name) RETURNING(comm_result_t, name, COMM_ERROR_USAGE)
#define NO_TEAM(name) RETURNING(struct compat_team, name, (struct compat_team){0})
#define NO_EFFECT(name) RETURNING(void, name, )

/* GIN and CFT, which the properties report as absent. */
UNSUPPORTED(ncclGinBarrierCreateRequirement)
UNSUPPORTED(ncclGinInboxA2ACreateRequirement)
UNSUPPORTED(ncclGinOutboxCreateRequirement)
UNSUPPORTED(ncclGetCftDeviceLeInfo)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
NO_TEAM(ncclTeamCft)
NO_TEAM(ncclTeamCftMultimem)

/* NCCL's own parameters, logging and encryption. */
UNSUPPORTED(ncclParamBind)
UNSUPPORTED(ncclParamGet)
UNSUPPORTED(ncclParamGetAllParameterKeys)
UNSUPPORTED(ncclParamGetParameter)
UNSUPPORTED(ncclParamGetStr)
UNSUPPORTED(ncclParamGetI8)
UNSUPPORTED(ncclParamGetI16)
UNSUPPORTED(ncclParamGetI32)
UNSUPPORTED(ncclParamGetI64)
UNSUPPORTED(ncclParamGetU8)
UNSUPPORTED(ncclParamGetU16)
UNSUPPORTED(ncclParamGetU32)
UNSUPPORTED(ncclParamGetU64)
NO_EFFECT(ncclParamDumpAll)
NO_EFFECT(ncclResetDebugInit)
NO_EFFECT(ncclResetDebugInitInternal)
UNSUPPORTED(ncclSetEncryption)
