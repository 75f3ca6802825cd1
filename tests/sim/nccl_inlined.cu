// Reads the drop-in's structs by the rules that NCCL's inlined code follows, under the simulator's
// checks of every access. A block has one thread.
#include <hardware.cuh>

#include "nccl_inlined.h"

namespace {

template <class Field>
Field field(const inlined_arguments &arguments, size_t offset) {
    return *(const Field *)((const char *)arguments.device_comm + offset);
}

char *part_of(char *base, uint32_t stride_4g, int lsa_rank) {
    return base + (uint64_t(lsa_rank * stride_4g) << 32);
}

compat_table_entry find_window(const compat_table *table, const void *pointer) {
    for (;; table = table->next)
        for (const compat_table_entry &entry : table->entries)
            if (entry.window && uintptr_t(pointer) - uintptr_t(entry.pointer) < entry.bytes)
                return entry;
}

// Gives false if the abort flag has ended a wait.
bool meet(const inlined_arguments &arguments, const compat_device_comm &comm) {
    const compat_layout &layout = arguments.layout;
    compat_resource_handle barrier = arguments.barrier;
    if (!barrier.count) barrier = field<compat_resource_handle>(arguments, layout.lsa_barrier);
    auto words_of = [&](int lsa_rank) {
        char *part = part_of(field<char *>(arguments, layout.resource_base),
                             field<uint32_t>(arguments, layout.resource_stride), lsa_rank);
        return (volatile uint32_t *)(part + size_t(barrier.resource) * 128);
    };
    auto flag =
        layout.abort_flag ? field<volatile uint32_t *>(arguments, layout.abort_flag) : nullptr;
    volatile uint32_t *own = words_of(comm.lsa_rank), *epoch = own + barrier.count + block_index();
    uint32_t next = *epoch + 1, inboxes = 3 * barrier.count + block_index() * comm.lsa_size;
    *epoch = next;
    fence_release();
    for (int peer = 0; peer < comm.lsa_size; peer++) words_of(peer)[inboxes + comm.lsa_rank] = next;
    for (int peer = 0; peer < comm.lsa_size; peer++)
        for (; int32_t(own[inboxes + peer] - next) < 0; spin_again())
            if (flag && *flag) return false;
    local_fence();
    return true;
}

} // namespace

// In round r each rank stores r times one more than its rank, and adds up its LSA team's words.
KERNEL(nccl_inlined_sum, 32, 8, inlined_arguments) {
    if (thread_index() > 0) return;
    auto comm = field<compat_device_comm>(arguments, arguments.layout.common);
    uint32_t *word = &arguments.words[block_index()];
    compat_table_entry entry = find_window(comm.table, word);
    const compat_window &window = *entry.window;
    inlined_result result = {0, 0};
    for (int round = 1; round <= arguments.rounds; round++) {
        *word = round * (comm.rank + 1);
        result.aborted_waits += !meet(arguments, comm);
        int first = comm.rank - comm.lsa_rank;
        for (int peer = first; peer < first + comm.lsa_size; peer++) {
            char *part =
                part_of(window.base, window.stride_4g, window.lsa_rank + peer - window.rank);
            result.sum += *(volatile uint32_t *)(part + ((char *)word - (char *)entry.pointer));
        }
        result.aborted_waits += !meet(arguments, comm);
    }
    arguments.results[block_index()] = result;
}
