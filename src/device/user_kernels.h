/* Finds out when a program's own kernels, which the library does not see, have ended. */
#ifndef COMM_DEVICE_USER_KERNELS_H
#define COMM_DEVICE_USER_KERNELS_H

#include "device/gpu.h"

/* Starts zeroed, and must stay while its state is USER_KERNELS_AWAITED. */
struct user_kernels {
    _Atomic enum { USER_KERNELS_UNKNOWN, USER_KERNELS_AWAITED, USER_KERNELS_ENDED } state;
    const struct gpu *gpu;
    void (*on_end)(void);
};

/* Has a thread wait for all that is enqueued in the context, and then call `on_end`. CUDA refuses
 * that wait, and spoils the capture, while a stream is being captured; the state is then unknown
 * again. */
void user_kernels_watch(struct user_kernels *kernels, const struct gpu *gpu, void (*on_end)(void));

#endif
