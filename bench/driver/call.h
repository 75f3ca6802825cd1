/* One collective call, as the benchmark hands it to any library. */
#ifndef BENCH_CALL_H
#define BENCH_CALL_H

#include "comm.h"
#include <stdbool.h>

enum collective {
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    BROADCAST,
    REDUCE,
    ALL_TO_ALL,
    SEND_RECV, /* to the next rank, from the previous one */
    PUT,       /* a round trip between pairs of ranks, each way a put with a signal and a wait */
    COLLECTIVE_COUNT
};

struct call {
    enum collective collective;
    comm_type_t type;
    comm_op_t op;
    int root, rank, nranks;
    size_t count; /* as in comm.h: the elements of one chunk, if each rank has a chunk */
    bool in_place;
    char *send, *recv;
    float wire_error; /* the relative RMS error that its wire type allows, or zero if it has none */
};

static inline int call_next(const struct call *call) { return (call->rank + 1) % call->nranks; }

static inline int call_previous(const struct call *call) {
    return (call->rank + call->nranks - 1) % call->nranks;
}

/* The last of an odd number of ranks is its own partner. */
static inline int call_partner(const struct call *call) {
    return (call->rank ^ 1) < call->nranks ? call->rank ^ 1 : call->rank;
}

#endif
