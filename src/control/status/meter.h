/* Counts and times what the links between two ranks carry. Any thread may add to a meter. */
#ifndef COMM_CONTROL_STATUS_METER_H
#define COMM_CONTROL_STATUS_METER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* A link's speed is the one that a third of the samples stay below. One slot's time may be mostly
 * the wait for a late rank, and a rate limiter lets every other slot through in a burst. */
enum { METER_SAMPLES = 15 };

struct meter {
    _Atomic uint64_t bytes;
    _Atomic uint32_t sample_count;
    _Atomic float speeds[METER_SAMPLES];

    /* Only stats.c uses the rest. */
    struct meter *next;
    int peer;
    bool is_sending;
    char transport[16];
    uint64_t snapshot_bytes[2]; /* `bytes` had these values at the two latest snapshots. */
};

static inline void meter_count(struct meter *meter, uint64_t bytes) {
    atomic_fetch_add_explicit(&meter->bytes, bytes, memory_order_relaxed);
}

static inline void meter_time(struct meter *meter, uint64_t bytes, int64_t ns) {
    meter->speeds[meter->sample_count++ % METER_SAMPLES] = (float)bytes * 1e9F / (float)(ns + 1);
}

#endif
