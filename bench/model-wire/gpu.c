#include "gpu.h"

#include "cuda_check.h"
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_MAPPINGS = 8192 };

const bool gpu_is_supported = true;

_Static_assert(sizeof(CUipcMemHandle) == sizeof((struct gpu_export *)0)->legacy, "an IPC handle");

/* It guards the socket to the NIC's process, the queue and the list of mappings. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int nic_socket = -1;
static struct engine_queue *queue;

/* ---- The NIC's process ---- */

/* The program lies beside the plug-in. It gets a session of its own, so that a signal for the job
 * lets it stop its kernel: a client that dies with a running kernel can harm others under MPS. */
static int spawn(int socket, int queue_descriptor) {
    Dl_info plugin;
    if (!dladdr(&lock, &plugin)) return process_fail("cannot find the plug-in's own file");
    char path[PATH_MAX], pid[16], descriptor[16];
    snprintf(path, sizeof path, "%.*smodel-nic",
             (int)(basename(plugin.dli_fname) - plugin.dli_fname), plugin.dli_fname);
    snprintf(pid, sizeof pid, "%d", getpid());
    snprintf(descriptor, sizeof descriptor, "%d", queue_descriptor);
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    int error = posix_spawn(NULL, path, &actions, &attributes,
                            (char *[]){path, pid, descriptor, NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error ? process_fail("cannot start %s: %s", path, strerror(error)) : NCCL_NET_OK;
}

static int open_once(void) {
    static int queue_descriptor = -1;
    if (nic_socket >= 0) return NCCL_NET_OK;
    if (queue_descriptor < 0) queue_descriptor = memfd_create("wire-queue", MFD_CLOEXEC);
    if (!queue) WIRE_TRY(process_share((void **)&queue, queue_descriptor, sizeof *queue));
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0)
        return process_fail("cannot make a socket: %s", strerror(errno));
    int status = spawn(sockets[1], queue_descriptor);
    close(sockets[1]);
    if (status == NCCL_NET_OK)
        nic_socket = sockets[0];
    else
        close(sockets[0]);
    return status;
}

int gpu_open(void) {
    pthread_mutex_lock(&lock);
    int status = open_once();
    pthread_mutex_unlock(&lock);
    return status;
}

static int ask_to_map(uint64_t *base, const struct gpu_export *allocation) {
    if (TEMP_FAILURE_RETRY(send(nic_socket, allocation, sizeof *allocation, MSG_NOSIGNAL)) < 0 ||
        TEMP_FAILURE_RETRY(recv(nic_socket, base, sizeof *base, 0)) != sizeof *base)
        return process_fail("its process, model-nic, has ended");
    return *base ? NCCL_NET_OK : process_fail("cannot map memory of process %d", allocation->pid);
}

/* ---- Memory ---- */

/* All ranks share device 0. */
static int enter_gpu(void) {
    static _Thread_local CUcontext context;
    if (context) return NCCL_NET_OK;
    CUDA_TRY(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA_TRY(cuCtxSetCurrent, context);
    return NCCL_NET_OK;
}

int gpu_export(struct gpu_export *allocation, void *data) {
    static _Atomic uint32_t exports;
    WIRE_TRY(enter_gpu());
    CUdeviceptr base;
    size_t bytes;
    CUDA_TRY(cuMemGetAddressRange, &base, &bytes, (CUdeviceptr)data);
    *allocation = (struct gpu_export){.serial = (uint64_t)getpid() << 32 | ++exports,
                                      .base = base,
                                      .bytes = bytes,
                                      .pid = getpid(),
                                      .descriptor = -1};
    CUmemGenericAllocationHandle handle;
    if (cuMemRetainAllocationHandle(&handle, data) != CUDA_SUCCESS) {
        CUDA_TRY(cuIpcGetMemHandle, (CUipcMemHandle *)allocation->legacy, base);
        return NCCL_NET_OK;
    }
    CUresult exported = cuMemExportToShareableHandle(&allocation->descriptor, handle,
                                                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    CUDA_TRY(cuMemRelease, handle);
    return cuda_check(exported, "cuMemExportToShareableHandle");
}

int gpu_pin(uint64_t *address, int descriptor, size_t bytes) {
    struct gpu_export file = {
        .bytes = bytes, .pid = getpid(), .descriptor = descriptor, .is_host_memory = true};
    pthread_mutex_lock(&lock);
    int status = ask_to_map(address, &file);
    pthread_mutex_unlock(&lock);
    return status;
}

static int find_mapping(uint64_t *base, const struct gpu_export *allocation) {
    static struct { uint64_t serial, base; } mappings[MAX_MAPPINGS];
    static int count;
    int at = 0;
    while (at < count && mappings[at].serial != allocation->serial) at++;
    if (at == MAX_MAPPINGS) return process_fail("more than %d GPU buffers are mapped", at);
    if (at == count) {
        WIRE_TRY(ask_to_map(&mappings[at].base, allocation));
        mappings[count++].serial = allocation->serial;
    }
    *base = mappings[at].base;
    return NCCL_NET_OK;
}

int gpu_translate(uint64_t *address, const struct gpu_export *allocation, uint64_t exported) {
    uint64_t base = 0;
    pthread_mutex_lock(&lock);
    int status = find_mapping(&base, allocation);
    pthread_mutex_unlock(&lock);
    *address = base + exported - allocation->base;
    return status;
}

void gpu_start_write(const struct engine_order *order) {
    pthread_mutex_lock(&lock);
    queue->orders[queue->ordered % ENGINE_ORDERS] = *order;
    __atomic_store_n(&queue->ordered, queue->ordered + 1, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&lock);
}
