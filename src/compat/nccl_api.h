/* The calls of libnccl.so.2 that do real work, declared in comm.h's types. */
#ifndef COMM_COMPAT_NCCL_API_H
#define COMM_COMPAT_NCCL_API_H

#include "comm.h"
#include "compat/nccl_device_types.h"

#pragma GCC visibility push(default)

comm_result_t ncclGetVersion(int *version);
const char *ncclGetErrorString(comm_result_t result);
const char *ncclGetLastError(comm_t comm);

comm_result_t ncclGetUniqueId(comm_unique_id_t *id);
comm_result_t ncclCommInitRank(comm_t *comm, int nranks, comm_unique_id_t id, int rank);
comm_result_t ncclCommInitRankConfig(comm_t *comm, int nranks, comm_unique_id_t id, int rank,
                                     struct compat_config *config);
comm_result_t ncclCommInitRankScalable(comm_t *comm, int nranks, int rank, int id_count,
                                       comm_unique_id_t *ids, struct compat_config *config);
comm_result_t ncclCommInitAll(comm_t *comms, int nranks, const int *devices);
comm_result_t ncclCommSplit(comm_t comm, int color, int key, comm_t *child,
                            struct compat_config *config);
comm_result_t ncclCommRevoke(comm_t comm, int flags);
comm_result_t ncclCommShrink(comm_t comm, int *excluded, int count, comm_t *child,
                             struct compat_config *config, int flags);
comm_result_t ncclCommGetUniqueId(comm_t comm, comm_unique_id_t *id);
comm_result_t ncclCommGrow(comm_t comm, int nranks, const comm_unique_id_t *id, int rank,
                           comm_t *child, struct compat_config *config);
comm_result_t ncclCommFinalize(comm_t comm);
comm_result_t ncclCommDestroy(comm_t comm);
comm_result_t ncclCommAbort(comm_t comm);
comm_result_t ncclCommGetAsyncError(comm_t comm, comm_result_t *state);
comm_result_t ncclCommCount(comm_t comm, int *nranks);
comm_result_t ncclCommUserRank(comm_t comm, int *rank);
comm_result_t ncclCommCuDevice(comm_t comm, int *device);

comm_result_t ncclMemAlloc(void **pointer, size_t bytes);
comm_result_t ncclMemFree(void *pointer);
comm_result_t ncclCommSuspend(comm_t comm, int flags);
comm_result_t ncclCommResume(comm_t comm);
comm_result_t ncclCommMemStats(comm_t comm, enum compat_statistic statistic, uint64_t *value);
comm_result_t ncclCommRegister(comm_t comm, void *pointer, size_t bytes, void **handle);
comm_result_t ncclCommDeregister(comm_t comm, void *handle);

comm_result_t ncclCommWindowRegister(comm_t comm, void *pointer, size_t bytes,
                                     struct compat_window **window, int flags);
comm_result_t ncclCommWindowDeregister(comm_t comm, struct compat_window *window);
comm_result_t ncclWinGetUserPtr(comm_t comm, struct compat_window *window, void **pointer);
comm_result_t ncclPutSignal(const void *send, size_t count, comm_type_t type, int peer,
                            struct compat_window *window, size_t offset, int signal, int context,
                            unsigned flags, comm_t comm, comm_stream_t stream);
comm_result_t ncclSignal(int peer, int signal, int context, unsigned flags, comm_t comm,
                         comm_stream_t stream);
comm_result_t ncclWaitSignal(int count, struct compat_wait *waits, comm_t comm,
                             comm_stream_t stream);

struct compat_team ncclTeamWorld(comm_t comm);
struct compat_team ncclTeamLsa(comm_t comm);
struct compat_team ncclTeamRail(comm_t comm);
int ncclTeamRankToWorld(comm_t comm, struct compat_team team, int rank);
int ncclTeamRankToLsa(comm_t comm, struct compat_team team, int rank);
comm_result_t ncclGetPeerDevicePointer(struct compat_window *window, size_t offset, int peer,
                                       void **pointer);
comm_result_t ncclGetLsaDevicePointer(struct compat_window *window, size_t offset, int lsa_rank,
                                      void **pointer);
comm_result_t ncclGetLsaMultimemDevicePointer(struct compat_window *window, size_t offset,
                                              void **pointer);
comm_result_t ncclGetMultimemDevicePointer(struct compat_window *window, size_t offset,
                                           struct compat_multimem multimem, void **pointer);

/* The two structs that are `void` here have a layout for each release. */
comm_result_t ncclDevCommCreate(comm_t comm, const void *requirements, void *device_comm);
comm_result_t ncclDevCommDestroy(comm_t comm, const void *device_comm);
comm_result_t ncclLsaBarrierCreateRequirement(struct compat_team team, int barriers,
                                              struct compat_resource_handle *handle,
                                              struct compat_resource *resource);
int ncclLLA2ACalcSlots(int elements, int element_bytes);
comm_result_t ncclLLA2ACreateRequirement(int blocks, int slots,
                                         struct compat_resource_handle *handle,
                                         struct compat_resource *resource);

comm_result_t ncclGroupStart(void);
comm_result_t ncclGroupEnd(void);
comm_result_t ncclGroupSimulateEnd(struct compat_estimate *estimate);
comm_result_t ncclCommQueryProperties(comm_t comm, struct compat_properties *properties);
comm_result_t ncclRedOpCreatePreMulSum(comm_op_t *op, void *scalar, comm_type_t type,
                                       enum compat_residence residence, comm_t comm);
comm_result_t ncclRedOpDestroy(comm_op_t op, comm_t comm);

comm_result_t ncclSend(const void *send, size_t count, comm_type_t type, int peer, comm_t comm,
                       comm_stream_t stream);
comm_result_t ncclRecv(void *recv, size_t count, comm_type_t type, int peer, comm_t comm,
                       comm_stream_t stream);
comm_result_t ncclBcast(void *buffer, size_t count, comm_type_t type, int root, comm_t comm,
                        comm_stream_t stream);

/* X(NCCL's name, ours, the parameters after `type`, their names). Each collective also has a
 * twin, such as ncclAllReduceConfig, that takes a config last. */
#define COMPAT_COLLECTIVES(X)                                                                      \
    X(ncclAllReduce, comm_all_reduce, (comm_op_t op, comm_t comm), (op, comm))                     \
    X(ncclReduceScatter, comm_reduce_scatter, (comm_op_t op, comm_t comm), (op, comm))             \
    X(ncclReduce, comm_reduce, (comm_op_t op, int root, comm_t comm), (op, root, comm))            \
    X(ncclBroadcast, comm_broadcast, (int root, comm_t comm), (root, comm))                        \
    X(ncclGather, comm_gather, (int root, comm_t comm), (root, comm))                              \
    X(ncclScatter, comm_scatter, (int root, comm_t comm), (root, comm))                            \
    X(ncclAllGather, comm_all_gather, (comm_t comm), (comm))                                       \
    X(ncclAlltoAll, comm_all_to_all, (comm_t comm), (comm))

#define COMPAT_LIST(...) __VA_ARGS__
#define COMPAT_PARAMETERS(own)                                                                     \
    const void *send, void *recv, size_t count, comm_type_t type, COMPAT_LIST own,                 \
        comm_stream_t stream
#define COMPAT_DECLARE(name, ours, parameters, arguments)                                          \
    comm_result_t name(COMPAT_PARAMETERS(parameters));                                             \
    comm_result_t name##Config(COMPAT_PARAMETERS(parameters),                                      \
                               const struct compat_call_config *config);

COMPAT_COLLECTIVES(COMPAT_DECLARE)

#pragma GCC visibility pop

#endif
