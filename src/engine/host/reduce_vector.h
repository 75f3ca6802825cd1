/* The arithmetic of every element type on one vector, as the GPU does it.
 *
 * The including file defines VECTOR_BYTES, VECTOR_TARGET and VECTOR_AVX2. Where `type` and `op` are
 * constants, each function folds to a few instructions. */
#ifndef COMM_ENGINE_HOST_REDUCE_VECTOR_H
#define COMM_ENGINE_HOST_REDUCE_VECTOR_H

#include "base/types.h"
#include <string.h>
#if VECTOR_AVX2
#include <immintrin.h>
#endif

#define VECTOR_INLINE static inline __attribute__((always_inline)) VECTOR_TARGET
#define VECTOR_OF(element) element __attribute__((vector_size(VECTOR_BYTES)))

/* Holds the bits of accumulators of any type: a narrow float takes the place of a float32. */
typedef VECTOR_OF(int32_t) vector_t;
typedef VECTOR_OF(int32_t) __attribute__((aligned(1), may_alias)) unaligned_t;
typedef VECTOR_OF(uint32_t) words_t;
typedef VECTOR_OF(float) floats_t;
typedef VECTOR_OF(double) doubles_t;
typedef uint16_t packed_halves_t __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint8_t packed_bytes_t __attribute__((vector_size(VECTOR_BYTES / 4)));

enum { FLOAT_INFINITY = 0x7f800000, FLOAT_MANTISSA_BITS = 23, FLOAT_BIAS = 127 };

/* How much memory one vector of accumulators stands for. */
VECTOR_INLINE size_t stored_bytes(comm_type_t type) {
    return type_is_narrow_float(type) ? VECTOR_BYTES / sizeof(float) * type_bytes(type)
                                      : VECTOR_BYTES;
}

VECTOR_INLINE vector_t repeat(int32_t word) { return (vector_t){0} + word; }

/* Each element of `mask` is all ones or all zeros. */
VECTOR_INLINE vector_t choose(vector_t mask, vector_t yes, vector_t no) {
#if VECTOR_AVX2
    return (vector_t)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)mask);
#else
    return (mask & yes) | (~mask & no);
#endif
}

/* Wide registers left in use slow the caller's SSE code down, and gcc does not always
 * clear them. */
VECTOR_INLINE void vector_finish(void) {
#if VECTOR_AVX2
    _mm256_zeroupper();
#endif
}

// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
VECTOR_INLINE vector_t float_is_nan(vector_t value) { return (floats_t)value != (floats_t)value; }
VECTOR_INLINE vector_t double_is_nan(vector_t value) {
    return (vector_t)((doubles_t)value != (doubles_t)value);
}
// NOLINTEND(misc-redundant-expression)

/* ---- Narrow floats ---- */

struct format {
    int sign_bit, mantissa_bits, bias;
    int first_special; /* the lowest code that is infinite or NaN */
    int overflow;      /* the code that larger values get */
};

VECTOR_INLINE struct format format_of(comm_type_t type) {
    return type == COMM_FLOAT16       ? (struct format){15, 10, 15, 0x7c00, 0x7c00}
           : type == COMM_FLOAT8_E4M3 ? (struct format){7, 3, 7, 0x7f, 0x7e}
                                      : (struct format){7, 2, 15, 0x7c, 0x7b};
}

VECTOR_INLINE vector_t power_of_two(int exponent) {
    return repeat((exponent + FLOAT_BIAS) << FLOAT_MANTISSA_BITS);
}

VECTOR_INLINE vector_t decode(vector_t code, struct format format) {
    vector_t magnitude = code & ((1 << format.sign_bit) - 1);
    vector_t normal =
        (magnitude << (FLOAT_MANTISSA_BITS - format.mantissa_bits)) + power_of_two(-format.bias);
    floats_t subnormal = __builtin_convertvector(magnitude, floats_t) *
                         (floats_t)power_of_two(1 - format.bias - format.mantissa_bits);
    return choose(magnitude < 1 << format.mantissa_bits, (vector_t)subnormal, normal) |
           ((magnitude >= format.first_special) & FLOAT_INFINITY) |
           (vector_t)((words_t)code >> format.sign_bit << 31);
}

/* To nearest, ties to even. */
VECTOR_INLINE vector_t drop_bits(vector_t value, int count) {
    words_t bits = (words_t)value;
    return (vector_t)((bits + ((1U << (count - 1)) - 1) + (bits >> count & 1)) >> count);
}

VECTOR_INLINE vector_t encode(vector_t value, struct format format) {
    int dropped = FLOAT_MANTISSA_BITS - format.mantissa_bits;
    vector_t magnitude = value & INT32_MAX;
    vector_t normal = drop_bits(magnitude - power_of_two(-format.bias), dropped);
    /* The last bit of this float is worth one subnormal step, so the addition does the rounding. */
    vector_t anchor = power_of_two(1 - format.bias + dropped);
    vector_t subnormal = (vector_t)((floats_t)magnitude + (floats_t)anchor) - anchor;
    vector_t code = choose(magnitude < power_of_two(1 - format.bias), subnormal, normal);
    code = choose(code > format.overflow, repeat(format.overflow), code);
    code |= (vector_t)((words_t)value >> 31 << format.sign_bit);
    return choose(float_is_nan(value), repeat((1 << format.sign_bit) - 1), code);
}

/* Zero-extends stored elements of one or two bytes to 32 bits. */
VECTOR_INLINE vector_t load_codes(const char *at, size_t bytes) {
#if VECTOR_AVX2
    return (vector_t)(bytes == 2 ? _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)at))
                                 : _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)at)));
#else
    packed_halves_t halves;
    packed_bytes_t singles;
    if (bytes == 2) {
        memcpy(&halves, at, sizeof halves);
    } else {
        memcpy(&singles, at, sizeof singles);
        halves = __builtin_convertvector(singles, packed_halves_t);
    }
    return __builtin_convertvector(halves, vector_t);
#endif
}

VECTOR_INLINE void store_codes(char *at, vector_t codes, size_t bytes) {
#if VECTOR_AVX2
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)codes),
                                      _mm256_extracti128_si256((__m256i)codes, 1));
    __m128i singles = _mm_packus_epi16(halves, halves);
#else
    packed_halves_t halves = __builtin_convertvector(codes, packed_halves_t);
    packed_bytes_t singles = __builtin_convertvector(halves, packed_bytes_t);
#endif
    if (bytes == 2)
        memcpy(at, &halves, VECTOR_BYTES / 2);
    else
        memcpy(at, &singles, VECTOR_BYTES / 4);
}

/* ---- Every type ---- */

VECTOR_INLINE vector_t vector_load(const char *at, comm_type_t type) {
#if VECTOR_AVX2
    if (type == COMM_FLOAT16) return (vector_t)_mm256_cvtph_ps(_mm_loadu_si128((const void *)at));
#endif
    if (type == COMM_BFLOAT16) return (vector_t)((words_t)load_codes(at, 2) << 16);
    if (type_is_narrow_float(type))
        return decode(load_codes(at, type_bytes(type)), format_of(type));
    return *(const unaligned_t *)at;
}

/* Which NaN an operation gives depends on the processor and on the order that the compiler gave the
 * operands. All become the GPU's: every bit set but the sign. */
VECTOR_INLINE vector_t unify_nans(vector_t value, comm_type_t type) {
    if (type == COMM_FLOAT64)
        return choose(double_is_nan(value), (vector_t)((VECTOR_OF(int64_t)){0} + INT64_MAX), value);
    return type >= COMM_FLOAT16 ? choose(float_is_nan(value), repeat(INT32_MAX), value) : value;
}

VECTOR_INLINE void vector_store(char *at, vector_t value, comm_type_t type) {
#if VECTOR_AVX2
    if (type == COMM_FLOAT16) {
        __m128i halves =
            _mm256_cvtps_ph((__m256)unify_nans(value, type), _MM_FROUND_TO_NEAREST_INT);
        memcpy(at, &halves, sizeof halves);
        return;
    }
#endif
    if (type == COMM_BFLOAT16) {
        store_codes(at, choose(float_is_nan(value), repeat(INT16_MAX), drop_bits(value, 16)), 2);
    } else if (type_is_narrow_float(type)) {
        store_codes(at, encode(value, format_of(type)), type_bytes(type));
    } else {
        *(unaligned_t *)at = unify_nans(value, type);
    }
}

#define AS(element, value) ((VECTOR_OF(element))(value))

/* Sums and products are taken as `wrapping`, comparisons as `ordered`. A tie keeps `left`, and so
 * does a NaN there, since it fails every comparison. */
#define COMBINE(wrapping, ordered, right_is_nan)                                                   \
    (op == COMM_SUM ? (vector_t)(AS(wrapping, left) + AS(wrapping, right))                         \
     : op == COMM_PROD                                                                             \
         ? (vector_t)(AS(wrapping, left) * AS(wrapping, right))                                    \
         : choose((vector_t)(op == COMM_MAX ? AS(ordered, right) > AS(ordered, left)               \
                                            : AS(ordered, right) < AS(ordered, left)) |            \
                      (right_is_nan),                                                              \
                  right, left))

VECTOR_INLINE vector_t vector_combine(vector_t left, vector_t right, comm_type_t type,
                                      comm_op_t op) {
    switch (type) {
    case COMM_INT8: return COMBINE(uint8_t, int8_t, 0);
    case COMM_UINT8: return COMBINE(uint8_t, uint8_t, 0);
    case COMM_INT32: return COMBINE(uint32_t, int32_t, 0);
    case COMM_UINT32: return COMBINE(uint32_t, uint32_t, 0);
    case COMM_INT64: return COMBINE(uint64_t, int64_t, 0);
    case COMM_UINT64: return COMBINE(uint64_t, uint64_t, 0);
    case COMM_FLOAT64: return COMBINE(double, double, double_is_nan(right));
    default: return COMBINE(float, float, float_is_nan(right));
    }
}

/* One by one: no vector instruction divides integers, and `divisor` may not fit in an element. */
#define DIVIDE(element)                                                                            \
    __extension__({                                                                                \
        VECTOR_OF(element) each = AS(element, value);                                              \
        for (size_t i = 0; i < VECTOR_BYTES / sizeof(element); i++) each[i] /= divisor;            \
        (vector_t) each;                                                                           \
    })

static VECTOR_TARGET __attribute__((noinline)) vector_t
divide_integers(vector_t value, comm_type_t type, int divisor) {
    switch (type) {
    case COMM_INT8: return DIVIDE(int8_t);
    case COMM_UINT8: return DIVIDE(uint8_t);
    case COMM_INT32: return DIVIDE(int32_t);
    case COMM_UINT32: return DIVIDE(uint32_t);
    case COMM_INT64: return DIVIDE(int64_t);
    default: return DIVIDE(uint64_t);
    }
}

VECTOR_INLINE vector_t vector_divide(vector_t value, comm_type_t type, int divisor) {
    if (type == COMM_FLOAT64) return (vector_t)((doubles_t)value / (double)divisor);
    if (type >= COMM_FLOAT16) return (vector_t)((floats_t)value / (float)divisor);
    return divide_integers(value, type, divisor);
}

#endif
