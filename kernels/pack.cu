// Copies the inputs of a pack's calls into one buffer, or their results out of it; see
// engine/packing.h. Each call has blocks of its own.
#include "engine/gpu/pack_arguments.h"
#include "launch.cuh"

// After a failure it writes poison instead.
template <class Unit>
DEVICE void copy_units(const gpu_pack_copy &copy, uint32_t first, uint32_t threads, bool poisons) {
    uint32_t chunk_units = copy.chunk_bytes / sizeof(Unit), units = copy.chunks * chunk_units;
    FOR_ROLLED (; first < units; first += PACK_LOADS_A_THREAD * threads) {
        Unit loaded[PACK_LOADS_A_THREAD];
        char *targets[PACK_LOADS_A_THREAD];
        FOR_UNROLLED (uint32_t i = 0; i < PACK_LOADS_A_THREAD; i++) {
            uint32_t index = first + i * threads < units ? first + i * threads : first;
            uint32_t chunk = index / chunk_units, at = index % chunk_units * sizeof(Unit);
            bool is_wanted = first + i * threads < units && int(chunk) != copy.kept_chunk;
            loaded[i] = *reinterpret_cast<const Unit *>(copy.from + chunk * copy.from_stride + at);
            targets[i] = is_wanted ? copy.to + chunk * copy.to_stride + at : nullptr;
        }
        FOR_UNROLLED (uint32_t i = 0; i < PACK_LOADS_A_THREAD; i++) {
            if (poisons) memset(&loaded[i], 0xFF, sizeof(Unit));
            if (targets[i]) *reinterpret_cast<Unit *>(targets[i]) = loaded[i];
        }
    }
}

// The calls of a pack all start together, and the combined call's kernel has counted only one of
// them.
DEVICE void count_calls(const gpu_pack &arguments) {
    const gpu_rank &me = arguments.me;
    uint64_t sequence = load_relaxed(me.sequences);
    block_any(false);
    if (sequence == CLAIMED) return;
    FOR_ROLLED (uint32_t i = thread_index(); i < arguments.started; i += thread_count())
        store_entry(
            &me.journal->started[(sequence + i + 1) % JOURNAL_DEPTH],
            journal_pack_entry(arguments.signatures[i], arguments.roots[i], sequence + i + 1));
    if (thread_index() == 0 && arguments.finished) *me.sequences = sequence + arguments.finished;
}

COMM_KERNEL(pack_bandwidth_uint8, BLOCK_THREADS, gpu_pack) {
    const gpu_rank &me = arguments.me;
    const gpu_pack_copy &copy = arguments.copies[block_index() / arguments.blocks_each];
    uint32_t first = block_index() % arguments.blocks_each * thread_count() + thread_index(),
             threads = arguments.blocks_each * thread_count();
    await_previous_kernel();
    admit_next_kernel();
    bool poisons = arguments.unpacks && load_relaxed(&me.status->failure_noted);
    if (copy.unit_bytes == sizeof(Vector))
        copy_units<Vector>(copy, first, threads, poisons);
    else if (copy.unit_bytes == sizeof(uint32_t))
        copy_units<uint32_t>(copy, first, threads, poisons);
    else if (copy.unit_bytes == sizeof(uint16_t))
        copy_units<uint16_t>(copy, first, threads, poisons);
    else
        copy_units<uint8_t>(copy, first, threads, poisons);
    if (block_index() == 0) count_calls(arguments);
    block_any(false);
    if (thread_index() != 0) return;
    tell_proxy(me, COLLECTIVE_EXITS);
    count_block_done(me);
}
