/* Starts and ends a variant, and measures what that costs. */
#ifndef BENCH_CONTENDER_H
#define BENCH_CONTENDER_H

#include "library.h"

void contender_open(struct contender *contender, struct worker *worker,
                    const struct variant *variant);
void contender_close(struct contender *contender);

/* Gives each local rank's copy of `call`, on the contender's buffers. */
void contender_place(const struct contender *contender, const struct call *call,
                     struct call *calls);

/* Waits for the calls issued so far, and ends the run if they failed. */
void contender_wait(struct contender *contender);

#endif
