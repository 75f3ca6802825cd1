#include "engine/host/nan_check.h"
#include "base/nan.h"
#include "base/system.h"
#include <string.h>
#include <sys/param.h>

enum { TILE_BYTES = 4096 };

/* The loop has a fixed length and no exit, so that the compiler vectorises it. */
static bool tile_has_nan(const char *tile, const struct nan_masks *masks) {
    uint64_t flags = 0, word;
    for (size_t at = 0; at < TILE_BYTES; at += sizeof word) {
        memcpy(&word, tile + at, sizeof word);
        flags |= nan_flags(word, masks);
    }
    return flags;
}

void host_check_nan(struct journal *journal, const struct work *work, uint64_t sequence) {
    struct nan_masks masks = nan_masks_of(work->type);
    if (!kind_reduces(work->kind) || !masks.ones) return;
    uint64_t now_ns = system_now_ns(), start = 0, bytes = work->total_bytes;
    __atomic_store_n(&journal->checked_ns[sequence % JOURNAL_DEPTH], now_ns, __ATOMIC_RELEASE);
    struct nan_record *record = journal->nan_records;
    if (record->clock_ns) return;
    while (start + TILE_BYTES <= bytes && !tile_has_nan(work->input + start, &masks))
        start += TILE_BYTES;
    uint64_t place = nan_find(work->input, start, MIN(start + TILE_BYTES, bytes), &masks);
    if (!place) return;
    record->operation = journal_pack_entry(work->signature, work->root, sequence);
    record->place = place;
    __atomic_store_n(&record->clock_ns, now_ns, __ATOMIC_RELEASE);
}
