/* The arguments of the kernel in nccl_inlined.cu. */
#ifndef TESTS_SIM_NCCL_INLINED_H
#define TESTS_SIM_NCCL_INLINED_H

#include "compat/nccl_device_types.h"

struct inlined_result {
    uint32_t sum, aborted_waits;
};

struct inlined_arguments {
    uint64_t device_comm[32];
    struct compat_layout layout;
    struct compat_resource_handle barrier; /* If its count is zero, the device communicator's. */
    uint32_t *words;                       /* in a window, one for each block */
    int rounds;
    struct inlined_result *results; /* one for each block */
};

#endif
