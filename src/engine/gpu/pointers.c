/* Tells memory that kernels can reach from memory that would fault them. */
#include "engine/gpu/gpu_engine.h"
#include "engine/gpu/state.h"
#include <sys/uio.h>
#include <unistd.h>

static bool host_can_read(const void *pointer) {
    char byte;
    struct iovec to = {&byte, 1}, from = {(void *)pointer, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1;
}

static bool is_capturing(comm_stream_t stream) {
    int status = CUDA_CAPTURE_NONE;
    cuda.capture_info(stream, &status, NULL, NULL, NULL, NULL);
    return status != CUDA_CAPTURE_NONE;
}

/* A graph's own allocations are mapped only when it runs. Until then, all that can be said of them
 * is that they are not the host's. */
static bool is_reachable(const void *pointer, const comm_stream_t *stream) {
    void *on_device = NULL, *answer = &on_device;
    cuda.pointer_attributes(1, &(int){CUDA_POINTER_ON_DEVICE}, &answer, pointer);
    return on_device || ((!stream || is_capturing(*stream)) && !host_can_read(pointer));
}

comm_result_t gpu_engine_check_pointer(const struct engine *base, const void *pointer,
                                       const char *name, const comm_stream_t *stream) {
    if (((const struct gpu_engine *)base)->reaches_pageable) return COMM_SUCCESS;
    const struct gpu *gpu = base->view.gpu;
    cuda_context_t previous = gpu_switch(gpu);
    bool reachable = is_reachable(pointer, stream);
    gpu_switch_back(gpu, previous);
    if (reachable) return COMM_SUCCESS;
    return error_set(
        COMM_ERROR_ARGUMENT,
        "GPU %d cannot reach the %s, %p. Pass that GPU's memory or pinned host memory, "
        "or create the communicator with COMM_MEMORY_HOST.",
        gpu->device, name, pointer);
}
