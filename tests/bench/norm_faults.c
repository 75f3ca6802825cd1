/* Plants the fault that FAULT names between allreduce_norm_perf and the library, on host memory. */
#include "comm.h"
#include <stdlib.h>
#include <string.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(comm_all_reduce_norm) __real_comm_all_reduce_norm, __wrap_comm_all_reduce_norm;

comm_result_t __wrap_comm_all_reduce_norm(const void *send, const void *residual,
                                          const void *weight, void *new_residual, void *normed,
                                          size_t tokens, size_t hidden, comm_type_t type,
                                          float epsilon, const comm_quantization_t *quantization,
                                          comm_t comm, comm_stream_t stream) {
    const char *fault = getenv("FAULT");
    if (!fault) abort();
    comm_result_t result = __real_comm_all_reduce_norm(
        send, strcmp(fault, "residual") == 0 ? NULL : residual, weight, new_residual, normed,
        tokens - (strcmp(fault, "last-token") == 0), hidden, type,
        strcmp(fault, "epsilon") == 0 ? 1 : epsilon, quantization, comm, stream);
    if (strcmp(fault, "scale") == 0) quantization->scales[tokens - 1] *= 1.001F;
    return result;
}
// NOLINTEND(bugprone-reserved-identifier)
