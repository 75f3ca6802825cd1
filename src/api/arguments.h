/* Checks the ranks and buffers that a caller passes. */
#ifndef COMM_API_ARGUMENTS_H
#define COMM_API_ARGUMENTS_H

#include "base/types.h"
#include "communicator/state.h"

/* `role` is "peer" or "root". */
static inline comm_result_t arguments_check_rank(comm_t comm, int rank, const char *role) {
    if (rank >= 0 && rank < comm->nranks) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "the %s, %d, is not a rank between 0 and %d", role, rank,
                     comm->nranks - 1);
}

static inline comm_result_t arguments_check_buffer(const struct engine *engine, const void *buffer,
                                                   comm_type_t type, const char *name,
                                                   comm_stream_t stream) {
    if (!buffer) return error_null(name);
    if ((uintptr_t)buffer & (type_bytes(type) - 1))
        return error_set(COMM_ERROR_ARGUMENT, "the %s, %p, is not aligned for %s", name, buffer,
                         type_name(type));
    return engine_check_pointer(engine, buffer, name, &stream);
}

#endif
