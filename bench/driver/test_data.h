/* Random inputs whose reduction is known: integers so small that no order of folding rounds. */
#ifndef BENCH_PATTERN_H
#define BENCH_PATTERN_H

#include "call.h"
#include "span.h"

/* Writes the tiles of the calling rank's input and of the reduction of all ranks' inputs. */
void pattern_for_reduction(const struct call *call, void *input, void *result);

/* Zero, but for a float average whose division rounds: libraries divide at different steps. */
uint32_t pattern_tolerance(const struct call *call);

/* Writes a tile of random bits, the same on every rank. */
void pattern_for_copy(void *tile);

#endif
