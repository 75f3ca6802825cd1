// Kernels that use comm_device.h as a user's would.
#include <hardware.cuh>

#include "device_header_kernels.h"

#define TEST_KERNEL(name) KERNEL(name, TEST_THREADS, 8, test_arguments)

DEVICE uint32_t word_of(int rank, int signal, int round, uint32_t index) {
    return ((rank * 64 + signal) * 1024 + round) * 1024 + index;
}

// Every block or warp has a signal and a row for each rank of its own. In each round it puts a row
// from shared memory to all ranks, and checks theirs. The barrier frees the rows for the next
// round.
template <comm_scope scope>
DEVICE bool exchange_rows(const test_arguments &arguments) {
    constexpr uint32_t threads = scope == COMM_BLOCK ? TEST_THREADS : 32;
    BLOCK_SHARED Vector rows[TEST_THREADS / threads][TEST_WORDS / 4];
    const comm_device_window_t &window = arguments.window;
    uint32_t *row = &rows[thread_index() / threads]->x, lane = thread_index() % threads;
    int signal = (block_index() * TEST_THREADS + thread_index()) / threads;
    size_t first_word = size_t(signal) * window.nranks * TEST_WORDS;
    const uint32_t *own = (uint32_t *)comm_device_peer_pointer(window, window.rank) + first_word;
    for (int round = 0; round < arguments.rounds; round++) {
        for (uint32_t i = lane; i < TEST_WORDS; i += threads)
            row[i] = word_of(window.rank, signal, round, i);
        for (int peer = 0; peer < window.nranks; peer++)
            if (!comm_device_put<scope>(window, peer, 4 * (first_word + window.rank * TEST_WORDS),
                                        row, sizeof rows[0]) ||
                !comm_device_signal<scope>(window, peer, signal))
                return false;
        for (int peer = 0; peer < window.nranks; peer++) {
            if (!comm_device_wait<scope>(window, peer, signal)) return false;
            for (uint32_t i = lane; i < TEST_WORDS; i += threads)
                if (own[peer * TEST_WORDS + i] != word_of(peer, signal, round, i))
                    local_add(&arguments.counts[0], 1);
        }
        if (!comm_device_barrier<scope>(window, signal)) return false;
    }
    return true;
}

TEST_KERNEL(test_exchange_by_blocks) {
    if (!exchange_rows<COMM_BLOCK>(arguments)) local_add(&arguments.counts[1], 1);
}

TEST_KERNEL(test_exchange_by_warps) {
    if (!exchange_rows<COMM_WARP>(arguments)) local_add(&arguments.counts[1], 1);
}

// Signals the peer whether or not the wait has succeeded, as a careless kernel would.
TEST_KERNEL(test_wait_and_answer) {
    bool has_arrived = comm_device_wait(arguments.window, arguments.peer, 0);
    bool has_answered = comm_device_signal(arguments.window, arguments.peer, 0);
    local_add(&arguments.counts[1], !has_arrived + !has_answered);
}

TEST_KERNEL(test_put_counts) {
    comm_device_put(arguments.window, arguments.peer, arguments.offset, arguments.counts, 8);
    comm_device_signal(arguments.window, arguments.peer, 0);
}

TEST_KERNEL(test_barrier) {
    local_add(&arguments.counts[1], !comm_device_barrier(arguments.window, block_index()));
}

// The FIFOs at both ends of a link hold fewer puts than this.
TEST_KERNEL(test_put_often) {
    bool is_going = true;
    for (int i = 0; i < 100000 && is_going; i++)
        is_going = comm_device_put(arguments.window, arguments.peer, 0, arguments.counts, 8);
    local_add(&arguments.counts[1], !is_going);
}
