/* Lets the emulated NIC write into another process's GPU memory, through the process of nic.c. The
 * host build has no_gpu.c in place of gpu.c. */
#ifndef BENCH_MODEL_WIRE_GPU_H
#define BENCH_MODEL_WIRE_GPU_H

#include "engine.h"
#include <stdbool.h>
#include <stddef.h>

/* What another process needs to map an allocation. */
struct gpu_export {
    uint64_t serial; /* No other allocation on this machine ever has this number. */
    uint64_t base, bytes;
    int pid;
    int descriptor;      /* It is the exporter's, or -1 if `legacy` holds an IPC handle. */
    bool is_host_memory; /* The descriptor is a file's. */
    char legacy[64];
};

extern const bool gpu_is_supported;

/* Starts the NIC's process, unless it runs already. It ends when this process does. */
int gpu_open(void);

/* Exports the allocation that holds `data`. The caller closes the descriptor. */
int gpu_export(struct gpu_export *allocation, void *data);

/* Both give an address for the engine, which stays valid. The first pins a file. The second takes
 * an address in the process that exported `allocation`. */
int gpu_pin(uint64_t *address, int descriptor, size_t bytes);
int gpu_translate(uint64_t *address, const struct gpu_export *allocation, uint64_t exported);

void gpu_start_write(const struct engine_order *order);

#endif
