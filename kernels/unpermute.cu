// Begins a combine: adds up each token's weighted rows, as its part in the window; see permute.cuh.
// It leaves the state as it is, and the next kernel sends the parts.
#include "permute.cuh"

#include "engine/moe/combine.h"

struct BlockState {
    row_table table;
    ReceivedRows received;
};

// Only the domain's ranks read the parts of an earlier combine, so their flags are barrier enough.
DEVICE bool run_unpermute(moe_run *run, uint32_t waiting_blocks, BlockState &state) {
    uint32_t count = count_of_own_source(run, IN_HANDLE(int32_t, received_counts));
    if (!moe_begin(run) || comm_has_failed(run->threads, run->launch->window.state.wait))
        return false;
    uint32_t blocks = run->blocks;
    if (run->needs_barrier) {
        blocks = smaller(blocks, waiting_blocks);
        if (block_index() >= blocks) return true;
        if (thread_index() == 0) moe_publish_position(run, next_position(run));
        set_flags(run, run->step - 1, 0);
        if (!await_flags(run, run->step - 1, 0)) return false;
    }
    for_each_table(run, state.received.divide(run, count, blocks), [&](span rows) {
        uint32_t number = rows.first + thread_index() / TOP_K;
        if (thread_index() < rows.count * TOP_K)
            link_to_rows(run, thread_index(),
                         state.received.row_of(run, state.received.source_of(run, number), number));
        block_any(false);
        sum_rows(state.table, rows.count, TOP_K, LAYOUT->row_bytes, LAYOUT->type);
    });
    return true;
}

COMM_KERNEL(unpermute_bandwidth_uint8, BLOCK_THREADS, gpu_moe) {
    BLOCK_SHARED BlockState state;
    moe_run run = run_of(arguments, &state.table);
    begin_kernel(arguments.me, TRANSFER_EXITS);
    if (!run_unpermute(&run, arguments.waiting_blocks, state)) return fail(arguments);
    succeed(arguments);
}
