/* Checks and times one collective call on contenders. */
#ifndef BENCH_COLLECTIVE_H
#define BENCH_COLLECTIVE_H

#include "measurement.h"

/* Every worker calls these together. The first gives the contender's ranks the inputs for the
 * call's collective, type and operator, which then serve all contenders with the same ranks. */
void collective_load(const struct contender *contender, const struct call *call);

/* Gives a result for each contender. Those that are NULL are left out. */
void collective_measure(struct worker *worker, struct contender *const *contenders, int count,
                        const struct call *call, enum launch launch, struct result *results);

/* Times nothing, and gives the wrong elements of all ranks. */
uint64_t collective_check(struct contender *contender, const struct call *call, enum launch launch);

#endif
