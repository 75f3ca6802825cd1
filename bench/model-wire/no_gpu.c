/* The host build of the emulated NIC, which needs no CUDA and refuses GPU memory. */
#include "gpu.h"
#include "process.h"

const bool gpu_is_supported = false;

static int refuse(void) { return process_fail("this build carries only host memory"); }

int gpu_export(struct gpu_export *allocation, void *data) {
    return (void)allocation, (void)data, refuse();
}

int gpu_pin(uint64_t *on_gpu, void *memory, size_t bytes) {
    return (void)on_gpu, (void)memory, (void)bytes, refuse();
}

int gpu_start_write(const struct gpu_write *write) { return (void)write, refuse(); }

void gpu_keep_writing(void) {}
