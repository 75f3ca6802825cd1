/* The arguments of the benchmarks' own kernels. */
#ifndef BENCH_KERNELS_H
#define BENCH_KERNELS_H

#include "span.h"

enum { BLOCK_THREADS = 256, BLOCKS_PER_MULTIPROCESSOR = 4, VECTOR_BYTES = 16 };

struct count_arguments {
    struct span span;
    uint32_t *total;
};

struct zero_copy_arguments {
    const void *in;
    void *out;
    uint64_t slice_vectors;
    int nranks;
};

#endif
