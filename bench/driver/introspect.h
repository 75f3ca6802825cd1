/* Reads libcomm's internal state. No other part of the driver looks inside a communicator. */
#ifndef BENCH_INTROSPECT_H
#define BENCH_INTROSPECT_H

#include "base/signature.h"
#include "call.h"

/* How libcomm would run a call. Sends and receives have no algorithm, and no prediction. */
struct prediction {
    const char *algorithm, *protocol; /* NULL where they do not apply */
    double time_us;                   /* by the cost model, or zero */
    int channels, blocks;
    float wire_error; /* as in struct call */
};

/* The library's number for a collective, up to REDUCE. */
enum kind introspect_kind(enum collective collective);

/* The time is for a network whose hops take `hop_us`, and is left out if that is zero. */
struct prediction introspect_predict(comm_t handle, const struct call *call, bool registered,
                                     double hop_us);

/* The same for comm_all_reduce_norm on aligned buffers, whose protocol may be "fused". */
struct prediction introspect_norm(comm_t handle, size_t tokens, size_t hidden, comm_type_t type);

/* Detects the machine's topology, which an init skips when all of its ranks share one GPU. */
comm_result_t introspect_detect_topology(comm_t handle);

#endif
