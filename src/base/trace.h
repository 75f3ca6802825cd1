/* The ring through which an engine tells the trace's writer what ran when. Shared with kernels. */
#ifndef COMM_BASE_TRACE_H
#define COMM_BASE_TRACE_H

#include "base/signature.h"

/* The newest overwrite the oldest, read or not. */
enum { TRACE_RECORDS = 1 << 15 };

enum trace_event { TRACE_BEGIN, TRACE_END, TRACE_FAIL }; /* the last two end all on their track */

/* A collective, or the sends and receives of a group. */
struct trace_subject {
    uint64_t signature; /* of transfers, the count is all their bytes */
    int32_t root;       /* or the peer, or NO_RANK if there are several */
    union {
        struct {
            uint16_t algorithm, latency;
        } way;
        struct {
            uint16_t sends, receives;
        } counts;
    };
};

struct trace_record {
    uint64_t number;      /* from 1, modulo 2^32; zero while the rest changes */
    uint64_t clock_ns;    /* by the engine's clock */
    uint64_t launched_ns; /* by trace_clock_ns, when the host asked for it; zero in a graph */
    uint64_t sequence;
    struct trace_subject subject;
    uint32_t waited_us; /* as in the journal */
    uint16_t event, is_transfer;
    uint64_t padding;
};

enum { TRACE_WORDS = sizeof(struct trace_record) / sizeof(uint64_t) };

PORTABLE uint64_t trace_number(uint32_t index) { return (uint64_t)index + 1; }

#ifndef __cplusplus
/* The time of day, moved where a host's clock is plainly not that of the others. */
uint64_t trace_clock_ns(void);
void trace_move_clock(int64_t by_ns);

/* For the host engine, the ring's only writer. `*count` is of the records so far. */
void trace_put(struct trace_record *ring, uint32_t *count, struct trace_record record);

/* Gives the record in the place of `index`, which may be of another lap, or has no number. */
struct trace_record trace_get(const struct trace_record *ring, uint32_t index);
#endif

#endif
