/* What the TEST_* variables ask of a test program.
 *
 *   TEST_ENGINE=gpu    buffers on the GPU, real or simulated (host)
 *   TEST_EFFORT=10     percent of the usual work (100)
 *   TEST_FILTER='a*'   only the tests whose name matches
 *   TEST_EXCEPT='b*'   and of those, not these
 *   TEST_RANKS=2,3     only these rank counts
 *   TEST_MODE=threads  only these of threads, processes and one-thread
 *   TEST_HOSTS=4       deal the ranks of jobs with several processes out to this many hosts
 *   TEST_LIMIT=600     seconds that a job may take, whatever the test asks for
 *   TEST_SEED=7        other random data and cases (1)
 *   TEST_DELAY_MS=300  ranks leave barriers and inits up to so much later, at random (0)
 *   TEST_NAMESPACES=   paths of network namespaces, with commas, dealt out to the ranks in turn
 *   TEST_VERBOSE=1     print the ranks' standard error, with every case named */
#ifndef TESTS_SUPPORT_OPTIONS_H
#define TESTS_SUPPORT_OPTIONS_H

/* cmocka.h needs these first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

enum { MIB = 1 << 20 };

bool option_on_gpu(void);
bool option_on_simulator(void);
long option_number(const char *name, long fallback);

/* Tells whether the comma-separated list in the variable `name` is unset or holds `item`. */
bool option_allows(const char *name, const char *item);
bool option_allows_ranks(int nranks);

/* Gives `amount` scaled by TEST_EFFORT, and at least 1. */
size_t option_scaled(size_t amount);

/* Does the same, but never gives more than `amount`. It is for sizes that must fit a buffer. */
size_t option_share(size_t amount);

/* Ends the current cmocka test as skipped, and prints why. */
__attribute__((format(printf, 1, 2))) void skip_because(const char *format, ...);

void option_apply_filter(void);
#define RUN_TESTS(tests) (option_apply_filter(), cmocka_run_group_tests(tests, NULL, NULL))

#endif
