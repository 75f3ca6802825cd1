// A single one-shot or two-shot of any size, in the latency protocol. See direct_single.cuh.
#include "all_types.cuh"
#include "small_direct.cuh"

#define SMALL_DIRECT_KERNEL(type, Element)                                                         \
    COMM_KERNEL(small_direct_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_direct_single) {    \
        run_direct_single<false>(arguments, [&](const Slots *slots, uint32_t piece) {              \
            return move_piece<Element>(arguments, slots, piece);                                   \
        });                                                                                        \
    }
FOR_ALL_TYPES(SMALL_DIRECT_KERNEL)
