/* All that comm_device.h asks of the GPU. Programs use none of these names directly.
 *
 * A peer may be another GPU or a CPU, so every access that synchronises with one has system scope.
 * Atomic operations touch only this rank's own GPU memory. */
#ifndef COMM_DEVICE_HARDWARE_H
#define COMM_DEVICE_HARDWARE_H

#include <stdint.h>

#define COMM_INLINE static __device__ __forceinline__

/* A spin loop looks for an abort, and notes its wait, once in this many passes. */
#define COMM_PASSES_PER_CHECK 256

COMM_INLINE uint64_t comm_load_acquire(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

COMM_INLINE uint64_t comm_load_relaxed(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

COMM_INLINE void comm_store_relaxed(uint64_t *at, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

/* Makes the relaxed stores that follow release what this thread has done or seen. */
COMM_INLINE void comm_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

COMM_INLINE uint32_t comm_atomic_add32(uint32_t *at, uint32_t value) {
    return atomicAdd(at, value);
}

COMM_INLINE uint64_t comm_atomic_add(uint64_t *at, uint64_t value) {
    return atomicAdd((unsigned long long *)at, value);
}

COMM_INLINE uint64_t comm_atomic_exchange(uint64_t *at, uint64_t value) {
    return atomicExch((unsigned long long *)at, value);
}

COMM_INLINE bool comm_atomic_replace(uint64_t *at, uint64_t expected, uint64_t value) {
    return atomicCAS((unsigned long long *)at, expected, value) == expected;
}

COMM_INLINE uint64_t comm_clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Every pass of a spin loop calls this. A GPU's threads progress independently without it. */
COMM_INLINE void comm_spin() {}

/* The threads that make a call together: a whole block, or a whole warp. */
struct comm_threads {
    uint32_t index, count;
    bool is_block;
};

COMM_INLINE comm_threads comm_threads_of(bool is_block) {
    uint32_t index = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    if (is_block) return {index, blockDim.x * blockDim.y * blockDim.z, true};
    return {index % 32, 32, false};
}

/* A barrier, which returns whether any thread has voted true. */
COMM_INLINE bool comm_sync(comm_threads threads, bool vote) {
    if (threads.is_block) return __syncthreads_or(vote);
    __syncwarp();
    return __any_sync(~0U, vote);
}

/* A barrier, which gives all threads the value of the first. */
COMM_INLINE uint64_t comm_share(comm_threads threads, uint64_t value) {
    if (!threads.is_block) {
        __syncwarp();
        return __shfl_sync(~0U, value, 0);
    }
    __shared__ uint64_t shared;
    if (threads.index == 0) shared = value;
    __syncthreads();
    value = shared;
    __syncthreads();
    return value;
}

template <class Unit>
COMM_INLINE void comm_store_unit(Unit *at, Unit value) {
    *at = value;
}

typedef uint4 comm_vector;

#endif
