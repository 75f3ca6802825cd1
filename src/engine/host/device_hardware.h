/* The twin of comm/device_hardware.h, with which one thread of the host runs comm/device_fifo.h. */
#ifndef COMM_ENGINE_HOST_DEVICE_HARDWARE_H
#define COMM_ENGINE_HOST_DEVICE_HARDWARE_H

#include "base/system.h"
#include <string.h>

#define COMM_INLINE static inline

#define comm_load_acquire(at) __atomic_load_n(at, __ATOMIC_ACQUIRE)
#define comm_load_relaxed comm_load_acquire
#define comm_spin system_relax

/* Every store releases, so that no fence is needed. ThreadSanitizer does not understand fences. */
#define comm_store_relaxed(at, value) __atomic_store_n(at, value, __ATOMIC_RELEASE)
#define comm_fence() (void)0

COMM_INLINE bool comm_atomic_replace(uint64_t *at, uint64_t expected, uint64_t value) {
    return __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

struct comm_threads {
    uint32_t index, count;
};

#define ONE_THREAD ((struct comm_threads){0, 1})

COMM_INLINE bool comm_sync(struct comm_threads threads, bool vote) {
    (void)threads;
    return vote;
}

#define comm_copy(threads, to, from, bytes) memcpy(to, from, bytes)

#endif
