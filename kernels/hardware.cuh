// Everything the kernels ask of the hardware: ordering between ranks, barriers and clocks.
//
// Another rank may be another GPU or a CPU, so every access that synchronises with one has system
// scope. Only 8 bytes are atomic: a 16-byte access is two such words. Nothing that a peer writes is
// read through the non-coherent cache, and atomics touch this rank's own GPU memory alone.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define DEVICE_CALLED __device__ __noinline__
#define FOR_UNROLLED(...) _Pragma("unroll") for (__VA_ARGS__)
#define FOR_ROLLED(...) _Pragma("unroll 1") for (__VA_ARGS__)
#define BLOCK_SHARED __shared__
#define KERNEL(name, threads, blocks_per_multiprocessor, Arguments)                                \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_multiprocessor)               \
        name(const __grid_constant__ Arguments arguments)

struct alignas(16) Words {
    uint64_t low, high;
};

// ---- Between ranks ----

DEVICE uint64_t load_relaxed(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

DEVICE uint64_t load_acquire(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

DEVICE Words load_words_relaxed(const void *at) {
    Words value;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.low), "=l"(value.high)
                 : "l"(at)
                 : "memory");
    return value;
}

DEVICE Words load_words_acquire(const void *at) {
    Words value;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.low), "=l"(value.high)
                 : "l"(at)
                 : "memory");
    return value;
}

DEVICE void store_relaxed(uint64_t *at, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

DEVICE void store_words_relaxed(void *at, Words value) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(value.low),
                 "l"(value.high)
                 : "memory");
}

// Under an `if`, each of a series of accesses would get a branch, and wait for its own address.
DEVICE void load_words_relaxed_if(bool wanted, const void *at, Words &value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0;"
                 "  @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
                 : "+l"(value.low), "+l"(value.high)
                 : "l"(at), "r"((uint32_t)wanted)
                 : "memory");
}

DEVICE void store_words_relaxed_if(bool wanted, void *at, Words value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0;"
                 "  @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }" ::"l"(at),
                 "l"(value.low), "l"(value.high), "r"((uint32_t)wanted)
                 : "memory");
}

// Makes the relaxed stores that follow release what this thread has done or seen.
DEVICE void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// ---- Bulk data, ordered by the above ----

// How L2 is to treat an access. The caller's buffers stream through once, and a slot is dead once
// read: both should leave the cache to the slots that are on their way.
DEVICE uint64_t cache_policy(bool streaming) {
    uint64_t passing = 0, staying = 0;
#if __CUDA_ARCH__ >= 800
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(passing));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(staying));
#endif
    return streaming ? passing : staying;
}

#if __CUDA_ARCH__ >= 800
#define CACHE_HINT ".L2::cache_hint"
#define CACHE_POLICY ", %5"
#else
#define CACHE_HINT ""
#define CACHE_POLICY ""
#endif

// A Vector has 32-bit parts. With the 64-bit parts of Words, most elements would cost a move on
// their way in and out.
struct alignas(16) Vector {
    uint32_t x, y, z, w;
};

template <bool streaming>
DEVICE Vector load_bulk(const void *at) {
    Vector value;
    asm volatile("ld.global.cg" CACHE_HINT ".v4.u32 {%0, %1, %2, %3}, [%4]" CACHE_POLICY ";"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(at), "l"(cache_policy(streaming))
                 : "memory");
    return value;
}

template <bool streaming>
DEVICE void store_bulk(void *at, Vector value) {
    asm volatile("st.global" CACHE_HINT ".v4.u32 [%4], {%0, %1, %2, %3}" CACHE_POLICY
                 ";" ::"r"(value.x),
                 "r"(value.y), "r"(value.z), "r"(value.w), "l"(at), "l"(cache_policy(streaming))
                 : "memory");
}

template <bool streaming>
DEVICE void load_bulk_if(bool wanted, const void *at, Vector &value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0; @p ld.global.cg" CACHE_HINT
                 ".v4.u32 {%0, %1, %2, %3}, [%4]" CACHE_POLICY "; }"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "l"(at), "l"(cache_policy(streaming)), "r"((uint32_t)wanted)
                 : "memory");
}

DEVICE void store_bulk_if(bool wanted, void *at, Vector value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
                 "  @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(value.x),
                 "r"(value.y), "r"(value.z), "r"(value.w), "l"(at), "r"((uint32_t)wanted)
                 : "memory");
}

// The same for single elements.
template <bool streaming, class Stored>
DEVICE Stored load_element(const void *at) {
    return streaming ? __ldcs(static_cast<const Stored *>(at)) : *static_cast<const Stored *>(at);
}

template <bool streaming, class Stored>
DEVICE void store_element(void *at, Stored value) {
    if (streaming)
        __stcs(static_cast<Stored *>(at), value);
    else
        *static_cast<Stored *>(at) = value;
}

// ---- Between the kernels of one stream ----

// A kernel may start while the one before it still runs. Until it has called this, it must not
// touch memory that kernels write.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks start, so no block that this kernel depends on may still need a
// multiprocessor. A call by one thread counts for its whole block.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Between the blocks of one rank ----

DEVICE uint32_t local_add(uint32_t *at, uint32_t value) { return atomicAdd(at, value); }
DEVICE bool local_replace(uint64_t *at, uint64_t expected, uint64_t value) {
    return atomicCAS(reinterpret_cast<unsigned long long *>(at), expected, value) == expected;
}
DEVICE uint64_t local_exchange(uint64_t *at, uint64_t value) {
    return atomicExch(reinterpret_cast<unsigned long long *>(at), value);
}
// Counts from 0 to `last`, then starts again.
DEVICE void local_count_round(uint32_t *at, uint32_t last) {
    asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(at), "r"(last) : "memory");
}
DEVICE void local_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// ---- Within a block ----

DEVICE uint32_t thread_index() { return threadIdx.x; }
DEVICE uint32_t thread_count() { return blockDim.x; }
DEVICE uint32_t block_index() { return blockIdx.x; }
DEVICE uint32_t block_count() { return gridDim.x; }

// Waits for `threads` threads, whole warps, at barrier `id`; true if any of them passed true.
DEVICE bool barrier_any(uint32_t id, uint32_t threads, bool vote) {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p;"
                 "  selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(id), "r"(threads), "r"((uint32_t)vote)
                 : "memory");
    return any;
}

// All 32 threads of a warp call these together.
DEVICE uint32_t warp_ballot(bool vote) { return __ballot_sync(~0U, vote); }
DEVICE uint64_t warp_read(uint64_t value, int lane) { return __shfl_sync(~0U, value, lane); }
DEVICE void warp_barrier() { __syncwarp(); }

DEVICE int lowest_bit(uint32_t mask) { return __ffs((int)mask) - 1; }
DEVICE int count_bits(uint32_t mask) { return __popc(mask); }

// ---- Waiting ----

DEVICE uint64_t clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// A spin loop looks for an abort, and notes its wait, once in this many passes.
constexpr uint32_t PASSES_PER_CHECK = 256;

// Every pass of a spin loop calls this. A GPU needs nothing: its threads progress independently.
DEVICE void spin_again() {}
DEVICE void sleep_ns(uint32_t nanoseconds) { __nanosleep(nanoseconds); }

// ---- Narrow floats, two at a time, the first in the low bits; rounding is to nearest even ----

struct FloatPair {
    float first, second;
};

DEVICE FloatPair widen_float16(uint32_t bits) {
    float2 pair = __half22float2(*reinterpret_cast<__half2 *>(&bits));
    return {pair.x, pair.y};
}

DEVICE uint32_t narrow_float16(FloatPair pair) {
    __half2 halves = __floats2half2_rn(pair.first, pair.second);
    return *reinterpret_cast<uint32_t *>(&halves);
}

DEVICE FloatPair widen_bfloat16(uint32_t bits) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
}

DEVICE uint32_t narrow_bfloat16(FloatPair pair) {
    __nv_bfloat162 halves = __floats2bfloat162_rn(pair.first, pair.second);
    return *reinterpret_cast<uint32_t *>(&halves);
}

DEVICE uint32_t add_float16(uint32_t left, uint32_t right) {
    uint32_t sums;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(left), "r"(right));
    return sums;
}

DEVICE uint32_t add_bfloat16(uint32_t left, uint32_t right) {
#if __CUDA_ARCH__ >= 900
    uint32_t sums;
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sums) : "r"(left), "r"(right));
    return sums;
#else
    FloatPair a = widen_bfloat16(left), b = widen_bfloat16(right);
    return narrow_bfloat16({a.first + b.first, a.second + b.second});
#endif
}

// Before sm_89 these are long routines, and inlining them would take most of the build's time.
#if __CUDA_ARCH__ >= 890
#define FLOAT8_CONVERSION DEVICE
#else
#define FLOAT8_CONVERSION DEVICE_CALLED
#endif

template <bool e4m3>
FLOAT8_CONVERSION FloatPair widen_float8(uint32_t bits) {
    __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(bits, e4m3 ? __NV_E4M3 : __NV_E5M2);
    return widen_float16(halves.x | (uint32_t)halves.y << 16);
}

// Saturates to the largest finite value.
template <bool e4m3>
FLOAT8_CONVERSION uint32_t narrow_float8(FloatPair pair) {
    return __nv_cvt_float2_to_fp8x2({pair.first, pair.second}, __NV_SATFINITE,
                                    e4m3 ? __NV_E4M3 : __NV_E5M2);
}
