// What the simulator offers to a kernel that runs on it.
#pragma once

#include <stdint.h>

struct alignas(16) Words {
    uint64_t low, high;
};

namespace sim {

// The linker gathers these in the section sim_kernels.
struct alignas(32) Kernel {
    const char *name;
    void (*run)(const void *arguments);
    uint32_t argument_bytes, max_threads, blocks_per_multiprocessor;
};

struct Position {
    uint32_t thread, threads, block, blocks;
};

enum class WarpOperation { ballot, read, barrier };

__attribute__((const)) Position position();
bool barrier(uint32_t id, uint32_t threads, bool vote);
uint64_t warp_operation(WarpOperation operation, uint64_t value, int lane);
void spin();
uint64_t now_ns();

uint64_t load_word(const void *at);
Words load_words(const void *at);
Words load_bulk(const void *at);
void store_word(void *at, uint64_t value);
void store_words(void *at, Words value);
void store_bulk(void *at, Words value);
void system_fence();
void check_atomic(const void *at, uint32_t bytes);

template <typename Word>
Word *atomic_target(Word *at) {
    check_atomic(at, sizeof *at);
    return at;
}

enum class Format { float16, bfloat16, e4m3, e5m2 };

// Both work on the low bits.
__attribute__((const)) float widen(Format format, uint32_t bits);
__attribute__((const)) uint32_t narrow(Format format, float value);

} // namespace sim
