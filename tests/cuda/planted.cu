// Kernels with one mistake each, which check_ptx.py must find. A name opens with its complaint.
#include <cuda/atomic>
#include <multimem.cuh>

struct Link {
    uint64_t *flag;
    uint32_t *counter;
};

struct Arguments {
    const Link *links;
    uint64_t *data;
    uint32_t *counter;
};

#define PLANTED(name) KERNEL(name, 32, 1, Arguments)

static DEVICE Link link_of(const Arguments &arguments) { return arguments.links[thread_index()]; }

static DEVICE auto device_flag(const Arguments &arguments) {
    return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(*link_of(arguments).flag);
}

PLANTED(access_below_system_scope_in_a_poll) {
    while (!device_flag(arguments).load(cuda::memory_order_acquire)) spin_again();
}

PLANTED(access_below_system_scope_in_a_credit) {
    device_flag(arguments).store(1, cuda::memory_order_relaxed);
}

PLANTED(fence_below_system_scope_before_a_flag) {
    store_bulk<false>(arguments.data, {1, 0, 1, 0});
    __threadfence();
    store_relaxed(link_of(arguments).flag, 1);
}

PLANTED(fence_below_system_scope_on_one_path) {
    local_fence();
    if (barrier_any(0, 32, *arguments.data)) fence_release();
    store_relaxed(link_of(arguments).flag, 1);
}

PLANTED(non_coherent_load_by_intrinsic) { *arguments.data = __ldg(link_of(arguments).flag); }

extern "C" __global__ void non_coherent_load_by_restrict(const int *__restrict__ slot,
                                                         int *__restrict__ output) {
    output[thread_index()] = slot[thread_index()];
}

PLANTED(remote_atomic_through_a_link) { local_add(link_of(arguments).counter + block_index(), 1); }
PLANTED(remote_atomic_by_its_scope) { atomicAdd_system(arguments.counter, 1); }

#ifdef HAS_MULTIMEM
static DEVICE_CALLED uint64_t sum_of(const uint64_t *multicast) { return multimem_sum(multicast); }

PLANTED(no_alias_fence_after_the_poll) {
    fence_alias();
    while (!load_acquire(link_of(arguments).flag)) spin_again();
    multimem_store(arguments.data, uint64_t(1));
}

PLANTED(no_alias_fence_on_one_path_to_a_call) {
    if (load_acquire(link_of(arguments).flag) == 1) fence_alias();
    *arguments.counter = sum_of(arguments.data);
}

PLANTED(multimem_below_system_scope) {
    asm volatile("multimem.st.relaxed.gpu.global.b32 [%0], 1;" ::"l"(arguments.data));
}

PLANTED(narrow_accumulation) {
    asm volatile("multimem.ld_reduce.relaxed.sys.global.add.bf16x2 %0, [%1];"
                 : "=r"(*arguments.counter)
                 : "l"(arguments.data));
}
#endif
