#include "device/gpu.h"
#include "base/error.h"
#include "device/kernels.h"
#include <sys/param.h>

/* The caller's buffers may well be on the GPU, and the host engine would crash on them. A driver
 * that does not start runs no program, so it counts as none. */
static comm_result_t check_that_no_gpu_is_visible(void) {
    int count;
    if (cuda_load(&count) != COMM_SUCCESS || count == 0) return COMM_SUCCESS;
    return error_set(
        COMM_ERROR_USAGE,
        "a GPU is visible, but this libcomm was built without nvcc and cannot use it. "
        "Build it again with the CUDA toolkit. To use host memory, ask for COMM_MEMORY_HOST "
        "(memory=\"host\" in Python), or set CUDA_VISIBLE_DEVICES to nothing.");
}

comm_result_t gpu_device_for(comm_memory_t memory, int *device) {
    *device = COMM_DEVICE_HOST;
    if (memory == COMM_MEMORY_HOST) return COMM_SUCCESS;
    if (memory == COMM_MEMORY_AUTO && !kernels_are_built()) return check_that_no_gpu_is_visible();
    int count;
    COMM_TRY(cuda_load(&count));
    if (count > 0 || memory == COMM_MEMORY_GPU) *device = GPU_CURRENT;
    return COMM_SUCCESS;
}

unsigned long long gpu_context_id(cuda_context_t context) {
    unsigned long long id;
    return cuda.context_id(context, &id) == CUDA_OK ? id + 1 : 0;
}

static comm_result_t attach_primary(struct gpu *gpu, int device) {
    CUDA_TRY(primary_retain, &gpu->context, device);
    gpu->context_id = gpu_context_id(gpu->context);
    gpu->device = device;
    gpu->primary = true;
    return COMM_SUCCESS;
}

comm_result_t gpu_attach(struct gpu *gpu, int device) {
    *gpu = (struct gpu){.device = COMM_DEVICE_HOST};
    if (device == COMM_DEVICE_HOST) return COMM_SUCCESS;
    if (!kernels_are_built())
        return error_set(COMM_ERROR_USAGE, "this libcomm was built without nvcc, so it cannot use "
                                           "a GPU. Build it again with the CUDA toolkit.");
    int count;
    COMM_TRY(cuda_load(&count));
    if (count == 0)
        return error_set(COMM_ERROR_CUDA, "a GPU was asked for, but CUDA shows none. Check the "
                                          "driver and CUDA_VISIBLE_DEVICES.");
    if (device >= count)
        return error_set(COMM_ERROR_ARGUMENT, "there is no device %d: CUDA shows %d", device,
                         count);
    if (device != GPU_CURRENT) return attach_primary(gpu, device);

    cuda_context_t current;
    CUDA_TRY(context_get, &current);
    if (!current) return attach_primary(gpu, 0);
    CUDA_TRY(context_device, &device);
    gpu->context = current;
    gpu->context_id = gpu_context_id(current);
    gpu->device = device;
    return COMM_SUCCESS;
}

comm_result_t gpu_attach_like(struct gpu *gpu, const struct gpu *other) {
    if (other->primary) return gpu_attach(gpu, other->device);
    *gpu = *other;
    return COMM_SUCCESS;
}

void gpu_detach(struct gpu *gpu) {
    if (gpu->primary) cuda.primary_release(gpu->device);
    gpu->primary = false;
}

struct gpu_scope gpu_enter(const struct gpu *gpu) {
    struct gpu_scope scope = {NULL, CUDA_CAPTURE_RELAXED};
    if (!gpu->context) return scope;
    scope.context = gpu_switch(gpu);
    cuda.capture_exchange_mode(&scope.capture_mode);
    return scope;
}

void gpu_leave(const struct gpu *gpu, struct gpu_scope scope) {
    if (!gpu->context) return;
    cuda.capture_exchange_mode(&scope.capture_mode);
    gpu_switch_back(gpu, scope.context);
}

int gpu_attribute(int device, int attribute) {
    int value;
    return cuda.device_attribute(&value, attribute, device) == CUDA_OK ? value : 0;
}

int gpu_multiprocessors(const struct gpu *gpu) {
    unsigned count = gpu_attribute(gpu->device, CUDA_MULTIPROCESSORS);
    struct cuda_affinity affinity = {0};
    if (cuda.context_affinity(&affinity, CUDA_AFFINITY_MULTIPROCESSORS) == CUDA_OK &&
        affinity.multiprocessors > 0)
        count = MIN(count, affinity.multiprocessors);
    struct cuda_resource resource = {0};
    if (cuda.context_resource &&
        cuda.context_resource(gpu->context, &resource, CUDA_RESOURCE_MULTIPROCESSORS) == CUDA_OK &&
        resource.multiprocessors > 0)
        count = MIN(count, resource.multiprocessors);
    return (int)count;
}
