/* The functions of reduce.h, compiled for one instruction set. All sets give the same bits. */
#ifndef COMM_ENGINE_HOST_REDUCER_H
#define COMM_ENGINE_HOST_REDUCER_H

#include "comm.h"
#include <stdbool.h>
#include <stdint.h>

struct host_reducer {
    void (*reduce)(void *out, const void *const *sources, int source_count, size_t count,
                   comm_type_t type, comm_op_t op, int divisor);
    void (*reduce_carried)(void *out, const void *const *sources, int source_count, size_t count,
                           comm_type_t type, comm_op_t op, int divisor, bool takes_wide,
                           bool gives_wide);
    void (*scale)(void *out, const void *in, size_t count, comm_type_t type, uint64_t scale);
    uint64_t (*widen)(const void *element, comm_type_t type);
};

extern const struct host_reducer host_reducer_baseline, host_reducer_avx2;

#endif
