/* Checks and times several ways to make one call. */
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

/* One way to make a call. A benchmark puts this first in a struct that has the call's details. */
struct subject {
    struct contender *contender;
    void (*issue)(const struct subject *); /* for all local ranks, on their devices' streams */
    /* Writes a local rank's inputs and poisons its outputs. Each `input_set` gives other inputs. */
    void (*prepare)(const struct subject *, int local, uint64_t input_set);
    /* NULL if the output means nothing. */
    uint64_t (*count_wrong)(const struct subject *, int local, uint64_t input_set);
    bool changes_inputs; /* Only single calls can then be checked. */
    char name[128];      /* for the message if it fails or hangs */
};

/* Every worker calls this, and gets the same results, one for each subject; some may be NULL. Their
 * batches alternate, so that a drift in the machine's speed affects all of them alike. */
void measurement_run(struct worker *worker, const struct subject *const *subjects, int count,
                     enum launch launch, struct result *results);

/* Makes only the checked calls, and gives the wrong elements of all ranks. */
uint64_t measurement_check(const struct subject *subject, enum launch launch);

#endif
