/* Finds NaNs and infinities by their bits, for COMM_CHECK_NAN. Shared with kernels. */
#ifndef COMM_BASE_NAN_H
#define COMM_BASE_NAN_H

#include "base/signature.h"
#include "comm.h"

/* The masks repeat for each element of a word. A type without NaN has zeros. */
struct nan_masks {
    uint64_t ones;         /* These bits are all set in exactly the elements that are not finite. */
    uint64_t lowest, sign; /* These are the lowest of those bits, and the bit above them. */
    uint32_t element_bytes;
};

PORTABLE struct nan_masks nan_masks_of(int type) {
    uint32_t bytes = type == COMM_FLOAT64                            ? 8
                     : type == COMM_FLOAT32                          ? 4
                     : type == COMM_FLOAT16 || type == COMM_BFLOAT16 ? 2
                                                                     : 1;
    uint64_t ones = type == COMM_FLOAT64       ? 0x7FFULL << 52
                    : type == COMM_FLOAT32     ? 0x7F800000
                    : type == COMM_FLOAT16     ? 0x7C00
                    : type == COMM_BFLOAT16    ? 0x7F80
                    : type == COMM_FLOAT8_E5M2 ? 0x7C
                    : type == COMM_FLOAT8_E4M3 ? 0x7F
                                               : 0;
    uint64_t each = ~0ULL / (~0ULL >> (64 - 8 * bytes)), lowest = ones & -ones;
    struct nan_masks masks = {ones * each, lowest * each, (ones + lowest) * each, bytes};
    return masks;
}

/* Not zero if an element of the word is not finite, since only all ones carry into the sign. */
PORTABLE uint64_t nan_flags(uint64_t word, const struct nan_masks *masks) {
    return ((word & masks->ones) + masks->lowest) & masks->sign;
}

enum nan_value { NAN_NONE, NAN_NAN, NAN_INFINITY, NAN_MINUS_INFINITY, NAN_VALUES };

/* Looks at the bytes from `start` to `end`. It gives the index of the first element that is not
 * finite, times NAN_VALUES, plus its value; or zero. */
PORTABLE uint64_t nan_find(const char *input, uint64_t start, uint64_t end,
                           const struct nan_masks *masks) {
    for (uint64_t at = start; at < end; at += masks->element_bytes) {
        uint64_t bits = 0;
        for (uint32_t i = 0; i < masks->element_bytes; i++)
            bits |= (uint64_t)(uint8_t)input[at + i] << 8 * i;
        if (!nan_flags(bits, masks)) continue;
        /* A type whose mask takes all its bits has no infinity. */
        bool is_nan = bits & ~(masks->ones | masks->sign) || masks->lowest & 1;
        return at / masks->element_bytes * NAN_VALUES + (is_nan               ? NAN_NAN
                                                         : bits & masks->sign ? NAN_MINUS_INFINITY
                                                                              : NAN_INFINITY);
    }
    return 0;
}

#endif
