/* The host build of the emulated NIC, which needs no CUDA and refuses GPU memory. */
#include "gpu.h"
#include "process.h"

const bool gpu_is_supported = false;

static int refuse(void) { return process_fail("this build carries only host memory"); }

int gpu_open(void) { return NCCL_NET_OK; }

int gpu_export(struct gpu_export *allocation, void *data) {
    return (void)allocation, (void)data, refuse();
}

int gpu_pin(uint64_t *address, int descriptor, size_t bytes) {
    return (void)address, (void)descriptor, (void)bytes, refuse();
}

int gpu_translate(uint64_t *address, const struct gpu_export *allocation, uint64_t exported) {
    return (void)address, (void)allocation, (void)exported, refuse();
}

void gpu_start_write(const struct engine_order *order) { (void)order; }
