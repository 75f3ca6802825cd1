// A team is half of a thread block. The two teams work independently, so that one moves data while
// the other waits for a fence or a peer.
#pragma once

#include "launch.cuh"

struct Team {
    static DEVICE uint32_t threads() { return thread_count() / 2; } // a power of two
    static DEVICE uint32_t index() { return thread_index() >= threads(); }
    static DEVICE uint32_t thread() { return thread_index() & (threads() - 1); }

    // The control warp waits for slots and hands them on, with a lane for each port. It is the
    // team's last warp, because small moves leave that one idle.
    static DEVICE bool is_control_warp() { return thread() >= threads() - WARP_THREADS; }

    // A barrier for the team, which returns whether any thread voted true. The barriers' numbers
    // must be constants, or the block would reserve all sixteen.
    static DEVICE bool any(bool vote) {
        return index() ? barrier_any(2, threads(), vote) : barrier_any(1, threads(), vote);
    }

    // Calls make(j, group) for each of `moves`, with the team's warps divided among the moves.
    template <class Make>
    static DEVICE void share(uint32_t moves, Make make) {
        uint32_t halvings =
            (moves > 1) + (moves > 2) + (moves > 4 && threads() >= 8 * WARP_THREADS);
        uint32_t group_threads = threads() >> halvings;
        ThreadGroup group = {thread() & (group_threads - 1), group_threads};
        FOR_ROLLED (uint32_t j = thread() >> lowest_bit(group_threads); j < moves;
                    j += 1 << halvings)
            make(int(j), group);
    }
};
