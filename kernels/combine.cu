// Adds up the parts of a combine within one domain; see one_domain.cuh. It sends only parts that
// are already in the window, and that have no gradients.
#include "one_domain.cuh"

#include "engine/moe/combine.h"

// Lane k holds the token's choice k. Reading it needs no valid handle.
template <uint32_t vectors_each>
struct TokenPart {
    using Part = RowPart<vectors_each>;
    uint32_t token, number;
    moe_route route = {-1, 0, 0, 0};

    DEVICE TokenPart(const moe_run *run, uint32_t index)
        : token(index / Part::count(LAYOUT->row_bytes)),
          number(index % Part::count(LAYOUT->row_bytes)) {}

    DEVICE uint32_t choice(const moe_run *run) const { return token * TOP_K + lane_index(); }

    DEVICE void load_route(const moe_run *run) {
        if (token < uint32_t(CALL->count) && lane_index() < int(TOP_K))
            route = IN_HANDLE(moe_route, routes)[choice(run)];
    }

    DEVICE Part part(const moe_run *run) const {
        uint32_t rank = moe_rank_of(LAYOUT, route.expert);
        char *link = (route.expert | route.slot) < 0
                         ? nullptr
                         : part_at(run, rank, window_row(run, LAYOUT->own_place, route.slot));
        return {CALL->tokens + uint64_t(token) * LAYOUT->row_bytes,
                Part::offset_of(number),
                LAYOUT->row_bytes,
                link,
                nullptr,
                1};
    }

    DEVICE void return_gradient(const moe_run *run) const {
        if (number == 0 && lane_index() < int(TOP_K))
            CALL->token_weights[choice(run)] =
                part_gradient(run, lane_index(), LAYOUT->own_place, route);
    }
};

template <uint32_t vectors_each, int links_in_flight>
DEVICE void run_combine(const gpu_moe &arguments) {
    moe_run own = run_of(arguments, nullptr), *run = &own;
    uint32_t tokens = CALL->receives ? CALL->count : 0;
    PartNumbers numbers(run, tokens * RowPart<vectors_each>::count(LAYOUT->row_bytes), run->blocks);
    TokenPart<vectors_each> current(run, numbers.current), next(run, numbers.next);
    Flags flags(run, 0); // A combine is an even step.
    work_out_now(current.token, current.number, next.token, flags.raised, flags.awaited);
    begin_kernel(arguments.me, TRANSFER_EXITS);
    current.load_route(run);
    bool has_failed =
        keeps_flags() && !(begin(run, arguments.me) && pass_barrier(run, arguments.me) &&
                           flags.exchange(run, arguments.me, run->step, run->signature, CALL->sends,
                                          arguments.awaits_flags));
    RowPart<vectors_each> part = current.part(run);
    if (block_any(has_failed)) return fail(arguments);
    admit_next_kernel();
    if (keeps_flags() && lane_index() == 0) {
        uint64_t position = next_position(run);
        if (arrive(run)) advance_position(run, position);
    }
    while (numbers.has_current()) {
        numbers.draw();
        next.load_route(run);
        sum_part<links_in_flight, false>(part, LAYOUT->type);
        if (CALL->has_gradients) current.return_gradient(run);
        numbers.advance();
        if (!numbers.has_current()) break;
        current = next;
        next = {run, numbers.next};
        part = current.part(run);
    }
    block_any(false);
    succeed(arguments);
}

COMM_KERNEL(combine_bandwidth_uint8, BLOCK_THREADS, gpu_moe) { run_combine<4, 4>(arguments); }

// For few tokens, which its shorter parts spread over more warps.
COMM_KERNEL(combine_latency_uint8, BLOCK_THREADS, gpu_moe) { run_combine<1, 8>(arguments); }
