/* Lets the emulated NIC write into another process's GPU memory. The host build has no_gpu.c in
 * place of gpu.c. */
#ifndef BENCH_MODEL_WIRE_GPU_H
#define BENCH_MODEL_WIRE_GPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What another process needs to map an allocation. */
struct gpu_export {
    uint64_t serial; /* No other allocation on this machine ever has this number. */
    uint64_t base, bytes;
    int descriptor; /* It is the exporter's, or -1 if `legacy` holds an IPC handle. */
    char legacy[64];
};

struct gpu_write {
    const void *from;
    int pid; /* This is the exporting process. */
    const struct gpu_export *allocation;
    uint64_t to; /* This is an address in the exporting process. */
    uint32_t bytes;
    uint64_t flag; /* The word at this GPU address is set to `value` afterwards. */
    uint32_t value;
};

extern const bool gpu_is_supported;

/* Exports the allocation that holds `data`. The caller closes the descriptor. */
int gpu_export(struct gpu_export *allocation, void *data);

/* Pins host memory for good, and gives the GPU's address of it. */
int gpu_pin(uint64_t *on_gpu, void *memory, size_t bytes);

int gpu_start_write(const struct gpu_write *write);

/* To be called while a write is awaited, since the engine may have retired just before it. */
void gpu_keep_writing(void);

#endif
