/* Numbers the tokens that go to each rank and domain, and the rows that each expert gets. Both keep
 * the order of the tokens, whatever the threads that do the work. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_ROUTING_H
#define COMM_ENGINE_MOE_ROUTING_H

#include "engine/moe/steps.h"

/* Each key is one pass over a list. A short list takes a warp for each key, and a long one a block.
 */
COMM_INLINE struct comm_threads team_for(const struct moe_run *run, uint32_t length) {
    const uint32_t longest_for_a_warp = 128;
    return moe_team(run, length <= longest_for_a_warp);
}

COMM_INLINE uint32_t items_for_keys(const struct moe_run *run, uint32_t keys, uint32_t length) {
    return divide_up(keys, run->threads.count / team_for(run, length).count);
}

COMM_INLINE uint32_t key_of(const struct moe_run *run, struct comm_threads team, uint32_t item) {
    return (item * run->threads.count + run->threads.index) / team.count;
}

/* ---- At the source ---- */

/* The keys are the ranks, and then the domains. */
COMM_INLINE uint32_t destination_count(const struct moe_run *run) {
    return NRANKS + (LAYOUT->domains > 1 ? LAYOUT->domains : 0);
}

COMM_INLINE bool is_expert(const struct moe_run *run, int expert) {
    return (uint32_t)expert < (uint32_t)LAYOUT->experts;
}

/* Gives a bit for each of the token's choices that lies at the destination. */
COMM_INLINE uint32_t choices_at(const struct moe_run *run, uint32_t token, uint32_t key) {
    uint32_t choices = 0, local_experts = LAYOUT->local_experts;
    for (uint32_t k = 0; k < TOP_K; k++) {
        int expert = CALL->token_experts[token * TOP_K + k];
        if (!is_expert(run, expert)) continue;
        bool matches =
            key < NRANKS ? expert - key * local_experts < local_experts
                         : peer_at(run, rank_of_expert(run, expert)).domain == (int)(key - NRANKS);
        choices |= (uint32_t)matches << k;
    }
    return choices;
}

COMM_INLINE void number_tokens(const struct moe_run *run, struct comm_threads team, uint32_t key) {
    uint32_t before = 0, total;
    FOR_EACH_PASS (team, token, CALL->count) {
        uint32_t choices = token < (uint32_t)CALL->count ? choices_at(run, token, key) : 0;
        int32_t slot = (int32_t)(before + moe_scan(team, choices != 0, &total));
        before += total;
        if (choices && key >= NRANKS)
            IN_HANDLE(int32_t, link_tokens)[window_row(run, key - NRANKS, slot)] = (int32_t)token;
        struct moe_route *route =
            IN_HANDLE(struct moe_route, routes) + (choices ? token * TOP_K : 0);
        for (int32_t written = slot; choices; choices >>= 1, route++) {
            if (!(choices & 1)) continue;
            *(key < NRANKS ? &route->slot : &route->domain_slot) = written;
            written = ~slot;
        }
    }
    if (team.index != 0) return;
    if (key < NRANKS) IN_HANDLE(int32_t, sent_counts)[key] = (int32_t)before;
    if (key >= NRANKS) IN_HANDLE(int32_t, link_counts)[key - NRANKS] = (int32_t)before;
}

COMM_INLINE bool is_bad_choice(const struct moe_run *run, uint32_t token, int expert) {
    if (expert == -1 || is_expert(run, expert)) return false;
    moe_fault(run, MOE_BAD_EXPERT, 0, token, (uint64_t)(int64_t)expert, LAYOUT->experts);
    return true;
}

COMM_INLINE void stamp_handle(const struct moe_run *run) {
    struct moe_handle handle = {LAYOUT->owner, run->step, CALL->count};
    *(struct moe_handle *)CALL->handle = handle;
}

/* Each item also checks a share of the choices, and copies it to the handle. */
COMM_INLINE bool route_item(const struct moe_run *run, const struct moe_stage *stage,
                            uint32_t item) {
    uint32_t choices = CALL->count * TOP_K;
    struct span share = span_at(item, divide_up(choices, stage->items), choices);
    bool is_bad = false;
    FOR_EACH_THREAD (run, i, share.count) {
        uint32_t choice = share.first + i;
        struct moe_route *route = IN_HANDLE(struct moe_route, routes) + choice;
        int expert = CALL->token_experts[choice];
        route->weight = CALL->token_weights ? CALL->token_weights[choice] : 1;
        route->expert = expert;
        is_bad |= is_bad_choice(run, choice / TOP_K, expert);
    }
    struct comm_threads team = team_for(run, CALL->count);
    uint32_t key = key_of(run, team, item);
    if (key < destination_count(run)) number_tokens(run, team, key);
    if (item == 0 && run->threads.index == 0) stamp_handle(run);
    return !comm_sync(run->threads, is_bad);
}

/* ---- At the experts' rank ---- */

/* Sets the target of each choice of one expert to its number among that expert's rows. */
COMM_INLINE void sort_item(const struct moe_run *run, const struct moe_stage *stage,
                           uint32_t item) {
    uint32_t length = NRANKS * stage->extent, before = 0, total;
    struct comm_threads team = team_for(run, length);
    int expert = (int)key_of(run, team, item);
    if (expert >= LAYOUT->local_experts) return;
    FOR_EACH_PASS (team, i, length) {
        int64_t row = i < length ? received_row(run, stage, IN_WINDOW(int32_t, counts), i) : -1;
        uint32_t choices = 0, matches = 0;
        for (uint32_t k = 0; row >= 0 && k < TOP_K; k++) {
            uint32_t is_match = IN_WINDOW(int32_t, experts)[row * TOP_K + k] == expert;
            choices |= is_match << k;
            matches += is_match;
        }
        uint32_t number = before + moe_scan(team, matches, &total);
        before += total;
        for (uint32_t k = 0; choices; choices >>= 1, k++)
            if (choices & 1) IN_HANDLE(int32_t, targets)[row * TOP_K + k] = (int32_t)number++;
    }
    if (team.index != 0) return;
    IN_HANDLE(int32_t, expert_counts)[expert] = (int32_t)before;
    if (CALL->row_counts) CALL->row_counts[expert] = (int32_t)before;
}

/* Gives each expert its first row. The entry after the last expert's is the end of all rows. */
COMM_INLINE bool sort_close(const struct moe_run *run) {
    uint32_t rows = 0, alignment = LAYOUT->alignment, total;
    FOR_EACH_PASS (run->threads, expert, LAYOUT->local_experts + 1) {
        uint32_t count = expert < (uint32_t)LAYOUT->local_experts
                             ? IN_HANDLE(int32_t, expert_counts)[expert]
                             : 0;
        uint32_t start =
            rows + moe_scan(run->threads, divide_up(count, alignment) * alignment, &total);
        rows += total;
        if (expert <= (uint32_t)LAYOUT->local_experts)
            IN_HANDLE(int32_t, expert_starts)[expert] = (int32_t)start;
    }
    return rows <= LAYOUT->max_rows || moe_refuse(run, MOE_TOO_MANY_ROWS, rows, LAYOUT->max_rows);
}

#endif
