/* Checks and times one call on every contender. */
#ifndef BENCH_TRIAL_H
#define BENCH_TRIAL_H

#include "library.h"

/* Times are for one call on the slowest rank: the median batch, and the two extremes. */
struct result {
    bool ran, checked;
    double time_us, fastest_us, slowest_us;
    double host_us; /* until the call returns */
    uint64_t calls; /* in a batch */
    uint64_t wrong; /* elements, over all ranks */
    struct forecast forecast;
};

/* Every worker calls this, and gets the same results, one for each contender. The contenders'
 * batches alternate, so that a drift of the machine meets them all. */
void trial_run(struct contender *contenders, const struct call *call, enum launch launch,
               struct result *results);

#endif
