// Compares results on the GPU, for a test that has too many to copy to the host. It then replaces
// them with fresh contents for the next call.
#include <hardware.cuh>

#include "compare_kernel.h"

KERNEL(test_compare, COMPARE_THREADS, 4, comparison) {
    uint64_t difference = 0;
    for (uint64_t i = block_index() * thread_count() + thread_index(); i < arguments.words;
         i += block_count() * thread_count()) {
        difference |= arguments.found[i] ^ arguments.expected[i];
        arguments.found[i] = arguments.fresh[i];
    }
    if (difference) local_replace(arguments.first_wrong, 0, arguments.label);
}
