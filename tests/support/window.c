#include "window.h"
#include <stdlib.h>

static void create(struct rank *rank, void *argument) {
    (void)rank;
    struct test_window *window = argument;
    CHECK_OK(comm_window_create(window->comm, NULL, window->bytes, &window->window));
}

struct test_window test_window_open(struct rank *rank, size_t bytes) {
    struct test_window window = {rank, .source = device_allocate(bytes), .bytes = bytes};
    window.comm = rank_connect(rank, rank->count, NULL);
    rank_issue(rank, create, &window);
    CHECK_OK(
        comm_window_peer_pointer(window.comm, window.window, rank->index, 0, (void **)&window.part));
    return window;
}

void test_window_close(struct test_window *window) {
    device_wait(window->rank->stream);
    CHECK_OK(comm_window_destroy(window->comm, window->window));
    rank_leave(window->rank, window->comm);
}

static char pattern_byte(size_t index, uint64_t seed) {
    return (char)((index + 1) * seed * 0x9E3779B97F4A7C15 >> 56);
}

void pattern_write(const struct rank *rank, void *buffer, size_t bytes, uint64_t seed) {
    char *copy = malloc(bytes + 1);
    CHECK(copy);
    for (size_t i = 0; i < bytes; i++) copy[i] = pattern_byte(i, seed);
    device_write(rank, buffer, copy, bytes);
    free(copy);
}

void pattern_check(const struct rank *rank, const void *buffer, size_t bytes, uint64_t seed) {
    char *copy = malloc(bytes + 1);
    CHECK(copy);
    device_read(rank, copy, buffer, bytes);
    for (size_t i = 0; i < bytes; i++)
        CHECK_THAT(copy[i] == pattern_byte(i, seed), "byte %zu of %zu is %d, not %d (seed %d)", i,
                   bytes, copy[i], pattern_byte(i, seed), (int)seed);
    free(copy);
}
