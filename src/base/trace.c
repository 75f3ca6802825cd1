#include "base/trace.h"
#include <stdatomic.h>
#include <string.h>
#include <time.h>

static _Atomic int64_t moved_ns;

uint64_t trace_clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec + moved_ns;
}

void trace_move_clock(int64_t by_ns) { moved_ns += by_ns; }

void trace_put(struct trace_record *ring, uint32_t *count, struct trace_record record) {
    uint64_t words[TRACE_WORDS], *place = &ring[*count % TRACE_RECORDS].number;
    record.number = 0;
    record.clock_ns = record.launched_ns = trace_clock_ns();
    memcpy(words, &record, sizeof words);
    for (int i = 0; i < TRACE_WORDS; i++) __atomic_store_n(&place[i], words[i], __ATOMIC_RELEASE);
    __atomic_store_n(place, trace_number((*count)++), __ATOMIC_RELEASE);
}

struct trace_record trace_get(const struct trace_record *ring, uint32_t index) {
    const uint64_t *place = &ring[index % TRACE_RECORDS].number;
    uint64_t words[TRACE_WORDS];
    for (int i = 0; i < TRACE_WORDS; i++) words[i] = __atomic_load_n(&place[i], __ATOMIC_ACQUIRE);
    if (__atomic_load_n(place, __ATOMIC_ACQUIRE) != words[0]) words[0] = 0;
    struct trace_record record;
    memcpy(&record, words, sizeof record);
    return record;
}
