// Looks for a NaN or an infinity in a reduction's input. With COMM_CHECK_NAN this kernel runs
// before each reduction, or after a ring that has scanned its input itself. Each block records its
// own first finding in the journal, and the host takes the earliest.
#include "launch.cuh"
#include "nan_scan.cuh"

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
    uint64_t first = least_in_block(scan<NAN_LOADS_A_THREAD>(
        input + head, count, *masks,
        {block_index() * thread_count() + thread_index(), block_count() * thread_count()}));
    if (thread_index() != 0) return;

    uint64_t start = head + (first == NOWHERE ? count : first) * sizeof(Vector);
    uint64_t place = block_index() == 0 ? nan_find(input, 0, head, masks) : 0;
    if (!place && (first != NOWHERE || block_index() == 0))
        place = nan_find(input, start, first == NOWHERE ? arguments.bytes : start + sizeof(Vector),
                         masks);
    if (arguments.earlier < 0)
        if (uint64_t found = local_exchange(&me.status->nan_complement, 0)) place = ~found;
    uint64_t finished = load_relaxed(me.sequences), sequence = finished + arguments.earlier + 1;
    if (finished != CLAIMED && !load_relaxed(&me.status->aborted)) {
        if (block_index() == 0)
            store_relaxed(&me.journal->checked_ns[sequence % JOURNAL_DEPTH], clock_ns());
        if (place) record(arguments, sequence, place);
    }
    tell_proxy(me, COLLECTIVE_EXITS);
    count_block_done(me);
}
