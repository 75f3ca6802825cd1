/* Checks and times one call on every contender. */
#ifndef BENCH_MEASUREMENT_H
#define BENCH_MEASUREMENT_H

#include "library.h"

/* Times are for one call on the slowest rank: the median batch, and the two extremes. */
struct result {
    bool ran, checked;
    double time_us, fastest_us, slowest_us;
    double host_us; /* the time until the call returns */
    uint64_t calls; /* the calls in one batch */
    uint64_t wrong; /* the wrong elements of all ranks */
    struct prediction prediction;
};

/* Every worker calls this, and gets the same results, one for each contender. The contenders'
 * batches alternate, so that a drift in the machine's speed affects all of them alike. */
void measurement_run(struct contender *contenders, const struct call *call, enum launch launch,
                     struct result *results);

#endif
