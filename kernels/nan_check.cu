// Looks for a NaN or an infinity in a reduction's input. With COMM_CHECK_NAN this kernel runs
// before each reduction, so the other kernels contain no code for it. Each block records its own
// first finding in the journal, and the host takes the earliest.
#include "engine/gpu/nan_check.h"
#include "launch.cuh"

constexpr uint64_t NOWHERE = ~0ULL;

DEVICE bool has_nan(Vector vector, const nan_masks &masks) {
    return nan_flags(vector.x | uint64_t(vector.y) << 32, &masks) |
           nan_flags(vector.z | uint64_t(vector.w) << 32, &masks);
}

// Gives the first of this thread's vectors that has one.
DEVICE uint64_t scan(const char *vectors, uint64_t count, const nan_masks &masks) {
    uint64_t tile = uint64_t(thread_count()) * NAN_LOADS_A_THREAD;
    FOR_ROLLED (uint64_t start = block_index() * tile + thread_index(); start < count;
                start += block_count() * tile) {
        Vector loaded[NAN_LOADS_A_THREAD] = {};
        FOR_UNROLLED (int i = 0; i < NAN_LOADS_A_THREAD; i++) {
            uint64_t index = start + i * thread_count();
            if (index < count) loaded[i] = load_bulk<false>(vectors + index * sizeof(Vector));
        }
        uint32_t found = 0;
        FOR_UNROLLED (int i = 0; i < NAN_LOADS_A_THREAD; i++)
            found |= uint32_t(has_nan(loaded[i], masks)) << i;
        if (found) return start + lowest_bit(found) * thread_count();
    }
    return NOWHERE;
}

// All threads call this, and thread 0 gets the result.
DEVICE uint64_t least_in_block(uint64_t value) {
    BLOCK_SHARED uint64_t values[BLOCK_THREADS];
    values[thread_index()] = value;
    if (!block_any(value != NOWHERE) || thread_index() != 0) return value;
    FOR_ROLLED (uint32_t i = 1; i < thread_count(); i++)
        if (values[i] < value) value = values[i];
    return value;
}

DEVICE void record(const gpu_nan_check &check, uint64_t sequence, uint64_t place) {
    nan_record *own = &check.me.journal->nan_records[block_index()];
    if (load_relaxed(&own->clock_ns)) return;
    store_entry(&own->operation, journal_pack_entry(check.signature, check.root, sequence));
    store_relaxed(&own->place, place);
    fence_release();
    store_relaxed(&own->clock_ns, clock_ns());
}

COMM_KERNEL(nan_check_bandwidth_uint8, BLOCK_THREADS, gpu_nan_check) {
    await_previous_kernel();
    const gpu_rank &me = arguments.me;
    const char *input = arguments.input;
    const nan_masks *masks = &arguments.masks;
    uint64_t head = -reinterpret_cast<uintptr_t>(input) % sizeof(Vector);
    if (head > arguments.bytes) head = arguments.bytes;
    uint64_t count = (arguments.bytes - head) / sizeof(Vector);
    uint64_t first = least_in_block(scan(input + head, count, *masks));
    if (thread_index() != 0) return;

    uint64_t start = head + (first == NOWHERE ? count : first) * sizeof(Vector);
    uint64_t place = block_index() == 0 ? nan_find(input, 0, head, masks) : 0;
    if (!place && (first != NOWHERE || block_index() == 0))
        place = nan_find(input, start, first == NOWHERE ? arguments.bytes : start + sizeof(Vector),
                         masks);
    uint64_t finished = load_relaxed(me.sequences), sequence = finished + arguments.earlier + 1;
    if (finished != CLAIMED && !load_relaxed(&me.status->aborted)) {
        if (block_index() == 0)
            store_relaxed(&me.journal->checked_ns[sequence % JOURNAL_DEPTH], clock_ns());
        if (place) record(arguments, sequence, place);
    }
    tell_proxy(me, COLLECTIVE_EXITS);
    count_block_done(me);
}
