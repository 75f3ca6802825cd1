// Adds up the parts of a combine within one domain; see one_domain.cuh. It sends only parts that
// are already in the window, and that have no gradients.
#include "one_domain.cuh"

#include "engine/dynamic/combine.h"

// Fills the table for the first tokens of the share, and gives their number. It reads only the
// handle, which need not be valid yet.
DEVICE uint32_t link_tokens(const dynamic_run *run, span share) {
    uint32_t rows = smaller(share.count, table_rows(run));
    // The first warp is at its fence meanwhile.
    FOR_ROLLED (uint32_t i = thread_index() ^ thread_count() / 2; i < rows * TOP_K;
                i += thread_count()) {
        link_to_part(run, i, LAYOUT->own_place,
                     IN_HANDLE(moe_route, routes)[share.first * TOP_K + i]);
        if (i < rows)
            run->table->rows[i] = CALL->tokens + uint64_t(share.first + i) * LAYOUT->row_bytes;
    }
    return rows;
}

DEVICE void sum_tokens(const dynamic_run *run, span share, uint32_t rows) {
    FOR_ROLLED (uint32_t i = thread_index(); CALL->has_gradients && i < share.count * TOP_K;
                i += thread_count()) {
        uint32_t choice = share.first * TOP_K + i;
        CALL->token_weights[choice] =
            part_gradient(run, choice, LAYOUT->own_place, IN_HANDLE(moe_route, routes)[choice]);
    }
    while (rows) {
        dynamic_job job = {};
        set_move(&job, MOVE_SUM, rows, TOP_K, LAYOUT->row_bytes);
        if (smaller(TOP_K, NRANKS) > 4)
            sum_rows<2, 8, false>(*run->table, job, LAYOUT->type);
        else
            sum_rows<4, 4, false>(*run->table, job, LAYOUT->type);
        share = {share.first + rows, share.count - rows};
        block_any(false);
        if (share.count == 0) return;
        rows = link_tokens(run, share);
        block_any(false);
    }
}

DEVICE bool run_combine(dynamic_run *run, const gpu_dynamic &arguments) {
    span share = share_of(CALL->receives ? CALL->count : 0, run->blocks);
    await_previous_kernel();
    Beginning beginning;
    beginning.read(run, arguments.me);
    if (keeps_flags() && CALL->sends) fence_release();
    uint32_t rows = link_tokens(run, share);
    if (block_any(beginning.has_failed)) return false;
    beginning.share(run);
    if (run->needs_barrier && !pass_barrier(run, arguments.me)) return false;
    if (keeps_flags() && CALL->sends) raise_flags(run, run->step, run->signature);
    if (keeps_state() && arrives_last(run)) advance_state(run);
    if (block_any(keeps_flags() && arguments.awaits_flags &&
                  !poll_flags(run, arguments.me, run->step, run->signature)))
        return false;
    admit_next_kernel();
    sum_tokens(run, share, rows);
    return true;
}

COMM_KERNEL(combine_bandwidth_uint8, BLOCK_THREADS, gpu_dynamic) {
    BLOCK_SHARED row_table table;
    dynamic_run run = run_of(arguments, &table);
    if (!run_combine(&run, arguments)) return fail(arguments);
    succeed(arguments);
}
