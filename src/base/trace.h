/* The ring through which an engine tells the trace's writer what ran when. Shared with kernels. */
#ifndef COMM_BASE_TRACE_H
#define COMM_BASE_TRACE_H

#include "base/signature.h"

/* New records overwrite the oldest, even if those have not been read. */
enum { TRACE_RECORDS = 1 << 15 };

/* The last two events end all open collectives, or all open transfers. */
enum trace_event { TRACE_BEGIN, TRACE_END, TRACE_FAIL };

/* A collective, or the sends and receives of a group. */
struct trace_subject {
    uint64_t signature; /* For transfers, its count is the sum of their bytes. */
    int32_t root;       /* For transfers it is the peer, or NO_RANK if there are several. */
    union {
        struct {
            uint16_t algorithm, latency;
        } variant;
        struct {
            uint16_t sends, receives;
        } counts;
    };
};

struct trace_record {
    uint64_t number;      /* It counts from 1, modulo 2^32, and is zero while the record changes. */
    uint64_t clock_ns;    /* by the engine's clock */
    uint64_t launched_ns; /* trace_clock_ns at the launch, or zero in a graph */
    uint64_t sequence;
    struct trace_subject subject;
    uint32_t waited_us; /* as in the journal */
    uint16_t event, is_transfer;
    uint64_t padding;
};

enum { TRACE_WORDS = sizeof(struct trace_record) / sizeof(uint64_t) };

PORTABLE uint64_t trace_number(uint32_t index) { return (uint64_t)index + 1; }

#ifndef __cplusplus
/* The time of day, plus a correction if this host's clock is far from the other hosts'. */
uint64_t trace_clock_ns(void);
void trace_move_clock(int64_t by_ns);

/* The host engine adds a record, and must be the ring's only writer. `*count` counts
 * its records. */
void trace_put(struct trace_record *ring, uint32_t *count, struct trace_record record);

/* Reads the ring where record `index` belongs. The result's number shows if it is another record,
 * and is zero if it was being written. */
struct trace_record trace_get(const struct trace_record *ring, uint32_t index);
#endif

#endif
