/* The arguments of the kernels in device_header_kernels.cu. */
#ifndef TESTS_ENGINE_DEVICE_HEADER_KERNELS_H
#define TESTS_ENGINE_DEVICE_HEADER_KERNELS_H

#include "comm_device.h"

enum { TEST_THREADS = 64, TEST_WORDS = 100 };

struct test_arguments {
    comm_device_window_t window;
    uint32_t *counts; /* of wrong words, and of the threads whose calls returned false */
    int rounds, peer;
    uint64_t offset;
};

#endif
