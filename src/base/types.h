/* Sizes and names of element types, operators and collectives. */
#ifndef COMM_BASE_TYPES_H
#define COMM_BASE_TYPES_H

#include "base/error.h"
#include "base/signature.h"

static inline size_t type_bytes(comm_type_t type) {
    static const uint8_t bytes[TYPE_COUNT] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return bytes[type];
}

/* Those that accumulate in float32. */
static inline bool type_is_narrow_float(comm_type_t type) {
    return type == COMM_FLOAT16 || type == COMM_BFLOAT16 || type == COMM_FLOAT8_E4M3 ||
           type == COMM_FLOAT8_E5M2;
}

/* Those whose range may be too short for a sum over all ranks. */
static inline bool type_has_short_range(comm_type_t type) {
    return type == COMM_FLOAT16 || type == COMM_FLOAT8_E4M3 || type == COMM_FLOAT8_E5M2;
}

/* The others share the generic kernels. */
static inline bool type_has_own_kernels(comm_type_t type) {
    return type == COMM_UINT8 || type == COMM_FLOAT16 || type == COMM_FLOAT32 ||
           type == COMM_BFLOAT16;
}

/* Those that comm_all_reduce_norm takes. */
static inline bool type_has_norm(comm_type_t type) {
    return type == COMM_BFLOAT16 || type == COMM_FLOAT16 || type == COMM_FLOAT32;
}

/* Those whose sums may cross between hosts in a wire type. */
static inline bool type_takes_wire(comm_type_t type) { return type_has_norm(type); }

static inline comm_result_t type_check(comm_type_t type) {
    if ((unsigned)type < TYPE_COUNT) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "%d is no element type", type);
}

/* These accept any number, since it may come from another rank. */
const char *type_name(int type); /* "float32", "float8_e4m3" */
const char *op_name(int op);     /* "sum" */
const char *kind_name(int kind); /* "all-reduce" */

#endif
