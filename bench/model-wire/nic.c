/* The emulated NIC's process. It runs the engine for one rank's process, and maps the memory that
 * the engine copies between. Its arguments are that process's id and its descriptor of the queue.
 *
 * A real NIC needs nothing of the rank's CUDA context. A copy kernel in that context would: it
 * would deadlock with any call that waits for the context's kernels, such as a lazy load. */
#include "cuda_check.h"
#include "gpu.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static void print_line(int level, unsigned long flags, const char *file, int line,
                       const char *format, ...) {
    (void)level, (void)flags, (void)file, (void)line;
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
}

static int map_host_memory(CUdeviceptr *base, void **memory, int descriptor, size_t bytes) {
    WIRE_TRY(process_share(memory, descriptor, bytes));
    CUDA_TRY(cuMemHostRegister, *memory, bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    CUDA_TRY(cuMemHostGetDevicePointer, base, *memory, 0);
    return NCCL_NET_OK;
}

static int map_gpu_memory(CUdeviceptr *base, int descriptor, size_t bytes) {
    CUmemGenericAllocationHandle handle;
    CUDA_TRY(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)descriptor,
             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUDA_TRY(cuMemAddressReserve, base, bytes, 0, 0, 0);
    CUDA_TRY(cuMemMap, *base, bytes, 0, handle, 0);
    CUDA_TRY(cuMemSetAccess, *base, bytes, &access, 1);
    return NCCL_NET_OK;
}

/* Mappings last as long as the process, since unmapping would wait for the engine. */
static int map(CUdeviceptr *base, void **host_memory, const struct gpu_export *allocation) {
    if (allocation->descriptor < 0) {
        CUipcMemHandle legacy;
        memcpy(&legacy, allocation->legacy, sizeof legacy);
        CUDA_TRY(cuIpcOpenMemHandle, base, legacy, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        return NCCL_NET_OK;
    }
    int descriptor;
    WIRE_TRY(process_borrow(&descriptor, allocation->pid, allocation->descriptor));
    int status = allocation->is_host_memory
                     ? map_host_memory(base, host_memory, descriptor, allocation->bytes)
                     : map_gpu_memory(base, descriptor, allocation->bytes);
    close(descriptor);
    return status;
}

/* Answers each export with its address here, or zero, until the rank's process has ended. */
static void serve(void) {
    struct gpu_export allocation;
    while (recv(STDIN_FILENO, &allocation, sizeof allocation, 0) == sizeof allocation) {
        CUdeviceptr base;
        void *host_memory;
        if (map(&base, &host_memory, &allocation) != NCCL_NET_OK) base = 0;
        send(STDIN_FILENO, &base, sizeof base, MSG_NOSIGNAL);
    }
}

static int run(int pid, int queue_descriptor) {
    CUcontext context;
    CUDA_TRY(cuInit, 0);
    CUDA_TRY(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA_TRY(cuCtxSetCurrent, context);
    CUdeviceptr queue_on_gpu;
    void *queue = NULL;
    WIRE_TRY(map(&queue_on_gpu, &queue,
                 &(struct gpu_export){.pid = pid,
                                      .descriptor = queue_descriptor,
                                      .bytes = sizeof(struct engine_queue),
                                      .is_host_memory = true}));
    const char *failure = engine_start((struct engine_queue *)queue_on_gpu);
    if (failure) return process_fail("cannot start the copy engine: %s", failure);
    serve();
    engine_stop(queue);
    return NCCL_NET_OK;
}

int main(int count, char **words) {
    process_set_logger(print_line);
    if (count != 3) return process_fail("only libnccl-net-model.so starts this program");
    closefrom(STDERR_FILENO + 1);                  /* They would keep the rank's sockets open. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1); /* MPS has few hardware queues to give. */
    return run((int)strtol(words[1], NULL, 10), (int)strtol(words[2], NULL, 10));
}
