/* Reductions on host memory, with the widest vectors that the processor has. */
#ifndef COMM_ENGINE_HOST_REDUCE_H
#define COMM_ENGINE_HOST_REDUCE_H

#include "comm.h"
#include <stdbool.h>
#include <stdint.h>

/* out = the fold of `sources` from left to right, divided by `divisor` unless that is 1. `op` is
 * sum, product, minimum or maximum. Narrow floats accumulate in float32 and are rounded once; the
 * rest of the arithmetic is as comm.h says. Pointers have their element's alignment, and `out` may
 * be one of the sources. A NaN result has every bit set but the sign. A single source that is not
 * divided is copied as it is. */
void host_reduce(void *out, const void *const *sources, int source_count, size_t count,
                 comm_type_t type, comm_op_t op, int divisor);

/* The same for narrow floats, where the first source is float32 if it `takes_wide`, and `out` if it
 * `gives_wide`. */
void host_reduce_carried(void *out, const void *const *sources, int source_count, size_t count,
                         comm_type_t type, comm_op_t op, int divisor, bool takes_wide,
                         bool gives_wide);

/* out = in * scale, rounded to the type. `scale` holds the bits of the type's accumulator in its
 * low bytes: a float32 for narrow floats, else the type itself. */
void host_scale(void *out, const void *in, size_t count, comm_type_t type, uint64_t scale);

/* One element, as host_scale takes its `scale`. */
uint64_t host_widen(const void *element, comm_type_t type);

#endif
