/* The arguments of the kernel in compare_kernel.cu. */
#ifndef TESTS_ENGINE_COMPARE_KERNEL_H
#define TESTS_ENGINE_COMPARE_KERNEL_H

#include <stdint.h>

enum { COMPARE_THREADS = 256 };

struct comparison {
    uint64_t *found;
    const uint64_t *expected, *fresh;
    uint64_t words;
    uint64_t label;        /* It is not zero. */
    uint64_t *first_wrong; /* This starts as zero, and gets the label of the first that differs. */
};

#endif
