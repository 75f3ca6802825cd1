// Half of a thread block. A block's two teams work apart, so that one moves data while the other
// waits for a fence or a peer.
#pragma once

#include "launch.cuh"

struct Team {
    static DEVICE uint32_t threads() { return thread_count() / 2; } // a power of two
    static DEVICE uint32_t index() { return thread_index() >= threads(); }
    static DEVICE uint32_t thread() { return thread_index() & (threads() - 1); }

    // The last warp minds the links, a lane for each port: small moves leave it nothing else to do.
    static DEVICE bool minds_links() { return thread() >= threads() - WARP_THREADS; }

    // Constant numbers, or a block would reserve all sixteen barriers.
    static DEVICE bool any(bool vote) {
        return index() ? barrier_any(2, threads(), vote) : barrier_any(1, threads(), vote);
    }

    // Calls make(j, crew) for each of `moves`, side by side as far as the warps go round.
    template <class Make>
    static DEVICE void share(uint32_t moves, Make make) {
        uint32_t halvings =
            (moves > 1) + (moves > 2) + (moves > 4 && threads() >= 8 * WARP_THREADS);
        uint32_t crew_threads = threads() >> halvings;
        Crew crew = {thread() & (crew_threads - 1), crew_threads};
        FOR_ROLLED (uint32_t j = thread() >> lowest_bit(crew_threads); j < moves;
                    j += 1 << halvings)
            make(int(j), crew);
    }
};
