/* Where a rank's buffers live, a GPU or host memory, and the benchmark's own work on them. */
#ifndef BENCH_DEVICE_H
#define BENCH_DEVICE_H

#include "device/cuda_driver.h"
#include "kernels.h"

#define DRIVER(name, ...) device_require(CUDA_CALL(name, __VA_ARGS__))

enum kernel {
    KERNEL_FILL,
    KERNEL_COUNT_WRONG,
    KERNEL_EMPTY,
    KERNEL_BUSY,
    KERNEL_ZERO_COPY,
    KERNEL_COUNT
};
enum tile { TILE_INPUT, TILE_RESULT, TILE_COUNT };

struct device {
    int ordinal; /* or COMM_DEVICE_HOST */
    char name[96], uuid[16];
    cuda_context_t context;
    comm_stream_t stream;
    cuda_module_t module;
    bool has_kernels; /* if not, a GPU's buffers are filled and checked through host copies */
    cuda_function_t kernels[KERNEL_COUNT];
    void *tiles[TILE_COUNT]; /* on the GPU if it has the kernels, else on the host */
    void *wrong_total;
    int multiprocessors;
    bool waits_asleep;
};

void device_require(comm_result_t result);
int device_gpu_count(void); /* 0 in a host-only build */
static inline bool device_is_gpu(const struct device *device) { return device->ordinal >= 0; }

/* Opening makes the device current; the functions after device_select need it to be. */
void device_open(struct device *device, int ordinal);

/* Makes device_wait sleep, to leave the core to other threads. Call it on the thread that waits. */
void device_stop_spinning(struct device *device);
void device_select(const struct device *device);
void device_close(struct device *device);

void *device_allocate_host(size_t bytes); /* page-aligned, to be released with free */
void *device_allocate(const struct device *device, size_t bytes);
void device_free(const struct device *device, void *memory);
size_t device_free_bytes(const struct device *device); /* 0 on the host */

/* These are ordered on the device's stream. */
void device_copy(const struct device *device, void *to, const void *from, size_t bytes); /* waits */
void device_set_tile(struct device *device, enum tile tile, const void *contents);
void device_fill(const struct device *device, struct span span);
void device_poison(const struct device *device, void *memory, size_t bytes);
uint64_t device_count_wrong(const struct device *device, struct span span);
void device_launch(const struct device *device, enum kernel kernel, size_t blocks, void *arguments);
void device_keep_busy(const struct device *device, int ms);
void device_wait(const struct device *device);

#endif
