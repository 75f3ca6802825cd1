/* The GPU code that is embedded in the library, and its launch. */
#ifndef COMM_DEVICE_KERNELS_H
#define COMM_DEVICE_KERNELS_H

#include "base/signature.h"
#include "device/cuda_driver.h"
#include "device/kernel_images.h"

/* What one file in kernels/ defines. */
struct kernel_file {
    cuda_module_t module;
    cuda_function_t functions[2][TYPE_COUNT]; /* by work.latency and type */
};

struct kernels {
    struct kernel_file files[MAX_KERNEL_FILES];
    bool overlap; /* A kernel may start before the previous one has ended. */
};

/* `name` is that of a file in kernels/, without ".cu". The result is NULL if there is none. */
const struct kernel_file *kernels_find(const struct kernels *kernels, const char *name);

bool kernels_are_built(void);

/* Loads every kernel but that of NVLS into the current context. Left to its first launch, loading
 * would wait for the device, where a peer's kernel may be waiting for this one. */
comm_result_t kernels_load(struct kernels *kernels);

/* Loads that one too, unless it has been. GPUs before Hopper have none, which is an error. */
comm_result_t kernels_load_nvls(struct kernels *kernels);

comm_result_t kernels_launch(const struct kernels *kernels, cuda_function_t function, int blocks,
                             int threads, void *arguments, comm_stream_t stream);

#endif
