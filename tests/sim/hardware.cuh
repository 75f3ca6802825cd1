// The twin of kernels/hardware.cuh, with which g++ compiles the kernels for the simulator.
#pragma once

#include "kernel.h"

#define DEVICE inline
#define DEVICE_CALLED inline __attribute__((noinline))
#define FOR_UNROLLED(...) for (__VA_ARGS__)
#define FOR_ROLLED(...) for (__VA_ARGS__)
#define BLOCK_SHARED static thread_local
#define KERNEL(name, threads, blocks_per_multiprocessor, Arguments)                                \
    SIM_KERNEL(name, threads, blocks_per_multiprocessor, Arguments)
#define SIM_KERNEL(name, threads, blocks_per_multiprocessor, Arguments)                            \
    static void name(const Arguments &arguments);                                                  \
    static void name##_run(const void *bytes) { name(*static_cast<const Arguments *>(bytes)); }    \
    __attribute__((used, section("sim_kernels"))) static sim::Kernel name##_kernel = {             \
        #name, name##_run, sizeof(Arguments), threads, blocks_per_multiprocessor};                 \
    static void name(const Arguments &arguments)

DEVICE uint64_t load_relaxed(const uint64_t *at) { return sim::load_word(at); }
DEVICE uint64_t load_acquire(const uint64_t *at) { return sim::load_word(at); }
DEVICE Words load_words_relaxed(const void *at) { return sim::load_words(at); }
DEVICE Words load_words_acquire(const void *at) { return sim::load_words(at); }
DEVICE void store_relaxed(uint64_t *at, uint64_t value) { sim::store_word(at, value); }
DEVICE void store_words_relaxed(void *at, Words value) { sim::store_words(at, value); }
DEVICE void fence_release() { sim::system_fence(); }

DEVICE void load_words_relaxed_if(bool wanted, const void *at, Words &value) {
    if (wanted) value = sim::load_words(at);
}

DEVICE void store_words_relaxed_if(bool wanted, void *at, Words value) {
    if (wanted) sim::store_words(at, value);
}

struct alignas(16) Vector {
    uint32_t x, y, z, w;
};

template <bool streaming>
DEVICE Vector load_bulk(const void *at) {
    return __builtin_bit_cast(Vector, sim::load_bulk(at));
}

template <bool streaming>
DEVICE void store_bulk(void *at, Vector value) {
    sim::store_bulk(at, __builtin_bit_cast(Words, value));
}

template <bool streaming>
DEVICE void load_bulk_if(bool wanted, const void *at, Vector &value) {
    if (wanted) value = load_bulk<false>(at);
}

DEVICE void store_bulk_if(bool wanted, void *at, Vector value) {
    if (wanted) store_bulk<false>(at, value);
}

template <bool streaming, class Stored>
DEVICE Stored load_element(const void *at) {
    return *static_cast<const Stored *>(at);
}

template <bool streaming, class Stored>
DEVICE void store_element(void *at, Stored value) {
    *static_cast<Stored *>(at) = value;
}

// The kernels of a stream never overlap here.
DEVICE void await_previous_kernel() {}
DEVICE void admit_next_kernel() {}

DEVICE uint32_t local_add(uint32_t *at, uint32_t value) {
    return __atomic_fetch_add(sim::atomic_target(at), value, __ATOMIC_SEQ_CST);
}

DEVICE bool local_replace(uint64_t *at, uint64_t expected, uint64_t value) {
    return __atomic_compare_exchange_n(sim::atomic_target(at), &expected, value, false,
                                       __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

DEVICE uint64_t local_exchange(uint64_t *at, uint64_t value) {
    return __atomic_exchange_n(sim::atomic_target(at), value, __ATOMIC_SEQ_CST);
}

DEVICE uint32_t local_count_round(uint32_t *at, uint32_t last) {
    uint32_t seen = 0;
    while (!__atomic_compare_exchange_n(sim::atomic_target(at), &seen, seen >= last ? 0 : seen + 1,
                                        false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
    }
    return seen;
}

DEVICE void local_fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

DEVICE uint32_t thread_index() { return sim::position().thread; }
DEVICE uint32_t thread_count() { return sim::position().threads; }
DEVICE uint32_t block_index() { return sim::position().block; }
DEVICE uint32_t block_count() { return sim::position().blocks; }

DEVICE bool barrier_any(uint32_t id, uint32_t threads, bool vote) {
    return sim::barrier(id, threads, vote);
}

DEVICE uint32_t warp_ballot(bool vote) {
    return (uint32_t)sim::warp_operation(sim::WarpOperation::ballot, vote, 0);
}

DEVICE uint64_t warp_read(uint64_t value, int lane) {
    return sim::warp_operation(sim::WarpOperation::read, value, lane);
}

DEVICE void warp_barrier() { sim::warp_operation(sim::WarpOperation::barrier, 0, 0); }

DEVICE int lowest_bit(uint32_t mask) { return __builtin_ffs((int)mask) - 1; }
DEVICE int count_bits(uint32_t mask) { return __builtin_popcount(mask); }

// A pass takes about a thousand times as long as on a GPU.
constexpr uint32_t PASSES_PER_CHECK = 16;

DEVICE uint64_t clock_ns() { return sim::now_ns(); }
DEVICE void spin_again() { sim::spin(); }
DEVICE void sleep_ns(uint32_t) { sim::spin(); }

struct FloatPair {
    float first, second;
};

namespace sim {

DEVICE FloatPair widen_pair(Format format, int width, uint32_t bits) {
    return {widen(format, bits), widen(format, bits >> width)};
}

DEVICE uint32_t narrow_pair(Format format, int width, FloatPair pair) {
    return narrow(format, pair.first) | narrow(format, pair.second) << width;
}

DEVICE uint32_t add_pairs(Format format, uint32_t left, uint32_t right) {
    FloatPair a = widen_pair(format, 16, left), b = widen_pair(format, 16, right);
    return narrow_pair(format, 16, {a.first + b.first, a.second + b.second});
}

} // namespace sim

DEVICE FloatPair widen_float16(uint32_t bits) { return widen_pair(sim::Format::float16, 16, bits); }

DEVICE uint32_t narrow_float16(FloatPair pair) {
    return narrow_pair(sim::Format::float16, 16, pair);
}

DEVICE FloatPair widen_bfloat16(uint32_t bits) {
    return widen_pair(sim::Format::bfloat16, 16, bits);
}

DEVICE uint32_t narrow_bfloat16(FloatPair pair) {
    return narrow_pair(sim::Format::bfloat16, 16, pair);
}

DEVICE uint32_t add_float16(uint32_t left, uint32_t right) {
    return add_pairs(sim::Format::float16, left, right);
}

DEVICE uint32_t add_bfloat16(uint32_t left, uint32_t right) {
    return add_pairs(sim::Format::bfloat16, left, right);
}

template <bool e4m3>
DEVICE FloatPair widen_float8(uint32_t bits) {
    return widen_pair(e4m3 ? sim::Format::e4m3 : sim::Format::e5m2, 8, bits);
}

template <bool e4m3>
DEVICE uint32_t narrow_float8(FloatPair pair) {
    return narrow_pair(e4m3 ? sim::Format::e4m3 : sim::Format::e5m2, 8, pair);
}

#include "device_hardware.h"
