// The twin of include/comm/device_hardware.h, for the simulator. hardware.cuh includes it.
#ifndef COMM_DEVICE_HARDWARE_H
#define COMM_DEVICE_HARDWARE_H

#define COMM_INLINE inline
#define COMM_PASSES_PER_CHECK PASSES_PER_CHECK

COMM_INLINE uint64_t comm_load_acquire(const uint64_t *at) { return load_acquire(at); }
COMM_INLINE uint64_t comm_load_relaxed(const uint64_t *at) { return load_relaxed(at); }
COMM_INLINE void comm_store_relaxed(uint64_t *at, uint64_t value) { store_relaxed(at, value); }
COMM_INLINE void comm_fence() { fence_release(); }
COMM_INLINE uint64_t comm_clock_ns() { return clock_ns(); }
COMM_INLINE void comm_spin() { spin_again(); }

COMM_INLINE uint32_t comm_atomic_add32(uint32_t *at, uint32_t value) {
    return local_add(at, value);
}

COMM_INLINE uint64_t comm_atomic_add(uint64_t *at, uint64_t value) {
    return __atomic_fetch_add(sim::atomic_target(at), value, __ATOMIC_SEQ_CST);
}

COMM_INLINE uint64_t comm_atomic_exchange(uint64_t *at, uint64_t value) {
    return local_exchange(at, value);
}

COMM_INLINE bool comm_atomic_replace(uint64_t *at, uint64_t expected, uint64_t value) {
    return local_replace(at, expected, value);
}

struct comm_threads {
    uint32_t index, count;
    bool is_block;
};

COMM_INLINE comm_threads comm_threads_of(bool is_block) {
    if (is_block) return {thread_index(), thread_count(), true};
    return {thread_index() % 32, 32, false};
}

COMM_INLINE bool comm_sync(comm_threads threads, bool vote) {
    return threads.is_block ? barrier_any(0, threads.count, vote) : warp_ballot(vote) != 0;
}

COMM_INLINE uint64_t comm_share(comm_threads threads, uint64_t value) {
    if (!threads.is_block) return warp_read(value, 0);
    BLOCK_SHARED uint64_t shared;
    if (threads.index == 0) shared = value;
    comm_sync(threads, false);
    value = shared;
    comm_sync(threads, false);
    return value;
}

typedef Vector comm_vector;

template <class Unit>
COMM_INLINE void comm_store_unit(Unit *at, Unit value) {
    *at = value;
}

// These are the stores that SIM_STRESS=late holds back until a fence.
COMM_INLINE void comm_store_unit(Vector *at, Vector value) { store_bulk<false>(at, value); }

#endif
