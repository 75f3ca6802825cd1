/* A stretch of a buffer that holds, or should hold, a repeated tile. Host code and kernels share
 * it. */
#ifndef BENCH_SPAN_H
#define BENCH_SPAN_H

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SPAN_FUNCTION static inline __device__
#else
#define SPAN_FUNCTION static inline
#endif

/* The length is a prime, so that the check notices data that is a chunk or a block out of place. */
enum { TILE_ELEMENTS = 16381, TILE_BYTES = 8 * TILE_ELEMENTS };

/* Element i of `data` goes with element (phase + i) % TILE_ELEMENTS of `tile`. */
struct span {
    void *data;
    const void *tile;
    uint64_t count, phase;
    uint32_t element_bytes;
    uint32_t tolerance; /* in units of the last place */
    /* Unless `margin` is zero, the elements are floats, and may instead differ by that share of the
     * sum of their own magnitude and `typical`. */
    float margin, typical;
    uint32_t is_float16;
};

SPAN_FUNCTION uint64_t element_load(const void *array, uint64_t index, uint32_t bytes) {
    switch (bytes) {
    case 1: return ((const uint8_t *)array)[index];
    case 2: return ((const uint16_t *)array)[index];
    case 4: return ((const uint32_t *)array)[index];
    default: return ((const uint64_t *)array)[index];
    }
}

SPAN_FUNCTION void element_store(void *array, uint64_t index, uint32_t bytes, uint64_t bits) {
    switch (bytes) {
    case 1: ((uint8_t *)array)[index] = (uint8_t)bits; break;
    case 2: ((uint16_t *)array)[index] = (uint16_t)bits; break;
    case 4: ((uint32_t *)array)[index] = (uint32_t)bits; break;
    default: ((uint64_t *)array)[index] = bits;
    }
}

SPAN_FUNCTION uint64_t span_expected(const struct span *span, uint64_t index) {
    return element_load(span->tile, (span->phase + index) % TILE_ELEMENTS, span->element_bytes);
}

/* Takes float32, bfloat16 or float16. An infinity or a NaN of the last becomes a huge number. */
SPAN_FUNCTION float span_float_of(const struct span *span, uint64_t element) {
    uint32_t bits = (uint32_t)element << (32 - 8 * span->element_bytes);
    if (span->is_float16) bits = (bits & 0x80000000) | (bits & 0x7fffffff) >> 3;
    float value;
    memcpy(&value, &bits, sizeof value);
    return span->is_float16 ? value * 0x1p112F : value;
}

SPAN_FUNCTION int span_is_near(const struct span *span, float found, float expected) {
    float limit = span->margin * (span->typical + (expected < 0 ? -expected : expected));
    return found - expected <= limit && expected - found <= limit;
}

SPAN_FUNCTION int span_is_wrong(const struct span *span, uint64_t index) {
    uint64_t found = element_load(span->data, index, span->element_bytes);
    uint64_t expected = span_expected(span, index);
    if (span->margin > 0)
        return !span_is_near(span, span_float_of(span, found), span_float_of(span, expected));
    return (found > expected ? found - expected : expected - found) > span->tolerance;
}

#endif
