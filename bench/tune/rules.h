/* Turns times into the rules of the tuning file. */
#ifndef BENCH_TUNE_RULES_H
#define BENCH_TUNE_RULES_H

#include "timings.h"

struct tuning;

/* Gives a tuning with a table for each layout, to be released with free. */
struct tuning *rules_derive(const struct layout *layouts, int count, const char *device);

/* The same with one table, which chooses the candidate at every size. */
struct tuning *rules_force(const struct layout *layout, const struct candidate *candidate,
                           const char *device);

#endif
