/* The loops of reduce.h. Each instruction set compiles them once, as VECTOR_REDUCER. */
#ifndef COMM_ENGINE_HOST_REDUCE_LOOPS_H
#define COMM_ENGINE_HOST_REDUCE_LOOPS_H

#include "engine/host/reduce_vector.h"
#include "engine/host/reducer.h"

enum { UNROLL = 4 };
#define EACH_UNROLLED(i) _Pragma("GCC unroll 4") for (size_t i = 0; (i) < UNROLL; (i)++)

// clang-format off
#define EACH_TYPE(X)                                                                               \
    X(COMM_INT8) X(COMM_UINT8) X(COMM_INT32) X(COMM_UINT32) X(COMM_INT64) X(COMM_UINT64)           \
    X(COMM_FLOAT16) X(COMM_FLOAT32) X(COMM_FLOAT64) X(COMM_BFLOAT16)                               \
    X(COMM_FLOAT8_E4M3) X(COMM_FLOAT8_E5M2)
// clang-format on

/* Up to one vector, in fixed pieces: memcpy would be a string instruction that is slow to start. */
VECTOR_INLINE char *copy_short(char *to, const char *from, size_t bytes) {
    size_t at = 0;
#pragma GCC unroll 6
    for (int bit = 5; bit >= 0; bit--) {
        size_t piece = (size_t)1 << bit;
        if (piece > VECTOR_BYTES || !(bytes & piece)) continue;
        memcpy(to + at, from + at, piece);
        at += piece;
    }
    return to;
}

/* The ends of arrays share one slower copy of the code, which stays within `bytes`. */
static VECTOR_TARGET __attribute__((noinline)) vector_t load_part(const char *at, size_t bytes,
                                                                  comm_type_t type) {
    char padded[VECTOR_BYTES] = {0};
    return vector_load(bytes < stored_bytes(type) ? copy_short(padded, at, bytes) : at, type);
}

static VECTOR_TARGET __attribute__((noinline)) void store_part(char *at, size_t bytes,
                                                               vector_t value, comm_type_t type) {
    char padded[VECTOR_BYTES];
    vector_store(padded, value, type);
    copy_short(at, padded, bytes < stored_bytes(type) ? bytes : stored_bytes(type));
}

/* Returns how many bytes it did: all but the last few vectors. */
VECTOR_INLINE size_t fold_bulk(char *out, const char *const *sources, int source_count,
                               size_t bytes, comm_type_t type, comm_op_t op, int divisor) {
    size_t step = stored_bytes(type), at = 0;
    for (; at + UNROLL * step <= bytes; at += UNROLL * step) {
        vector_t folds[UNROLL];
        EACH_UNROLLED(i) folds[i] = vector_load(sources[0] + at + i * step, type);
        for (int source = 1; source < source_count; source++) {
            const char *from = sources[source] + at;
            EACH_UNROLLED(i)
            folds[i] = vector_combine(folds[i], vector_load(from + i * step, type), type, op);
        }
        if (op == COMM_SUM && divisor != 1) {
            EACH_UNROLLED(i) folds[i] = vector_divide(folds[i], type, divisor);
        }
        EACH_UNROLLED(i) vector_store(out + at + i * step, folds[i], type);
    }
    return at;
}

VECTOR_INLINE size_t fold_bulk_by_op(char *out, const char *const *sources, int source_count,
                                     size_t bytes, comm_type_t type, comm_op_t op, int divisor) {
    if (op == COMM_SUM)
        return fold_bulk(out, sources, source_count, bytes, type, COMM_SUM, divisor);
    if (divisor != 1) return 0;
    if (op == COMM_PROD) return fold_bulk(out, sources, source_count, bytes, type, COMM_PROD, 1);
    if (op == COMM_MAX) return fold_bulk(out, sources, source_count, bytes, type, COMM_MAX, 1);
    return fold_bulk(out, sources, source_count, bytes, type, COMM_MIN, 1);
}

static VECTOR_TARGET void reduce(void *out, const void *const *untyped_sources, int source_count,
                                 size_t count, comm_type_t type, comm_op_t op, int divisor) {
    const char *const *sources = (const char *const *)untyped_sources;
    size_t bytes = count * type_bytes(type), at = 0;
    switch (type) {
#define FOLD_BULK(constant)                                                                        \
    case constant:                                                                                 \
        at = fold_bulk_by_op(out, sources, source_count, bytes, constant, op, divisor);            \
        break;
        EACH_TYPE(FOLD_BULK)
    }
    for (; at < bytes; at += stored_bytes(type)) {
        vector_t fold = load_part(sources[0] + at, bytes - at, type);
        for (int source = 1; source < source_count; source++)
            fold =
                vector_combine(fold, load_part(sources[source] + at, bytes - at, type), type, op);
        if (divisor != 1) fold = vector_divide(fold, type, divisor);
        store_part((char *)out + at, bytes - at, fold, type);
    }
    vector_finish();
}

static VECTOR_TARGET void reduce_carried(void *out, const void *const *sources, int source_count,
                                         size_t count, comm_type_t type, comm_op_t op, int divisor,
                                         bool takes_wide, bool gives_wide) {
    comm_type_t given = gives_wide ? COMM_FLOAT32 : type;
    for (size_t at = 0; at < count; at += VECTOR_BYTES / sizeof(float)) {
        vector_t fold = {0};
        for (int source = 0; source < source_count; source++) {
            comm_type_t taken = source == 0 && takes_wide ? COMM_FLOAT32 : type;
            vector_t next = load_part((const char *)sources[source] + at * type_bytes(taken),
                                      (count - at) * type_bytes(taken), taken);
            fold = source == 0 ? next : vector_combine(fold, next, COMM_FLOAT32, op);
        }
        if (divisor != 1) fold = vector_divide(fold, COMM_FLOAT32, divisor);
        store_part((char *)out + at * type_bytes(given), (count - at) * type_bytes(given), fold,
                   given);
    }
    vector_finish();
}

VECTOR_INLINE size_t scale_bulk(char *out, const char *in, size_t bytes, comm_type_t type,
                                vector_t factors) {
    size_t at = 0;
    for (; at + stored_bytes(type) <= bytes; at += stored_bytes(type))
        vector_store(out + at, vector_combine(vector_load(in + at, type), factors, type, COMM_PROD),
                     type);
    return at;
}

VECTOR_INLINE size_t accumulator_bytes(comm_type_t type) {
    return type_is_narrow_float(type) ? sizeof(float) : type_bytes(type);
}

static VECTOR_TARGET void multiply(void *out, const void *in, size_t count, comm_type_t type,
                                   uint64_t factor) {
    uint64_t element_mask = UINT64_MAX >> (64 - 8 * accumulator_bytes(type));
    vector_t factors = (vector_t)((VECTOR_OF(uint64_t)){0} +
                                  (factor & element_mask) * (UINT64_MAX / element_mask));
    size_t bytes = count * type_bytes(type), at = 0;
    switch (type) {
#define SCALE_BULK(constant)                                                                       \
    case constant: at = scale_bulk(out, in, bytes, constant, factors); break;
        EACH_TYPE(SCALE_BULK)
    }
    if (at < bytes) {
        vector_t rest = load_part((const char *)in + at, bytes - at, type);
        store_part((char *)out + at, bytes - at, vector_combine(rest, factors, type, COMM_PROD),
                   type);
    }
    vector_finish();
}

static VECTOR_TARGET uint64_t widen(const void *element, comm_type_t type) {
    return AS(uint64_t, load_part(element, type_bytes(type), type))[0];
}

const struct host_reducer VECTOR_REDUCER = {reduce, reduce_carried, multiply, widen};

#endif
