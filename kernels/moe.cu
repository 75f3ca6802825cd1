// Runs a dispatch, a combine or an all-to-all-v, by the stages of src/engine/moe/.
#include "moe.cuh"

#include "engine/moe/stages.h"

// ---- Jobs ----

DEVICE bool put_mapped(moe_run &run, const moe_job &job, int64_t place) {
    const comm_device_window_t &window = run.launch->window;
    comm_copy(run.threads, window.base + place * window.stride + job.message.offset, job.source,
              job.message.bytes);
    return !job.message.signal || take_turn(&run, job, [&] {
        comm_fence();
        comm_signal_mapped(&window.state, window.rank, job.peer, place,
                           int(job.message.signal) - 1);
    });
}

DEVICE bool run_put(moe_run &run, moe_job &job) {
    const comm_peer *peer = peer_of(&run, job);
    if (job.is_in_slot) {
        comm_fifo_publish(run.threads, &peer->outgoing, job.slot, job.message);
        return true;
    }
    if (peer->place >= 0) return put_mapped(run, job, peer->place);
    if (!take_slots(&run, job)) return false;
    uint64_t done = 0;
    do {
        if (!await_credit(&run, job)) return false;
        comm_message part = comm_message_part(&peer->outgoing, job.message, done);
        comm_fifo_send(run.threads, &peer->outgoing, job.slot++, part, job.source + done);
        done += part.bytes;
    } while (done < job.message.bytes);
    return true;
}

// A call gives these loops all the registers, and saves the stages' only once.
DEVICE_CALLED void move_rows(const row_table *table, row_move move, uint32_t rows, uint32_t width,
                             uint32_t row_bytes, int type, int float8) {
    if (move == MOVE_SUM) sum_rows(*table, rows, width, row_bytes, type);
    if (move == MOVE_COPY) copy_rows(*table, rows, width, row_bytes);
    if (move == MOVE_QUANTISE)
        for_each_part<SPREAD_VECTORS>(*table, rows, width, row_bytes, [&](const auto &part) {
            Vector vectors[SPREAD_VECTORS];
            part.load(part.row + part.offset, vectors);
            quantise_part(part, vectors, type, float8);
        });
}

DEVICE bool run_item(moe_run &run, int index, const moe_stage &stage, uint32_t item) {
    const moe_launch &launch = *run.launch;
    moe_job job = {};
    job.peer = NO_PEER;
    if (!stage_item(&run, launch.call.kind, index, &stage, item, &job)) return false;
    block_any(false);
    if (job.move != MOVE_NOTHING) {
        move_rows(run.table, job.move, job.rows, job.width, job.row_bytes, launch.layout.type,
                  launch.call.moe.float8);
        copy_scales(&run, &job);
        block_any(false);
    }
    return job.peer == NO_PEER || run_put(run, job);
}

// ---- Stages ----

// Gives all threads the counter's old value.
DEVICE uint32_t take_number(const moe_run &run, uint32_t *counter) {
    return uint32_t(comm_share(run.threads, run.threads.index ? 0 : local_add(counter, 1)));
}

// Adds the block's share to a counter, and tells whether that has completed `total`.
DEVICE bool completes(uint32_t *counter, uint32_t share, uint32_t total) {
    block_any(false);
    if (share == total) return true;
    if (thread_index() != 0) return block_any(false);
    fence_release();
    bool is_last = local_add(counter, share) + share == total;
    if (is_last) fence_release();
    return block_any(is_last);
}

DEVICE bool run_stage(moe_run &run, int index) {
    int kind = run.launch->call.kind;
    moe_progress *progress = progress_of(&run);
    moe_stage stage = {};
    if (!stage_open(&run, kind, index, &stage)) return false;
    if (stage.items == 0) return true;
    bool is_alone = run.blocks == 1;
    // The first blocks to come do this work, so some that are resident always do.
    if (stage.fills_fifos && !is_alone &&
        take_number(run, &progress->entered[index]) >= (run.blocks + 1) / 2)
        return true;
    uint32_t done = 0;
    for (uint32_t item = 0; item + (done > 0) < stage.items; done++) {
        item = is_alone ? done : take_number(run, &progress->taken[index]);
        if (item >= stage.items) break;
        if (!run_item(run, index, stage, item)) return false;
    }
    if (!stage.closes || done == 0 || !completes(&progress->done[index], done, stage.items))
        return true;
    if (!stage_close(&run, kind, index)) return false;
    block_any(false);
    if (is_alone || thread_index() != 0) return true;
    fence_release();
    comm_store_relaxed(&progress->closed[index], 1);
    return true;
}

DEVICE bool run_stages(moe_run &run, uint32_t waiting_blocks) {
    int kind = run.launch->call.kind;
    if (comm_has_failed(run.threads, run.launch->window.state.wait) || !stages_begin(&run, kind))
        return false;
    bool takes_part = !run.needs_barrier || block_index() < waiting_blocks;
    FOR_ROLLED (int index = 0; takes_part && index < stage_count(kind); index++)
        if (!run_stage(run, index)) return false;
    moe_progress *progress = progress_of(&run);
    if (!completes(&progress->exits, 1, run.blocks)) return true;
    stages_end(&run, kind);
    FOR_EACH_THREAD (&run, i, run.blocks > 1 ? sizeof *progress / sizeof(uint32_t) : 0)
        reinterpret_cast<uint32_t *>(progress)[i] = 0;
    block_any(false);
    return true;
}

COMM_KERNEL(moe_bandwidth_uint8, BLOCK_THREADS, gpu_moe) {
    BLOCK_SHARED row_table table;
    moe_run run = run_of(arguments, &table);
    begin_kernel(arguments.me, TRANSFER_EXITS);
    if (!run_stages(run, arguments.waiting_blocks)) return fail(arguments);
    succeed(arguments);
}
