/* Element arithmetic written from the formats' definitions, one value at a time. It shares no code
 * with the library. An element is passed as its bits, zero-extended. */
#ifndef TESTS_SUPPORT_REFERENCE_H
#define TESTS_SUPPORT_REFERENCE_H

#include "comm.h"
#include <stdbool.h>
#include <stdint.h>

size_t reference_bytes(comm_type_t type);
bool reference_is_float(comm_type_t type);

/* These give a float type's significant bits, and its smallest positive value. */
int reference_precision(comm_type_t type);
double reference_tiniest(comm_type_t type);

uint64_t reference_get(const void *array, size_t index, comm_type_t type);
void reference_set(void *array, size_t index, comm_type_t type, uint64_t element);

/* These convert a float type. Encoding rounds to nearest even, and 8-bit floats saturate. */
double reference_decode(uint64_t element, comm_type_t type);
uint64_t reference_encode(double value, comm_type_t type);

/* Reduces the values from left to right, in float32 for narrow floats. It then divides by
 * `divisor`, and rounds once. */
uint64_t reference_fold(const uint64_t *elements, int count, comm_type_t type, comm_op_t op,
                        int divisor);

/* The first hashes `seed`. The second gives the next value of the sequence that `state` holds. */
static inline uint64_t random_at(uint64_t seed) {
    seed = (seed ^ seed >> 30) * 0xbf58476d1ce4e5b9;
    seed = (seed ^ seed >> 27) * 0x94d049bb133111eb;
    return seed ^ seed >> 31;
}
static inline uint64_t random_next(uint64_t *state) {
    return random_at(*state += 0x9e3779b97f4a7c15);
}

#endif
