/* The stages of a combine, which retraces a dispatch. Each rank leaves one part for each token in
 * its window. Whoever stored the token there loads the domain's parts and adds them, and the source
 * adds the domains' sums. Each sum takes its terms in the order of the token's choices, so its bits
 * depend on nothing else. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_COMBINE_H
#define COMM_ENGINE_MOE_COMBINE_H

#include "engine/moe/steps.h"

enum {
    COMBINE_PARTS = FIRST_MOE_STAGE, /* from the caller's rows to the window */
    COMBINE_RETURN, /* the domain's sums, to the sources; the send phase ends here */
    COMBINE_OWN_DOMAIN,
    COMBINE_DOMAINS,
    COMBINE_STAGES,
};

/* A record in a box is a sum, and then the gradients of the token's weights. */
COMM_INLINE uint32_t combine_record_bytes(const struct moe_run *run) {
    return LAYOUT->row_bytes + (CALL->has_gradients ? divide_up(TOP_K, 4) * 16 : 0);
}

COMM_INLINE float *record_gradients(const struct moe_run *run, char *record) {
    return (float *)(record + LAYOUT->row_bytes);
}

COMM_INLINE char *part_at(const struct moe_run *run, int place, uint64_t row) {
    return IN_WINDOW_AT(place, char, parts) + row * LAYOUT->row_bytes;
}

/* Thread `i` enters its choice of a row of the window, which is -1 for none, in the table. The
 * gradients take the place of the weights in the window. */
COMM_INLINE void link_to_rows(const struct moe_run *run, uint32_t i, int64_t row) {
    struct row_table *table = run->table;
    uint32_t k = i % TOP_K;
    int64_t target = row < 0 ? -1 : row * TOP_K + k;
    if (row >= 0 && LAYOUT->by_expert) target = IN_HANDLE(int32_t, targets)[target];
    if (target >= 0 && CALL->has_gradients)
        IN_WINDOW(float, weights)[row * TOP_K + k] = CALL->row_weights[target];
    char *part = row < 0 ? NULL : part_at(run, LAYOUT->own_place, row);
    if (LAYOUT->by_expert) {
        table->links[i] = target < 0 ? NULL : CALL->rows + target * LAYOUT->row_bytes;
        table->factors[i] = target >= 0 && CALL->factors ? CALL->factors[target] : 1;
        if (k == 0) table->rows[i / TOP_K] = part;
    } else if (k == 0) {
        table->rows[i / TOP_K] = row < 0 ? NULL : CALL->rows + row * LAYOUT->row_bytes;
        table->links[i / TOP_K] = part;
    }
}

COMM_INLINE void parts_item(const struct moe_run *run, const struct moe_stage *stage, uint32_t item,
                            struct moe_job *job) {
    struct span span = span_at(item, stage->rows_per_item, NRANKS * stage->extent);
    const int32_t *counts = IN_HANDLE(int32_t, received_counts);
    FOR_EACH_THREAD (run, i, span.count * TOP_K)
        link_to_rows(run, i, received_row(run, stage, counts, span.first + i / TOP_K));
    if (LAYOUT->by_expert)
        set_move(job, MOVE_SUM, span.count, TOP_K, LAYOUT->row_bytes);
    else if (!CALL->rows_are_in_window)
        set_move(job, MOVE_COPY, span.count, 1, LAYOUT->row_bytes);
}

/* Makes a member's part link `index` of the table. */
COMM_INLINE void link_to_part(const struct moe_run *run, uint32_t index, uint32_t source,
                              struct moe_route route) {
    int place = route.slot < 0 ? -1 : place_of_expert(run, route.expert);
    run->table->links[index] =
        place < 0 ? NULL : part_at(run, place, window_row(run, source, route.slot));
    run->table->factors[index] = 1;
}

/* Gives the gradient of a choice's weight, or zero unless a member has the expert. */
COMM_INLINE float part_gradient(const struct moe_run *run, uint32_t choice, uint32_t source,
                                struct moe_route route) {
    int place = CALL->has_gradients ? place_of_expert(run, route.expert) : -1;
    if (place < 0) return 0;
    uint64_t row = window_row(run, source, slot_number(route.slot));
    return IN_WINDOW_AT(place, float, weights)[row * TOP_K + choice % TOP_K];
}

/* Sums tokens of `source` into records. `tokens` is NULL if the routes are in the link's order. */
COMM_INLINE void sum_into_records(const struct moe_run *run, char *records, struct span span,
                                  uint32_t source, const struct moe_route *routes,
                                  const int32_t *tokens, struct moe_job *job) {
    FOR_EACH_THREAD (run, i, span.count * TOP_K) {
        uint32_t row = span.first + i / TOP_K, token = tokens ? (uint32_t)tokens[row] : row;
        char *record = records + (uint64_t)(i / TOP_K) * combine_record_bytes(run);
        struct moe_route route = routes[token * TOP_K + i % TOP_K];
        link_to_part(run, i, source, route);
        if (CALL->has_gradients)
            record_gradients(run, record)[i % TOP_K] = part_gradient(run, i, source, route);
        if (i % TOP_K == 0) run->table->rows[i / TOP_K] = record;
    }
    set_move(job, MOVE_SUM, span.count, TOP_K, LAYOUT->row_bytes);
}

COMM_INLINE bool return_item(struct moe_run *run, uint32_t item, struct moe_job *job) {
    struct message_rows message;
    if (!open_message(run, item, combine_record_bytes(run), &message, job)) return false;
    if (message.records)
        sum_into_records(run, message.records, message.span, link_at(run, message.link)->peer,
                         forwarded_routes(run, message.link), NULL, job);
    return true;
}

COMM_INLINE uint32_t own_domain_rows(const struct moe_run *run) {
    return IN_HANDLE(int32_t, link_counts)[LAYOUT->own_domain];
}

COMM_INLINE void own_domain_item(const struct moe_run *run, const struct moe_stage *stage,
                                 uint32_t item, struct moe_job *job) {
    uint32_t link = LAYOUT->own_domain;
    struct span span = span_at(item, stage->rows_per_item, own_domain_rows(run));
    sum_into_records(run, record_at(run, link, combine_record_bytes(run), span.first), span,
                     run->launch->window.rank, IN_HANDLE(struct moe_route, routes),
                     IN_HANDLE(int32_t, link_tokens) + window_row(run, link, 0), job);
}

/* The same as link_to_part, for a domain's sum. Threads past the item's end pass no expert. */
COMM_INLINE bool link_to_sum(struct moe_run *run, uint32_t index, struct moe_route route,
                             float *gradient) {
    bool is_chosen = route.expert >= 0;
    uint32_t link =
        is_chosen ? peer_at(run, rank_of_expert(run, route.expert)).domain : LAYOUT->own_domain;
    uint32_t row = is_chosen ? slot_number(route.domain_slot) : 0;
    uint32_t rows = (int)link == LAYOUT->own_domain ? 0 : IN_HANDLE(int32_t, link_counts)[link];
    if (!await_row(run, link, rows, combine_record_bytes(run), row)) return false;
    char *record = record_at(run, link, combine_record_bytes(run), row);
    run->table->links[index] = is_chosen && route.domain_slot >= 0 ? record : NULL;
    run->table->factors[index] = 1;
    if (is_chosen && CALL->has_gradients) *gradient = record_gradients(run, record)[index % TOP_K];
    return true;
}

/* With a single domain, the members' parts go straight into the result. */
COMM_INLINE bool result_item(struct moe_run *run, const struct moe_stage *stage, uint32_t item,
                             struct moe_job *job) {
    struct span span = span_at(item, stage->rows_per_item, CALL->count);
    FOR_EACH_PASS (run->threads, i, span.count * TOP_K) {
        uint32_t choice = span.first * TOP_K + i;
        bool is_used = i < span.count * TOP_K;
        struct moe_route route = {-1, 0, 0, 0};
        if (is_used) route = IN_HANDLE(struct moe_route, routes)[choice];
        float gradient = 0;
        if (LAYOUT->domains == 1) {
            link_to_part(run, i, run->launch->window.rank, route);
            gradient = part_gradient(run, i, run->launch->window.rank, route);
        } else if (!link_to_sum(run, i, route, &gradient)) {
            return false;
        }
        if (is_used && CALL->has_gradients) CALL->token_weights[choice] = gradient;
        if (is_used && i % TOP_K == 0)
            run->table->rows[i / TOP_K] =
                CALL->tokens + (uint64_t)(choice / TOP_K) * LAYOUT->row_bytes;
    }
    set_move(job, MOVE_SUM, span.count, TOP_K, LAYOUT->row_bytes);
    return true;
}

/* ---- The stages ---- */

COMM_INLINE bool combine_open(struct moe_run *run, int index, struct moe_stage *stage) {
    bool returns = CALL->sends && LAYOUT->links > LAYOUT->domains;
    if (index == COMBINE_PARTS && CALL->sends) {
        if (!await_barrier(run)) return false;
        stage->items = 1;
        if (moe_has_parts_to_write(CALL))
            divide_received_rows(run, stage, IN_HANDLE(int32_t, received_counts));
        stage->closes = true;
    } else if (index == COMBINE_RETURN && returns) {
        if (!await_flags(run, run->step, run->signature)) return false;
        divide_messages(run, stage, combine_record_bytes(run));
    } else if (index == COMBINE_OWN_DOMAIN && CALL->receives) {
        if (!returns && !await_flags(run, run->step, run->signature)) return false;
        if (LAYOUT->domains > 1) divide_rows(run, stage, 1, own_domain_rows(run), TABLE_ROWS);
        stage->closes = true;
    } else if (index == COMBINE_DOMAINS && CALL->receives) {
        if (LAYOUT->domains > 1 && (!await_stage(run, COMBINE_OWN_DOMAIN) ||
                                    !await_headers(run, run->step, run->signature)))
            return false;
        divide_rows(run, stage, 1, CALL->count, TABLE_ROWS);
    }
    return true;
}

COMM_INLINE bool combine_item(struct moe_run *run, int index, const struct moe_stage *stage,
                              uint32_t item, struct moe_job *job) {
    switch (index) {
    case COMBINE_PARTS: parts_item(run, stage, item, job); break;
    case COMBINE_RETURN: return return_item(run, item, job);
    case COMBINE_OWN_DOMAIN: own_domain_item(run, stage, item, job); break;
    default: return result_item(run, stage, item, job);
    }
    return true;
}

COMM_INLINE void combine_close(const struct moe_run *run, int index) {
    if (index == COMBINE_PARTS) set_flags(run, run->step, run->signature);
}

#endif
