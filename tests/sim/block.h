// A running block: one system thread, on which each CUDA thread is a fibre.
#pragma once

#include "memory.h"
#include <random>

namespace sim {

enum { WARP_THREADS = 32, MAX_THREADS = 1024, BARRIERS = 16, MAX_ARGUMENT_BYTES = 4096 };

struct Launch {
    const Kernel *kernel;
    Device *device;
    uint32_t blocks, threads;
    std::string arguments;
};

struct Fibre {
    void *stack_pointer;
    uint64_t value; // what it brings to a barrier or warp operation, then what it takes away
    uint32_t index;
    uint32_t lane;       // that it reads from
    uint32_t spun_round; // the block's round in which it last spun
    uint16_t remote_polls;
    bool loaded_remote; // since it last spun
};

struct Span {
    bool holds(const void *at) const { return uintptr_t(at) - start < bytes; }

    uintptr_t start, bytes;
};

// A region that the block has used, and how it gets there.
struct Aperture {
    enum Reach { local, host, peer, unreadable_peer, broken_peer };

    Span span;
    Reach reach;
    RegionPointer region;
};

struct CachedAperture {
    Span span;
    const std::atomic<uint32_t> *admitted; // of its region
    Aperture::Reach reach;
};

enum { CACHED_APERTURES = 64 };

struct Block {
    const Launch *launch;
    uint32_t index;
    Fibre *fibre;         // the running one
    unsigned idle_rounds; // since the block last stored something
    const void *last_stored_word;
    Span shared, constants;
    std::vector<Aperture> apertures;
    CachedAperture aperture_cache[CACHED_APERTURES]; // by a hash of the page
    std::vector<std::pair<void *, Words>> late_stores;
    bool has_fenced_aliases;
    std::minstd_rand random;
};

// A worker has an aligned arena that begins with its Block, and holds the kernel's arguments and
// the fibres' stacks. Nearly every access of a kernel needs the Block, and the stack pointer leads
// there much more quickly than a loaded library's thread-local variable.
constexpr uintptr_t ARENA_BYTES = 64 << 20, ARGUMENTS_OFFSET = 128 << 10;

inline uintptr_t current_arena() {
    uintptr_t stack_pointer;
    asm("mov %%rsp, %0" : "=r"(stack_pointer));
    return stack_pointer & -ARENA_BYTES;
}

inline bool is_on_stack_or_argument(const void *at) {
    return Span{current_arena() + ARGUMENTS_OFFSET, ARENA_BYTES - ARGUMENTS_OFFSET}.holds(at);
}

// The block of the calling fibre.
inline constexpr struct {
    Block *operator->() const { return reinterpret_cast<Block *>(current_arena()); }
} block;

void run_block(const Launch &launch, uint32_t index);

// Checks an access by a multimem instruction, and gives the region that it is in.
const Region &multicast_region(const void *at, size_t bytes, const char *action);

// Lets the block's other threads run.
void pause_fibre();

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail_in_kernel(const char *format, ...);

} // namespace sim
