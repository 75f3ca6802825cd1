/* NCCL's collectives, sends, receives, groups and operators. */
#include "compat/config.h"
#include "compat/deferred.h"
#include "compat/errors.h"
#include "compat/nccl_api.h"

#define DEFINE_COLLECTIVE(name, ours, parameters, arguments)                                       \
    comm_result_t name(COMPAT_PARAMETERS(parameters)) {                                            \
        return compat_result(ours(send, recv, count, type, COMPAT_LIST arguments, stream));        \
    }                                                                                              \
    comm_result_t name##Config(COMPAT_PARAMETERS(parameters),                                      \
                               const struct compat_call_config *config) {                          \
        COMM_TRY(compat_check_call_config(config));                                                \
        return compat_result(ours(send, recv, count, type, COMPAT_LIST arguments, stream));        \
    }

COMPAT_COLLECTIVES(DEFINE_COLLECTIVE)

comm_result_t ncclBcast(void *buffer, size_t count, comm_type_t type, int root, comm_t comm,
                        comm_stream_t stream) {
    return compat_result(comm_broadcast(buffer, buffer, count, type, root, comm, stream));
}

comm_result_t ncclSend(const void *send, size_t count, comm_type_t type, int peer, comm_t comm,
                       comm_stream_t stream) {
    return compat_result(comm_send(send, count, type, peer, comm, stream));
}

comm_result_t ncclRecv(void *recv, size_t count, comm_type_t type, int peer, comm_t comm,
                       comm_stream_t stream) {
    return compat_result(comm_recv(recv, count, type, peer, comm, stream));
}

comm_result_t ncclGroupStart(void) {
    deferred_start_group();
    return compat_result(comm_group_start());
}

comm_result_t ncclGroupEnd(void) {
    comm_result_t deferred = deferred_end_group(true);
    comm_result_t result = compat_result(comm_group_end());
    return deferred != COMM_SUCCESS ? deferred : result;
}

comm_result_t ncclRedOpCreatePreMulSum(comm_op_t *op, void *scalar, comm_type_t type,
                                       enum compat_residence residence, comm_t comm) {
    if (residence != COMPAT_SCALAR_DEVICE && residence != COMPAT_SCALAR_HOST)
        return compat_fail(COMM_ERROR_ARGUMENT, "%d is not a ncclScalarResidence_t", residence);
    comm_memory_t memory = residence == COMPAT_SCALAR_HOST ? COMM_MEMORY_HOST : COMM_MEMORY_GPU;
    return compat_result(comm_op_create_premul_sum(op, scalar, type, memory, comm));
}

comm_result_t ncclRedOpDestroy(comm_op_t op, comm_t comm) {
    return compat_result(comm_op_destroy(op, comm));
}

comm_result_t ncclGroupSimulateEnd(struct compat_estimate *estimate) {
    float microseconds = 0;
    deferred_end_group(false);
    COMM_TRY(compat_result(comm_group_estimate(&microseconds)));
    if (!estimate) return COMM_SUCCESS;
    if (estimate->header.magic != COMPAT_ESTIMATE_MAGIC)
        return compat_fail(COMM_ERROR_ARGUMENT, "ncclGroupSimulateEnd: start its argument from "
                                                "NCCL_SIM_INFO_INITIALIZER");
    estimate->microseconds = microseconds;
    return COMM_SUCCESS;
}
