/* Plants the fault that FAULT names between moe_perf and the library, on host memory. */
#include "comm.h"
#include <stdlib.h>
#include <string.h>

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
// NOLINTEND(bugprone-reserved-identifier)
