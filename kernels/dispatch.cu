// Sends the tokens of a dispatch within one domain; see one_domain.cuh. Each block routes all
// tokens for itself, and raises its own words of the flags. Only the block that starts last waits
// for the other ranks.
#include "one_domain.cuh"

#include "engine/moe/dispatch.h"

constexpr uint32_t WARPS = BLOCK_THREADS / WARP_THREADS;

using Part = RowPart<SPREAD_VECTORS>;

// What a rank gets of 32 consecutive tokens.
struct alignas(8) TokenGroup {
    uint32_t tokens; // a bit for each
    uint32_t first_slot;
};

struct BlockState {
    TokenGroup groups[MOE_TOKEN_GROUPS]; // by group, then by rank
    uint64_t step, earlier_calls;
    uint32_t signature;
    bool needs_barrier, is_last;
};

// ---- Routing ----

// Gives a bit for each rank that has one of the token's experts, and the highest of them plus one.
template <class Choice, class ExpertOf>
DEVICE uint32_t ranks_of(const moe_run *run, const Choice *choices, uint32_t &highest,
                         ExpertOf expert_of) {
    constexpr uint32_t IN_FLIGHT = 8;
    uint32_t ranks = 0;
    FOR_ROLLED (uint32_t k = 0; k < TOP_K; k += IN_FLIGHT, choices += IN_FLIGHT) {
        int experts[IN_FLIGHT];
        FOR_UNROLLED (uint32_t i = 0; i < IN_FLIGHT; i++)
            experts[i] = k + i < TOP_K ? expert_of(choices[i]) : -1;
        FOR_UNROLLED (int expert : experts) {
            ranks |= uint32_t(expert >= 0) << moe_rank_of(LAYOUT, expert) % WARP_THREADS;
            highest = larger(highest, uint32_t(expert) + 1);
        }
    }
    return ranks;
}

// A reused handle has the experts of the dispatch that filled it, which give the same slots.
DEVICE uint32_t ranks_of_token(const moe_run *run, uint32_t token, bool &is_bad) {
    uint32_t highest = 0;
    if (!CALL->routes)
        return ranks_of(run, IN_HANDLE(moe_route, routes) + token * TOP_K, highest,
                        [](const moe_route &route) { return route.expert; });
    const int *experts = CALL->token_experts + token * TOP_K;
    uint32_t ranks = ranks_of(run, experts, highest, [](int expert) { return expert; });
    FOR_ROLLED (uint32_t k = 0; highest > uint32_t(LAYOUT->experts) && k < TOP_K; k++)
        is_bad |= is_bad_choice(run, token, experts[k]);
    return ranks;
}

// Returns false after a bad choice. The middle warps begin, since few tokens leave them idle.
DEVICE bool mark_tokens(const moe_run *run, TokenGroup *groups) {
    bool is_bad = false;
    FOR_ROLLED (uint32_t group = (warp_index() + WARPS / 2) % WARPS;
                group * WARP_THREADS < uint32_t(CALL->count); group += WARPS) {
        uint32_t token = group * WARP_THREADS + lane_index(), own = 0;
        uint32_t ranks = token < uint32_t(CALL->count) ? ranks_of_token(run, token, is_bad) : 0;
        FOR_ROLLED (uint32_t rank = 0; rank < NRANKS; rank++) {
            uint32_t tokens = warp_ballot(ranks >> rank & 1);
            if (int(rank) == lane_index()) own = tokens;
        }
        if (lane_index() < int(NRANKS)) groups[group * NRANKS + lane_index()] = {own, 0};
    }
    return !is_bad;
}

DEVICE uint32_t group_count(const moe_run *run) { return divide_up(CALL->count, WARP_THREADS); }

DEVICE void number_groups(const moe_run *run, TokenGroup *groups) {
    uint32_t slot = 0;
    for (uint32_t i = thread_index(); thread_index() < NRANKS && i < group_count(run) * NRANKS;
         i += NRANKS) {
        groups[i].first_slot = slot;
        slot += count_bits(groups[i].tokens);
    }
}

// Gives the token's slot at the rank, or -1 if it does not go there.
DEVICE int32_t slot_at(const moe_run *run, const TokenGroup *groups, uint32_t token,
                       uint32_t rank) {
    TokenGroup group = groups[token / WARP_THREADS * NRANKS + rank];
    uint32_t bit = 1U << token % WARP_THREADS;
    return group.tokens & bit ? int32_t(group.first_slot + count_bits(group.tokens & (bit - 1)))
                              : -1;
}

// ---- Sending ----

// Tells the ranks and the handle of the tokens' choices. For each token and rank, a power of two of
// lanes takes a choice each. The last warps that have no other duty begin.
struct Recorder {
    uint32_t shift = 0, k, thread, stride, token, rank;
    int expert = -1;
    float weight = 1;

    DEVICE Recorder(const moe_run *run, uint32_t senders) : stride(senders * BLOCK_THREADS) {
        while (1U << shift < TOP_K) shift++;
        k = lane_index() & ((1U << shift) - 1);
        uint32_t warp = (2 * WARPS - 2 - warp_index()) % WARPS * senders + block_index();
        turn_to(run, warp * WARP_THREADS + lane_index());
    }

    DEVICE void turn_to(const moe_run *run, uint32_t number) {
        thread = number;
        token = (thread >> shift) / NRANKS;
        rank = (thread >> shift) % NRANKS;
    }

    DEVICE bool is_used(const moe_run *run) const {
        return CALL->routes && token < uint32_t(CALL->count) && k < TOP_K;
    }

    DEVICE void load(const moe_run *run) {
        expert = -1;
        if (!is_used(run)) return;
        expert = CALL->token_experts[token * TOP_K + k];
        if (CALL->token_weights) weight = CALL->token_weights[token * TOP_K + k];
    }

    DEVICE void record(const moe_run *run, const TokenGroup *groups) const {
        uint32_t local = uint32_t(expert) - rank * LAYOUT->local_experts;
        bool is_there = is_used(run) && local < uint32_t(LAYOUT->local_experts);
        bool is_repeated = warp_ballot(is_there) & ((1U << k) - 1) << (lane_index() - k);
        if (!is_used(run)) return;
        int32_t slot = slot_at(run, groups, token, rank);
        moe_route *route = IN_HANDLE(moe_route, routes) + (token * TOP_K + k);
        if (is_there || (expert < 0 && rank == 0))
            *route = {expert, is_repeated ? ~slot : slot, 0, weight};
        if (slot < 0) return;
        uint64_t at = window_row(run, LAYOUT->own_place, slot) * TOP_K + k;
        IN_WINDOW_AT(rank, int32_t, experts)[at] = is_there ? int32_t(local) : -1;
        IN_WINDOW_AT(rank, float, weights)[at] = is_there ? weight : 0;
    }

    // The first choices have been loaded.
    DEVICE void record_all(const moe_run *run, const TokenGroup *groups) {
        FOR_ROLLED (; warp_ballot(is_used(run)); load(run)) {
            record(run, groups);
            if ((thread - lane_index() + stride) >> shift >= CALL->count * NRANKS) return;
            turn_to(run, thread + stride);
        }
    }
};

// One thread for each rank calls this.
DEVICE void send_count(const moe_run *run, const TokenGroup *groups, uint32_t rank) {
    TokenGroup last = CALL->count ? groups[(group_count(run) - 1) * NRANKS + rank] : TokenGroup{};
    int32_t *counts = IN_WINDOW_AT(rank, int32_t, counts);
    counts[LAYOUT->own_place] = int32_t(last.first_slot + count_bits(last.tokens));
}

DEVICE uint32_t token_bytes(const moe_run *run) {
    return CALL->token_scales ? uint32_t(LAYOUT->hidden) : LAYOUT->row_bytes;
}

// Lane r holds the link to rank r.
struct TokenPart {
    uint32_t token;
    Part part;
    Vector vectors[SPREAD_VECTORS] = {};

    DEVICE void turn_to(const moe_run *run, uint32_t index) {
        uint32_t bytes = token_bytes(run);
        token = index / Part::count(bytes);
        part = {CALL->tokens + uint64_t(token) * bytes,
                Part::offset_of(index % Part::count(bytes)),
                bytes,
                nullptr,
                nullptr,
                1};
    }

    DEVICE void load(const PartNumbers &numbers) {
        part.load(part.row + part.offset, vectors, numbers.has_current());
    }

    DEVICE void send_scales(const moe_run *run) const {
        uint32_t count = moe_scale_count(LAYOUT, CALL);
        FOR_ROLLED (uint32_t links = warp_ballot(part.link); links;) {
            float *to = warp_read_pointer(part.link_scales, take_port(links), 0);
            FOR_ROLLED (uint32_t i = lane_index(); i < count; i += WARP_THREADS)
                to[i] = CALL->token_scales[uint64_t(token) * count + i];
        }
    }

    DEVICE void send(const moe_run *run, const TokenGroup *groups, bool keeps_tokens) {
        int32_t slot = lane_index() < int(NRANKS) ? slot_at(run, groups, token, lane_index()) : -1;
        uint64_t row = window_row(run, LAYOUT->own_place, slot);
        if (LAYOUT->may_pull && slot >= 0 && part.offset < Part::bytes)
            IN_WINDOW_AT(lane_index(), int32_t, origins)[row] = keeps_tokens ? int32_t(token) : -1;
        if (keeps_tokens) {
            slot = lane_index() == LAYOUT->own_place ? 0 : -1;
            row = window_row(run, NRANKS, token);
        }
        if (slot >= 0) part.link = delivered_row(run, lane_index(), row);
        if (!quantises(run)) copy_part(part, vectors);
        if (!CALL->float8) return;
        if (slot >= 0) part.link_scales = delivered_scales(run, lane_index(), row);
        if (quantises(run))
            quantise_part(part, vectors, LAYOUT->type, CALL->float8);
        else if (part.offset < Part::bytes)
            send_scales(run);
    }
};

// Gives the number of blocks that send, or zero after a failure.
DEVICE uint32_t send_tokens(moe_run *run, const gpu_moe &arguments, BlockState &state) {
    uint32_t senders = run->blocks, parts = CALL->count * Part::count(token_bytes(run));
    PartNumbers numbers(run, parts, senders);
    TokenPart own;
    own.turn_to(run, numbers.current);
    Recorder recorder(run, senders);
    work_out_now(own.part.row, own.part.offset, recorder.token, recorder.rank, numbers.warps);
    begin_kernel(arguments.me, TRANSFER_EXITS);
    if (numbers.has_current()) own.load(numbers);
    recorder.load(run);
    bool has_failed = false;
    if (keeps_flags()) {
        has_failed = !begin(run, arguments.me) ||
                     (block_index() < arguments.waiting_blocks && !pass_barrier(run, arguments.me));
        state.step = run->step;
        state.earlier_calls = run->earlier_calls;
        state.signature = run->signature;
        state.needs_barrier = run->needs_barrier;
    }
    if (block_any(!mark_tokens(run, state.groups) || has_failed)) return 0;
    if (group_count(run) > 1) {
        number_groups(run, state.groups);
        block_any(false);
    }
    if (keeps_flags() && lane_index() == 0) state.is_last = arrive(run);
    if (state.needs_barrier) {
        senders = smaller(senders, arguments.waiting_blocks);
        if (block_index() >= senders) return senders;
        numbers = {run, parts, senders};
        own.turn_to(run, numbers.current);
        own.load(numbers);
        recorder = {run, senders};
        recorder.load(run);
    }
    recorder.record_all(run, state.groups);
    while (numbers.has_current()) {
        numbers.draw();
        own.send(run, state.groups, arguments.keeps_tokens);
        numbers.advance();
        if (!numbers.has_current()) break;
        own.turn_to(run, numbers.current);
        own.load(numbers);
    }
    if (block_index() == 0 && warp_index() == WARPS / 2 && lane_index() < int(NRANKS))
        send_count(run, state.groups, lane_index());
    return senders;
}

// A whole warp calls this. Of n blocks that send, each raises every nth word.
DEVICE void raise_words(const moe_run *run, uint32_t senders) {
    uint64_t *word = flag_at(run, 0, LAYOUT->own_place, run->step) + lane_index();
    bool is_own = lane_index() % senders == block_index();
    uint64_t tag = tag_of(run->step, run->signature),
             stride = run->launch->window.stride / sizeof *word;
    fence_release();
    FOR_ROLLED (uint32_t rank = 0; is_own && rank < NRANKS; rank++)
        store_relaxed(word + rank * stride, tag);
}

// ---- Receiving ----

DEVICE bool await_words(const moe_run *run, const gpu_rank &me) {
    FOR_ROLLED (uint32_t peer = warp_index(); peer < NRANKS; peer += WARPS)
        if (!poll_flags<true>(run, me,
                              flag_at(run, LAYOUT->own_place, peer, run->step) + lane_index(), peer,
                              run->step, run->signature))
            return false;
    return true;
}

// Gives the caller what goes with the rows. Each source has as many threads.
struct Describer {
    static constexpr uint32_t CHOICES = sizeof(Vector) / sizeof(float);
    uint32_t each, stride, source, own; // A source has `each` choices, and `stride` threads.

    DEVICE explicit Describer(const moe_run *run)
        : each(LAYOUT->max_tokens * TOP_K), stride(BLOCK_THREADS / NRANKS),
          source(thread_index() / stride), own(thread_index() % stride) {}

    DEVICE bool is_aligned(const moe_run *run) const {
        uintptr_t addresses = reinterpret_cast<uintptr_t>(CALL->row_experts) |
                              reinterpret_cast<uintptr_t>(CALL->row_weights);
        return each % CHOICES == 0 && addresses % sizeof(Vector) == 0;
    }

    static DEVICE Vector blank(Vector all, int32_t kept, uint32_t none) {
        return {kept > 0 ? all.x : none, kept > 1 ? all.y : none, kept > 2 ? all.z : none,
                kept > 3 ? all.w : none};
    }

    // Does what describe_by_rank does, but with vectors.
    template <uint32_t in_flight>
    DEVICE void describe_aligned(const moe_run *run, int32_t count) const {
        FOR_ROLLED (uint32_t first = own * CHOICES; first < each;
                    first += in_flight * stride * CHOICES) {
            Vector experts[in_flight], weights[in_flight];
            FOR_UNROLLED (uint32_t i = 0; i < in_flight; i++) {
                uint32_t at = source * each + smaller(first + i * stride * CHOICES, each - CHOICES);
                experts[i] = load_bulk<true>(IN_WINDOW(int32_t, experts) + at);
                weights[i] = load_bulk<true>(IN_WINDOW(float, weights) + at);
            }
            FOR_UNROLLED (uint32_t i = 0; i < in_flight; i++) {
                uint32_t choice = first + i * stride * CHOICES, at = source * each + choice;
                if (choice >= each) break;
                int32_t kept = int32_t(count * TOP_K - choice);
                if (CALL->row_experts)
                    store_bulk<false>(CALL->row_experts + at, blank(experts[i], kept, ~0U));
                if (CALL->row_weights)
                    store_bulk<false>(CALL->row_weights + at, blank(weights[i], kept, 0));
            }
        }
    }

    DEVICE void copy_scales(const moe_run *run, int32_t count) const {
        uint64_t row = window_row(run, source, 0), scales = moe_scale_count(LAYOUT, CALL);
        comm_copy({own, stride, false}, reinterpret_cast<char *>(CALL->row_scales + row * scales),
                  reinterpret_cast<char *>(delivered_scales(run, LAYOUT->own_place, row)),
                  count * scales * sizeof(float));
    }

    DEVICE void describe(const moe_run *run) const {
        if (source >= NRANKS) return;
        int32_t count = IN_WINDOW(int32_t, counts)[source];
        if (CALL->routes) {
            if (!is_aligned(run))
                describe_by_rank(run, {0, each});
            else if (each <= stride * CHOICES)
                describe_aligned<1>(run, count);
            else
                describe_aligned<4>(run, count);
            if (own == 0) describe_count(run, source, count);
        }
        if (CALL->float8) copy_scales(run, count);
    }
};

DEVICE bool run_dispatch(moe_run *run, const gpu_moe &arguments) {
    BLOCK_SHARED BlockState state;
    uint32_t senders = send_tokens(run, arguments, state);
    if (!senders) return false;
    block_any(false);
    if (keeps_flags()) raise_words(run, senders);
    if (!state.is_last) return true;
    run->step = state.step;
    run->earlier_calls = state.earlier_calls;
    run->signature = state.signature;
    if (CALL->routes && thread_index() == 0) stamp_handle(run);
    if (keeps_flags() && lane_index() == 0) advance_position(run, next_position(run));
    if (!arguments.awaits_flags) return true;
    Describer describer(run);
    if (block_any(!await_words(run, arguments.me))) return false;
    admit_next_kernel();
    if (CALL->receives && !CALL->is_permuted_apart) describer.describe(run);
    return true;
}

// It receives only rows that stay in the window, or that permute.cu takes from there.
COMM_KERNEL(dispatch_bandwidth_uint8, BLOCK_THREADS, gpu_moe) {
    moe_run run = run_of(arguments, nullptr);
    if (!run_dispatch(&run, arguments)) return fail(arguments);
    block_any(false);
    succeed(arguments);
}
