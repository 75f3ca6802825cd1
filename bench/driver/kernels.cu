// The benchmarks' own kernels: filling, checking, and the bare limits of the hardware.
#include "kernels.h"
#include <hardware.cuh>

#define BENCH_KERNEL(name, Arguments)                                                              \
    KERNEL(name, BLOCK_THREADS, BLOCKS_PER_MULTIPROCESSOR, Arguments)

DEVICE uint64_t grid_index() { return uint64_t{block_index()} * thread_count() + thread_index(); }
DEVICE uint64_t grid_threads() { return uint64_t{block_count()} * thread_count(); }

BENCH_KERNEL(bench_fill, span) {
    for (uint64_t i = grid_index(); i < arguments.count; i += grid_threads())
        element_store(arguments.data, i, arguments.element_bytes, span_expected(&arguments, i));
}

BENCH_KERNEL(bench_count_wrong, count_arguments) {
    uint64_t wrong = 0;
    for (uint64_t i = grid_index(); i < arguments.span.count; i += grid_threads())
        wrong += span_is_wrong(&arguments.span, i);
    if (wrong == 0) return;
    uint64_t most = UINT32_MAX / grid_threads(); // so that the total cannot wrap to zero
    local_add(arguments.total, uint32_t(wrong < most ? wrong : most));
}

BENCH_KERNEL(bench_empty, int) { (void)arguments; }

// Spins for the given number of nanoseconds, in place of other work.
BENCH_KERNEL(bench_busy, uint64_t) {
    for (uint64_t end_ns = clock_ns() + arguments; thread_index() == 0 && clock_ns() < end_ns;)
        spin_again();
}

struct alignas(VECTOR_BYTES) Floats {
    float x, y, z, w;
};

// The memory traffic of one rank in a zero-copy all-reduce: it sums a slice of every rank's input
// into every rank's output. Slices of its own buffers stand for those. One thread for each vector.
BENCH_KERNEL(bench_zero_copy, zero_copy_arguments) {
    if (grid_index() >= arguments.slice_vectors) return;
    const Floats *in = static_cast<const Floats *>(arguments.in) + grid_index();
    Floats *out = static_cast<Floats *>(arguments.out) + grid_index(), sum = {};
#pragma unroll 2
    for (int rank = 0; rank < arguments.nranks; rank++) {
        Floats term = in[rank * arguments.slice_vectors];
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
#pragma unroll 2
    for (int rank = 0; rank < arguments.nranks; rank++) out[rank * arguments.slice_vectors] = sum;
}
