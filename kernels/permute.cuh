// What permute.cu and unpermute.cu share. They move rows between the window and the caller's array
// in the layout by expert. Each block takes an equal share of the received rows, and needs nothing
// from another block, so they may fill the GPU.
#pragma once

#include "moe.cuh"

#include "engine/moe/steps.h"

static_assert(int{MOE_PERMUTED_KEYS} <= BLOCK_THREADS && int{TABLE_LINKS} <= BLOCK_THREADS,
              "a thread for each rank, expert and link");

// Numbers the rows in the window by source and slot, without gaps. It lives in shared memory.
struct ReceivedRows {
    uint32_t firsts[MOE_PERMUTED_KEYS + 1]; // by source

    // The whole block calls this, each thread with the count of its source, and gets its share.
    DEVICE span divide(const moe_run *run, uint32_t count, uint32_t blocks) {
        uint32_t total, first = moe_scan(run->threads, count, &total);
        if (thread_index() < NRANKS) firsts[thread_index()] = first;
        if (thread_index() == 0) firsts[NRANKS] = total;
        block_any(false);
        return span_at(block_index(), divide_up(total, blocks), total);
    }

    DEVICE uint32_t source_of(const moe_run *run, uint32_t number) const {
        uint32_t low = 0;
        FOR_ROLLED (uint32_t high = NRANKS; high - low > 1;) {
            uint32_t middle = (low + high) / 2;
            if (firsts[middle] <= number)
                low = middle;
            else
                high = middle;
        }
        return low;
    }

    DEVICE uint64_t row_of(const moe_run *run, uint32_t source, uint32_t number) const {
        return window_row(run, source, number - firsts[source]);
    }
};

DEVICE uint32_t count_of_own_source(const moe_run *run, const int32_t *counts) {
    return thread_index() < NRANKS ? counts[thread_index()] : 0;
}

// Calls move(span) for as many rows at a time as a table holds.
template <class Move>
DEVICE void for_each_table(const moe_run *run, span share, Move move) {
    FOR_ROLLED (uint32_t done = 0; done < share.count; done += table_rows(run)) {
        move(span{share.first + done, smaller(table_rows(run), share.count - done)});
        block_any(false);
    }
}
