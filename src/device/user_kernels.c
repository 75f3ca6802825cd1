#include "device/user_kernels.h"
#include "base/system.h"

/* After any other error, the context runs no kernel again. */
static void *await_context(void *argument) {
    struct user_kernels *kernels = argument;
    void (*on_end)(void) = kernels->on_end;
    struct gpu_scope scope = gpu_enter(kernels->gpu);
    bool is_refused = cuda.context_synchronize() == CUDA_NOT_IN_CAPTURE;
    gpu_leave(kernels->gpu, scope);
    kernels->state = is_refused ? USER_KERNELS_UNKNOWN : USER_KERNELS_ENDED;
    on_end();
    return NULL;
}

void user_kernels_watch(struct user_kernels *kernels, const struct gpu *gpu, void (*on_end)(void)) {
    if (kernels->state != USER_KERNELS_UNKNOWN) return;
    if (!gpu->context || gpu_is_gone(gpu)) {
        kernels->state = USER_KERNELS_ENDED;
        return;
    }
    kernels->gpu = gpu;
    kernels->on_end = on_end;
    kernels->state = USER_KERNELS_AWAITED;
    pthread_t thread;
    if (system_start_thread(&thread, "comm-sync", await_context, kernels) == COMM_SUCCESS)
        pthread_detach(thread);
    else
        kernels->state = USER_KERNELS_UNKNOWN;
}
