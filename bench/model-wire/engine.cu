#include "engine.h"

#include <cstring>

// Each half of a block is a team, and the teams take the orders in turn.
constexpr int BLOCKS = 2, TEAM_THREADS = 512, TEAMS = 2 * BLOCKS;
constexpr int LOADS_IN_FLIGHT = 8, HIGHEST_PRIORITY = -100;
constexpr uint64_t STOP = UINT64_MAX; // This count of orders ends the engine.

// The count of orders, as far as is known. Only the team whose turn is next reads the queue's.
static __device__ volatile uint64_t known_ordered;

static __device__ void meet(int half) {
    asm volatile("bar.sync %0, %1;" ::"r"(half + 1), "n"(TEAM_THREADS) : "memory");
}

static __device__ void copy(const engine_order &order, int thread) {
    uint32_t vectors = (order.from | order.to) % 16 ? 0 : order.bytes / 16;
    for (uint32_t at = thread; at < vectors; at += LOADS_IN_FLIGHT * TEAM_THREADS) {
        uint4 held[LOADS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++)
            if (at + i * TEAM_THREADS < vectors)
                held[i] = __ldcv((const uint4 *)order.from + at + i * TEAM_THREADS);
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++)
            if (at + i * TEAM_THREADS < vectors)
                ((uint4 *)order.to)[at + i * TEAM_THREADS] = held[i];
    }
    for (uint32_t at = vectors * 16 + thread; at < order.bytes; at += TEAM_THREADS)
        ((char *)order.to)[at] = __ldcv((const char *)order.from + at);
}

static __global__ void __launch_bounds__(2 * TEAM_THREADS) engine(volatile engine_queue *queue) {
    __shared__ engine_order current[2]; // It has no flag once the engine stops.
    int half = threadIdx.x / TEAM_THREADS, thread = threadIdx.x % TEAM_THREADS;
    for (uint64_t next = half * BLOCKS + blockIdx.x;; next += TEAMS) {
        if (thread == 0) {
            uint64_t known;
            while ((known = known_ordered) <= next)
                if (known == next) known_ordered = queue->ordered;
            current[half].flag = 0;
            if (known != STOP) {
                const uint4 *order = (const uint4 *)&queue->orders[next % ENGINE_ORDERS];
                uint4 halves[2] = {__ldcv(order), __ldcv(order + 1)};
                memcpy(&current[half], halves, sizeof halves);
            }
        }
        meet(half);
        engine_order order = current[half];
        if (!order.flag) return;
        copy(order, thread);
        meet(half);
        if (thread == 0) __threadfence_system(), *(volatile uint32_t *)order.flag = order.value;
    }
}

const char *engine_start(engine_queue *queue) {
    cudaStream_t stream;
    cudaError_t error =
        cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, HIGHEST_PRIORITY);
    if (!error) engine<<<BLOCKS, 2 * TEAM_THREADS, 0, stream>>>(queue);
    if (!error) error = cudaGetLastError();
    return error ? cudaGetErrorString(error) : nullptr;
}

void engine_stop(engine_queue *queue) {
    __atomic_store_n(&queue->ordered, STOP, __ATOMIC_RELEASE);
    cudaDeviceSynchronize();
}
