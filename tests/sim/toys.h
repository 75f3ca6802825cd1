/* The arguments of the small kernels with which the simulator itself is tested. */
#ifndef COMM_TESTS_SIM_TOYS_H
#define COMM_TESTS_SIM_TOYS_H

#include <stdint.h>

enum { TOY_THREADS = 64 };

struct toy_arguments {
    uint64_t *data, *flag;
    uint64_t value;
};

#endif
