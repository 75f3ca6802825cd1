/* Starts and ends a benchmark's workers and their contenders, as the launch flags ask. */
#ifndef BENCH_LAUNCHER_H
#define BENCH_LAUNCHER_H

#include "library.h"

struct benchmark {
    /* Every worker calls this, with a contender for each of options.variants. `*state` starts as
     * NULL. The result counts the wrong elements of all ranks. */
    uint64_t (*measure)(struct contender *contenders, void **state);
    /* Optional: every worker calls this once its contenders are closed. */
    void (*finish)(void *state, uint64_t wrong);
};

/* Gives the exit status. */
int launcher_run(const struct options *options, const struct benchmark *benchmark);

#endif
