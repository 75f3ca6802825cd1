// Sends the tokens of a dispatch within one domain; see one_domain.cuh. Each block counts the
// tokens before its own for itself. Only the last block to finish waits for the other ranks.
#include "one_domain.cuh"

#include "engine/dynamic/dispatch.h"

constexpr uint32_t WARPS = BLOCK_THREADS / WARP_THREADS;
static_assert(WARPS * WARP_THREADS <= TABLE_LINKS, "a link for each warp and rank");

// Gives -1 for a choice of no expert, or of a bad one.
DEVICE int rank_of_choice(const dynamic_run *run, int expert) {
    return is_expert(run, expert) ? int(uint32_t(expert) / uint32_t(LAYOUT->local_experts)) : -1;
}

DEVICE int load_expert(const dynamic_run *run, uint32_t choice) {
    return *(CALL->routes ? &CALL->token_experts[choice]
                          : &IN_HANDLE(moe_route, routes)[choice].expert);
}

// A whole warp calls this. Lane r gets a bit for each lane whose `ranks` has bit r.
DEVICE uint32_t lanes_by_rank(const dynamic_run *run, uint32_t ranks) {
    uint32_t own = 0;
    FOR_ROLLED (uint32_t rank = 0; rank < NRANKS; rank++) {
        uint32_t lanes = warp_ballot(ranks >> rank & 1);
        if (int(rank) == lane_index()) own = lanes;
    }
    return own;
}

// The warps share the tokens before `end`. Lane r gets the number of its warp's that go to rank r.
DEVICE uint32_t count_tokens(const dynamic_run *run, uint32_t end) {
    constexpr uint32_t IN_FLIGHT = 8;
    uint32_t count = 0;
    FOR_ROLLED (uint32_t token = thread_index(); token - lane_index() < end;
                token += BLOCK_THREADS) {
        uint32_t ranks = 0;
        FOR_ROLLED (uint32_t k = 0; token < end && k < TOP_K; k += IN_FLIGHT) {
            int experts[IN_FLIGHT];
            FOR_UNROLLED (uint32_t i = 0; i < IN_FLIGHT; i++)
                experts[i] = load_expert(run, token * TOP_K + smaller(k + i, TOP_K - 1));
            FOR_UNROLLED (int expert : experts)
                if (is_expert(run, expert)) ranks |= port_bit(rank_of_choice(run, expert));
        }
        count += count_bits(lanes_by_rank(run, ranks));
    }
    return count;
}

// A block sends a batch of tokens at a time, and each warp routes one of them. Its lane k holds the
// token's choice k, and its lane r what concerns rank r.
struct Router {
    struct Tallies {
        uint32_t counted[WARPS][WARP_THREADS]; // by each warp, of the tokens before the batch
        bool is_taken[WARPS][WARP_THREADS];    // each token of the batch, by each rank
    } & tallies;
    span share;                                 // The batch is at its start.
    uint32_t uncounted = share.first, sent = 0; // of the tokens before the batch
    int expert = -1, rank = -1;
    float weight = 1;
    uint32_t choices = 0, slot = 0;

    // The last warps route, while the first count tokens and move the first row.
    static DEVICE uint32_t row() { return WARPS - 1 - thread_index() / WARP_THREADS; }
    DEVICE uint32_t rows() const { return smaller(share.count, WARPS); }
    DEVICE uint32_t token() const { return share.first + row(); }
    DEVICE bool has_token() const { return row() < share.count; }

    DEVICE void load(const dynamic_run *run) {
        expert = -1;
        if (!has_token() || lane_index() >= int(TOP_K)) return;
        expert = load_expert(run, token() * TOP_K + lane_index());
        if (CALL->token_weights) weight = CALL->token_weights[token() * TOP_K + lane_index()];
    }

    DEVICE void tally(const dynamic_run *run) {
        tallies.counted[thread_index() / WARP_THREADS][lane_index()] = count_tokens(run, uncounted);
        if (!has_token()) return;
        rank = rank_of_choice(run, expert);
        choices = lanes_by_rank(run, rank < 0 ? 0 : port_bit(rank));
        tallies.is_taken[row()][lane_index()] = choices;
    }

    DEVICE bool has_bad_choice(const dynamic_run *run) const {
        return CALL->routes && is_bad_choice(run, token(), expert);
    }

    // A barrier lies between `tally` and this.
    DEVICE void link(const dynamic_run *run) {
        if (!has_token() || lane_index() >= int(NRANKS)) return;
        FOR_ROLLED (uint32_t warp = 0; warp < smaller(divide_up(uncounted, WARP_THREADS), WARPS);
                    warp++)
            sent += tallies.counted[warp][lane_index()];
        FOR_ROLLED (uint32_t other = 0; other < rows(); other++) {
            if (other == row()) slot = sent;
            sent += tallies.is_taken[other][lane_index()];
        }
        uint64_t at = window_row(run, LAYOUT->own_place, slot);
        uint32_t link = row() * NRANKS + lane_index();
        run->table->links[link] = choices ? delivered_row(run, lane_index(), at) : nullptr;
        if (CALL->float8) run->table->link_scales[link] = delivered_scales(run, lane_index(), at);
        if (lane_index() == 0) take_token(run, row(), token());
    }

    // Tells the token's ranks and the handle of its choices.
    DEVICE void record(const dynamic_run *run) const {
        bool is_choice = lane_index() < int(TOP_K);
        int32_t own_slot = 0;
        FOR_ROLLED (uint32_t ranks = warp_ballot(choices); ranks;) {
            int to = take_port(ranks);
            uint64_t theirs = warp_read(uint64_t(choices) << 32 | slot, to);
            uint64_t at =
                window_row(run, LAYOUT->own_place, uint32_t(theirs)) * TOP_K + lane_index();
            if (rank == to)
                own_slot = int32_t(lowest_bit(theirs >> 32) == lane_index() ? theirs : ~theirs);
            if (!is_choice) continue;
            IN_WINDOW_AT(to, int32_t, experts)
            [at] = rank == to ? expert - to * LAYOUT->local_experts : -1;
            IN_WINDOW_AT(to, float, weights)[at] = rank == to ? weight : 0;
        }
        if (is_choice)
            IN_HANDLE(moe_route, routes)
            [token() * TOP_K + lane_index()] = {expert, own_slot, 0, weight};
    }
};

DEVICE bool send_tokens(dynamic_run *run, const gpu_dynamic &arguments) {
    BLOCK_SHARED Router::Tallies tallies;
    uint32_t senders = run->blocks;
    Router router = {tallies, share_of(CALL->count, senders)};
    await_previous_kernel();
    Beginning beginning;
    FOR_ROLLED (uint32_t pass = 0;; pass++) {
        router.load(run);
        if (pass == 0) beginning.read(run, arguments.me);
        router.tally(run);
        if (block_any(beginning.has_failed || router.has_bad_choice(run))) return false;
        beginning.share(run);
        if (pass == 0 && run->needs_barrier) {
            senders = smaller(senders, arguments.waiting_blocks);
            if (block_index() >= senders) return true;
            if (!pass_barrier(run, arguments.me)) return false;
            router.share = share_of(CALL->count, senders);
            router.uncounted = router.share.first;
            continue;
        }
        router.link(run);
        block_any(false);
        if (CALL->routes && router.has_token()) router.record(run);
        dynamic_job job = {};
        set_token_move(run, &job, router.rows(), NRANKS);
        spread_rows<4>(*run->table, job, LAYOUT->type, CALL->float8);
        copy_scales(run, &job);
        router.share = {router.share.first + job.rows, router.share.count - job.rows};
        router.uncounted = 0;
        if (router.share.count == 0) break;
    }
    if (block_index() == senders - 1 && router.row() == 0 && lane_index() < int(NRANKS))
        IN_WINDOW_AT(lane_index(), int32_t, counts)[LAYOUT->own_place] = int32_t(router.sent);
    return true;
}

DEVICE bool run_dispatch(dynamic_run *run, const gpu_dynamic &arguments) {
    if (!send_tokens(run, arguments)) return false;
    block_any(false);
    bool is_last = false, has_failed = false;
    if (keeps_flags()) {
        fence_release();
        is_last = warp_ballot(lane_index() == 0 && arrives_last(run));
    }
    if (is_last) {
        warp_barrier();
        if (run->blocks > 1) fence_release();
        raise_flags(run, run->step, run->signature);
        if (lane_index() == 0) advance_state(run);
        if (lane_index() == 0 && CALL->routes) stamp_handle(run);
        has_failed =
            arguments.awaits_flags && !poll_flags(run, arguments.me, run->step, run->signature);
    }
    if (!block_any(is_last)) return true;
    if (block_any(has_failed)) return false;
    if (!CALL->receives || !CALL->routes) return true;
    admit_next_kernel();
    describe_by_rank(run, {0, LAYOUT->max_tokens * TOP_K});
    describe_counts(run);
    block_any(false);
    return true;
}

// It receives only rows that stay in the window, and that have no scales.
COMM_KERNEL(dispatch_bandwidth_uint8, BLOCK_THREADS, gpu_dynamic) {
    BLOCK_SHARED row_table table;
    dynamic_run run = run_of(arguments, &table);
    if (!run_dispatch(&run, arguments)) return fail(arguments);
    succeed(arguments);
}
