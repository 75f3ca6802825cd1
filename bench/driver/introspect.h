/* The one place where the benchmark looks inside a communicator of libcomm. */
#ifndef BENCH_INSIDE_H
#define BENCH_INSIDE_H

#include "call.h"

/* How libcomm would run a call. Sends and receives have no algorithm, and no prediction. */
struct forecast {
    const char *algorithm, *protocol; /* or NULL */
    double time_us;                   /* by the cost model, or zero */
};

/* The time is for a network whose hops take `hop_us`, and is left out if that is zero. */
struct forecast inside_forecast(comm_t handle, const struct call *call, bool registered,
                                double hop_us);

/* Discovers the machine, as an init does unless all its ranks share one GPU. */
comm_result_t inside_discover(comm_t handle);

#endif
