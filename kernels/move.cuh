// What both protocols need to make a move: the slots behind its ports, and the threads that share
// it.
#pragma once

#include "engine/gpu/arguments.h"
#include "generic.cuh"

// Profilers take a kernel for communication if its name matches ^nccl.*Kernel.
#define COMM_KERNEL(name, threads, Arguments)                                                      \
    KERNEL(ncclKernel_libcomm_##name, threads, 1, Arguments)

// The slot that a port stands for in this step.
struct alignas(16) Slot {
    char *at;
    uint32_t flag; // of its lines, in the latency protocol
};

// Loading a slot as two words takes a single instruction.
DEVICE Slot load_slot(const Slot &slot) {
    Words words = *reinterpret_cast<const Words *>(&slot);
    return {reinterpret_cast<char *>(words.low), uint32_t(words.high)};
}

// Up to eight neighbouring ports are loaded at a time, so the arrays have seven entries to spare.
struct Slots {
    Slot from[MAX_PORTS + 7], to[MAX_PORTS + 7];
};

// The threads that make one move together, always whole warps, and this thread's number among them.
struct ThreadGroup {
    uint32_t thread, threads;
};

DEVICE int lane_index() { return thread_index() % WARP_THREADS; }

DEVICE int take_port(uint32_t &ports) {
    int port = lowest_bit(ports);
    ports &= ports - 1;
    return port;
}
