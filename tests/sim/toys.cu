// Small kernels, some of them wrong on purpose, with which the simulator itself is tested.
#include "toys.h"
#include <multimem.cuh>

#define TOY(name) KERNEL(toy_##name, TOY_THREADS, 1, toy_arguments)

static void await(const uint64_t *flag, uint64_t value) {
    while (load_acquire(flag) != value) spin_again();
}

TOY(store) { store_relaxed(arguments.data, arguments.value); }
TOY(store_plainly) { *arguments.data = arguments.value; }
TOY(store_bulk) { store_bulk<false>(arguments.data, {uint32_t(arguments.value), 0, 0, 0}); }
TOY(add) { local_add((uint32_t *)arguments.data, (uint32_t)arguments.value); }

TOY(announce_and_await) {
    store_relaxed(arguments.data, 1);
    await(arguments.flag, arguments.value);
}

// Appends a decimal digit, so that the result shows the order of launches.
TOY(append) {
    if (thread_index() == 0) *arguments.data = *arguments.data * 10 + arguments.value;
}

// Publishes `data` through `flag`, with a fence if `value` is set, and stays until `flag` is 2.
TOY(publish) {
    if (thread_index() != 0) return;
    store_bulk<false>(arguments.data, {1, 0, 1, 0});
    if (arguments.value) fence_release();
    store_relaxed(arguments.flag, 1);
    await(arguments.flag, 2);
}

// Counts in `flag` the times that a thread saw half of another's 16-byte store.
TOY(count_tears) {
    store_words_relaxed(arguments.data, {thread_index(), thread_index()});
    Words seen = load_words_relaxed(arguments.data);
    local_add((uint32_t *)arguments.flag, seen.low != seen.high);
}

// Adds to `data` the number of threads that got the right result from every exchange.
TOY(cooperate) {
    BLOCK_SHARED uint32_t cells[TOY_THREADS];
    uint32_t me = thread_index(), mirror = thread_count() - 1 - me;
    cells[me] = me + block_index();
    bool right = barrier_any(0, thread_count(), me == 40);
    right &= cells[mirror] == mirror + block_index();
    right &= barrier_any(1 + me / 32, 32, me == 40) == (me >= 32);
    right &= warp_ballot(me % 2) == 0xAAAAAAAA;
    right &= warp_read(me, (int)mirror % 32) == (me ^ 31);
    local_add((uint32_t *)arguments.data, right);
}

TOY(misuse_barrier) {
    uint32_t me = thread_index();
    switch (arguments.value) {
    case 0: barrier_any(0, 48, false); break;
    case 1: barrier_any(me / 32, TOY_THREADS, false); break;
    case 2: barrier_any(0, me == 0 ? 32 : TOY_THREADS, false); break;
    case 3: barrier_any(me % 2, 32, false); break;
    default:
        if (me != 5) warp_barrier();
    }
}

// Sums the words at the multicast address `data` and multicasts that, with a fence if `value` is
// set.
TOY(sum_and_multicast) {
    if (thread_index() != 0) return;
    if (arguments.value) fence_alias();
    multimem_store(arguments.data, multimem_sum(arguments.data));
}
