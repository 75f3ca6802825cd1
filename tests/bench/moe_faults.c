/* Plants the fault that FAULT names between moe_perf and the library, on host memory. */
#include "../../bench/driver/contender.h"
#include "comm.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int has_fault(const char *name) {
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(comm_moe_dispatch) __real_comm_moe_dispatch, __wrap_comm_moe_dispatch;
__typeof__(comm_moe_combine) __real_comm_moe_combine, __wrap_comm_moe_combine;

comm_result_t __wrap_comm_moe_dispatch(const comm_moe_dispatch_t *dispatch, comm_moe_t moe,
                                       comm_t comm, comm_stream_t stream) {
    comm_result_t result = __real_comm_moe_dispatch(dispatch, moe, comm, stream);
    ((unsigned char *)dispatch->rows)[5] += has_fault("row");
    dispatch->row_counts[0] += has_fault("count");
    if (has_fault("scale")) dispatch->row_scales[0] *= 2;
    return result;
}

comm_result_t __wrap_comm_moe_combine(const comm_moe_combine_t *combine, comm_moe_t moe,
                                      comm_t comm, comm_stream_t stream) {
    comm_result_t result = __real_comm_moe_combine(combine, moe, comm, stream);
    ((unsigned char *)combine->tokens)[300] += has_fault("token");
    return result;
}

/* A library may hang if an all-to-all is queued behind the one that connects it. */
__typeof__(comm_all_to_all) __real_comm_all_to_all, __wrap_comm_all_to_all;
__typeof__(contender_wait) __real_contender_wait, __wrap_contender_wait;
static bool is_connecting;

comm_result_t __wrap_comm_all_to_all(const void *send, void *recv, size_t count, comm_type_t type,
                                     comm_t comm, comm_stream_t stream) {
    static size_t connected_count;
    while (has_fault("connecting") && is_connecting) pause();
    is_connecting = count != connected_count;
    connected_count = count;
    return __real_comm_all_to_all(send, recv, count, type, comm, stream);
}

void __wrap_contender_wait(struct contender *contender) {
    __real_contender_wait(contender);
    is_connecting = false;
}
// NOLINTEND(bugprone-reserved-identifier)
