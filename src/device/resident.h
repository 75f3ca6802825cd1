/* Keeps the kernels loaded as long as their context lives, and pinned memory until the context's
 * last communicator is gone.
 *
 * Unloading a module, unpinning memory and freeing a plain allocation each wait for every running
 * kernel, and hold up the launches of other threads meanwhile. A kernel that waits for one of those
 * launches would never end. */
#ifndef COMM_DEVICE_RESIDENT_H
#define COMM_DEVICE_RESIDENT_H

#include "device/gpu.h"
#include "device/kernels.h"

/* Each communicator calls these two once, in the GPU's context, around all the calls below. With
 * `may_wait`, the release may wait for the device. */
comm_result_t resident_acquire(const struct gpu *gpu, const struct kernels **kernels);
void resident_release(const struct gpu *gpu, bool may_wait);

/* As kernels_load_nvls. The first call in a context waits for the device. */
comm_result_t resident_load_nvls(const struct gpu *gpu);

/* Zeroed host memory, which kernels reach at the same address if there is a GPU. */
comm_result_t resident_allocate(const struct gpu *gpu, size_t bytes, void **memory);

/* Pins whole pages of a shared memory file, and gives their address for kernels alone. */
comm_result_t resident_map(const struct gpu *gpu, int descriptor, size_t offset, size_t bytes,
                           void **memory);

/* Takes back what those two gave; `memory` may be NULL. */
void resident_free(const struct gpu *gpu, void *memory, size_t bytes);

/* Frees a plain allocation of the current context, but not while that has communicators. */
void resident_discard(void *on_gpu, size_t bytes);

#endif
