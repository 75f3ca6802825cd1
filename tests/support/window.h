/* Windows with known contents, for the tests of one-sided calls. */
#ifndef TESTS_SUPPORT_WINDOW_H
#define TESTS_SUPPORT_WINDOW_H

#include "device.h"

/* A communicator with a window in memory of its own, and a buffer of the same size to put from. */
struct test_window {
    struct rank *rank;
    comm_t comm;
    comm_window_t window;
    char *part, *source;
    size_t bytes;
};

/* These are collective. The first adds the window to a communicator of all ranks, and may fail.
 * It takes a window that is zeroed, but for a `source` that may be there already. */
comm_result_t test_window_add(struct test_window *window, struct rank *rank, comm_t comm,
                              size_t bytes);
struct test_window test_window_open(struct rank *rank, size_t bytes);
void test_window_close(struct test_window *window);

/* Collective: tells all ranks that this one is done with its part, and waits for the same from
 * them. ThreadSanitizer can follow this to the thread that delivers the next put, unlike
 * rank_barrier. */
void test_window_barrier(struct test_window *window);

/* Collective: every rank puts some bytes to another, both drawn from `seed`, and checks what it got
 * unless the communicator has failed. On a GPU the calls are `replayed` from a graph if so asked.
 */
comm_result_t test_window_rotate(const struct test_window *window, uint64_t seed, bool replayed);

/* Fills or checks `bytes` at `buffer` with a pattern that depends on `seed`. Seed 0 gives zeros. */
void pattern_write(const struct rank *rank, void *buffer, size_t bytes, uint64_t seed);
void pattern_check(const struct rank *rank, const void *buffer, size_t bytes, uint64_t seed);

#endif
