/* The examples' error handling: say what failed, and exit. */
#ifndef EXAMPLES_CHECK_H
#define EXAMPLES_CHECK_H

#include <comm.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call, success, describe)                                                             \
    do {                                                                                           \
        __typeof__(call) status = (call);                                                          \
        if (status != (success)) {                                                                 \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, describe(status));                  \
            exit(EXIT_FAILURE);                                                                    \
        }                                                                                          \
    } while (0)

/* libcomm has already printed the full message, which comm_get_last_error also gives. */
#define COMM_CHECK(call) CHECK(call, COMM_SUCCESS, comm_get_error_string)
#define CUDA_CHECK(call) CHECK(call, cudaSuccess, cudaGetErrorString)

/* Rank r contributes r + i at index i. */
static inline void fill_values(float *values, int count, int rank) {
    for (int i = 0; i < count; i++) values[i] = (float)(rank + i);
}

static inline void check_sums(const float *sums, int count, int rank, int nranks) {
    int sum_of_ranks = nranks * (nranks - 1) / 2;
    for (int i = 0; i < count; i++) {
        if (sums[i] == (float)(sum_of_ranks + nranks * i)) continue;
        fprintf(stderr, "rank %d: element %d is wrong: %g\n", rank, i, sums[i]);
        exit(EXIT_FAILURE);
    }
    printf("rank %d of %d: all %d sums are right\n", rank, nranks, count);
}

#endif
