/* A stretch of a buffer that holds, or should hold, a repeated tile. Host code and kernels share
 * it. */
#ifndef BENCH_SPAN_H
#define BENCH_SPAN_H

#include <stdint.h>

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

SPAN_FUNCTION int span_is_wrong(const struct span *span, uint64_t index) {
    uint64_t found = element_load(span->data, index, span->element_bytes);
    uint64_t expected = span_expected(span, index);
    return (found > expected ? found - expected : expected - found) > span->tolerance;
}

#endif
