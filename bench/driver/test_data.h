/* Makes random inputs whose reduction is known. They are integers so small that no order of
 * summing them rounds. */
#ifndef BENCH_TEST_DATA_H
#define BENCH_TEST_DATA_H

#include "call.h"
#include "span.h"

/* Writes the tiles of the calling rank's input and of the reduction of all ranks' inputs. */
void test_data_for_reduction(const struct call *call, void *input, void *result);

/* Gives the allowed error in units of the last place. It is zero except for a float average whose
 * division rounds, since libraries divide at different steps. */
uint32_t test_data_tolerance(const struct call *call);

/* Gives the root mean square of a reduction's results. */
float test_data_typical_result(const struct call *call);

/* Writes a tile of random bits, the same on every rank. */
void test_data_for_copy(void *tile);

uint64_t test_data_random(uint64_t term, uint64_t index);

/* The bits of value / divisor, rounded towards zero. */
uint64_t test_data_encode(comm_type_t type, int64_t value, int divisor);

/* These two are for floats. The first takes an infinity, or a NaN other than libcomm's, for a huge
 * number. The second gives the distance between the type's values near `value`. */
double test_data_decode(comm_type_t type, uint64_t bits);
double test_data_spacing(comm_type_t type, double value);

#endif
