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

/* Both are collective. */
struct test_window test_window_open(struct rank *rank, size_t bytes);
void test_window_close(struct test_window *window);

/* Fills or checks `bytes` at `buffer` with a pattern that depends on `seed`. Seed 0 gives zeros. */
void pattern_write(const struct rank *rank, void *buffer, size_t bytes, uint64_t seed);
void pattern_check(const struct rank *rank, const void *buffer, size_t bytes, uint64_t seed);

#endif
