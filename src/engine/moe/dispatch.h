/* The stages of a dispatch. A token is stored straight into the windows of its source's domain. It
 * crosses to each other domain once, and the forwarder there does the same. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_DISPATCH_H
#define COMM_ENGINE_MOE_DISPATCH_H

#include "engine/moe/routing.h"

enum {
    DISPATCH_ROUTE = FIRST_MOE_STAGE,
    DISPATCH_SEND,     /* to the forwarders */
    DISPATCH_SPREAD,   /* the own tokens, over the own domain; the send phase ends here */
    DISPATCH_FORWARD,  /* the sources' tokens, over the own domain */
    DISPATCH_SORT,     /* by expert */
    DISPATCH_COLLECT,  /* from the window to the caller's rows */
    DISPATCH_DESCRIBE, /* the counts, and whatever else the rows do not cover */
    DISPATCH_STAGES,

    CHOICES_PER_ITEM = 8192,
};

/* A record in a box is a row, its scales, and its routes unless the handle has those. */
COMM_INLINE uint32_t record_routes_offset(const struct moe_run *run) {
    return moe_sent_row_bytes(LAYOUT, CALL) + divide_up(moe_scale_count(LAYOUT, CALL), 4) * 16;
}

COMM_INLINE uint32_t dispatch_record_bytes(const struct moe_run *run) {
    return record_routes_offset(run) +
           (CALL->routes ? TOP_K * (uint32_t)sizeof(struct moe_route) : 0);
}

/* By expert, a combine's parts take the place of the rows, each where its own row was. */
COMM_INLINE char *delivered_row(const struct moe_run *run, int place, uint64_t row) {
    return IN_WINDOW_AT(place, char, rows) +
           row * (LAYOUT->by_expert ? LAYOUT->row_bytes : moe_sent_row_bytes(LAYOUT, CALL));
}

COMM_INLINE float *delivered_scales(const struct moe_run *run, int place, uint64_t row) {
    return IN_WINDOW_AT(place, float, scales) + row * moe_scale_count(LAYOUT, CALL);
}

COMM_INLINE void set_copy(const struct moe_run *run, struct moe_job *job, uint32_t rows,
                          uint32_t width) {
    set_move(job, MOVE_COPY, rows, width, moe_sent_row_bytes(LAYOUT, CALL));
    job->scale_count = moe_scale_count(LAYOUT, CALL);
}

/* ---- From the caller's tokens ---- */

COMM_INLINE bool quantises(const struct moe_run *run) {
    return CALL->float8 && !CALL->token_scales;
}

COMM_INLINE void take_token(const struct moe_run *run, uint32_t row, uint64_t token) {
    bool has_scales = CALL->token_scales;
    run->table->rows[row] =
        CALL->tokens + token * (has_scales ? (uint32_t)LAYOUT->hidden : LAYOUT->row_bytes);
    if (has_scales)
        run->table->row_scales[row] = CALL->token_scales + token * moe_scale_count(LAYOUT, CALL);
}

COMM_INLINE void set_token_move(const struct moe_run *run, struct moe_job *job, uint32_t rows,
                                uint32_t width) {
    if (quantises(run))
        set_move(job, MOVE_QUANTISE, rows, width, LAYOUT->row_bytes);
    else
        set_copy(run, job, rows, width);
}

COMM_INLINE int32_t *counts_after(char *header) {
    return (int32_t *)(header + sizeof(struct moe_header));
}

COMM_INLINE bool send_item(struct moe_run *run, uint32_t item, struct moe_job *job) {
    uint32_t record_bytes = dispatch_record_bytes(run);
    struct message_rows message;
    if (!open_message(run, item, record_bytes, &message, job)) return false;
    if (!message.records) return true;
    uint32_t link = message.link;
    struct span span = message.span;
    FOR_EACH_THREAD (run, rank, job->number == 0 ? NRANKS : 0) {
        int32_t *counts = counts_after(message.records - LAYOUT->header_bytes);
        struct moe_peer peer = peer_at(run, (int)rank);
        if (peer.domain == (int)link) counts[peer.place] = IN_HANDLE(int32_t, sent_counts)[rank];
    }
    FOR_EACH_THREAD (run, i, span.count * TOP_K) {
        uint32_t row = i / TOP_K, k = i % TOP_K;
        uint32_t token = IN_HANDLE(int32_t, link_tokens)[window_row(run, link, span.first + row)];
        char *record = message.records + (uint64_t)row * record_bytes;
        if (CALL->routes)
            ((struct moe_route *)(record + record_routes_offset(run)))[k] =
                IN_HANDLE(struct moe_route, routes)[token * TOP_K + k];
        if (k > 0) continue;
        take_token(run, row, token);
        run->table->links[row] = record;
        run->table->link_scales[row] = (float *)(record + LAYOUT->hidden);
    }
    set_token_move(run, job, span.count, 1);
    return true;
}

/* ---- Over the domain ---- */

/* Links each of `rows` tokens to the members that have its experts, and tells those its choices. */
COMM_INLINE void link_to_members(const struct moe_run *run, uint32_t source,
                                 const struct moe_route *routes, uint32_t rows) {
    FOR_EACH_THREAD (run, i, rows * TOP_K) {
        struct moe_route route = routes[i];
        int place = place_of_expert(run, route.expert);
        run->table->links[i] = NULL;
        if (place < 0 || route.slot < 0) continue;
        uint64_t row = window_row(run, source, route.slot);
        run->table->links[i] = delivered_row(run, place, row);
        run->table->link_scales[i] = delivered_scales(run, place, row);
        if (LAYOUT->may_pull) IN_WINDOW_AT(place, int32_t, origins)[row] = -1;
    }
    FOR_EACH_THREAD (run, i, CALL->routes ? rows * TOP_K * TOP_K : 0) {
        uint32_t k = i % TOP_K;
        struct moe_route route = routes[i / TOP_K], choice = routes[i / TOP_K / TOP_K * TOP_K + k];
        int place = place_of_expert(run, route.expert);
        if (place < 0 || route.slot < 0) continue;
        int local = choice.expert - rank_of_expert(run, route.expert) * LAYOUT->local_experts;
        bool is_there = choice.expert >= 0 && local >= 0 && local < LAYOUT->local_experts;
        uint64_t at = window_row(run, source, route.slot) * TOP_K + k;
        IN_WINDOW_AT(place, int32_t, experts)[at] = is_there ? local : -1;
        IN_WINDOW_AT(place, float, weights)[at] = is_there ? choice.weight : 0;
    }
}

COMM_INLINE void spread_item(const struct moe_run *run, const struct moe_stage *stage,
                             uint32_t item, struct moe_job *job) {
    int source = run->launch->window.rank;
    FOR_EACH_THREAD (run, member, item == 0 ? LAYOUT->members : 0) {
        int rank = member_at(run, member);
        IN_WINDOW_AT(peer_at(run, rank).place, int32_t, counts)
        [source] = IN_HANDLE(int32_t, sent_counts)[rank];
    }
    struct span span = span_at(item, stage->rows_per_item, CALL->count);
    FOR_EACH_THREAD (run, row, span.count) take_token(run, row, span.first + row);
    link_to_members(run, source, IN_HANDLE(struct moe_route, routes) + (uint64_t)span.first * TOP_K,
                    span.count);
    set_token_move(run, job, span.count, TOP_K);
}

COMM_INLINE uint32_t rows_in_box(const struct moe_run *run, uint32_t link) {
    return (uint32_t)((const struct moe_header *)box_at(run, link))->count;
}

/* Its items are no longer than a message, since the rows arrive in order. */
COMM_INLINE bool forward_open(struct moe_run *run, struct moe_stage *stage) {
    if (!await_headers(run, run->step, run->signature)) return false;
    uint32_t links = receiving_links(run, run->step), most = 0;
    for (uint32_t i = 0; i < links; i++) most = larger(most, rows_in_box(run, LAYOUT->domains + i));
    divide_rows(run, stage, links, most, rows_per_message(run, most, dispatch_record_bytes(run)));
    stage->closes = true;
    return true;
}

COMM_INLINE bool forward_item(struct moe_run *run, const struct moe_stage *stage, uint32_t item,
                              struct moe_job *job) {
    uint32_t links = receiving_links(run, run->step), link = LAYOUT->domains + item % links;
    uint32_t rows = rows_in_box(run, link), record_bytes = dispatch_record_bytes(run);
    int source = link_at(run, link)->peer;
    struct span span = span_at(item / links, stage->rows_per_item, rows);
    if (span.count && !await_row(run, link, run->threads.index == 0 ? rows : 0, record_bytes,
                                 span.first + span.count - 1))
        return false;
    const int32_t *counts = counts_after(box_at(run, link));
    FOR_EACH_THREAD (run, member, item < links ? LAYOUT->members : 0) {
        int place = peer_at(run, member_at(run, member)).place;
        IN_WINDOW_AT(place, int32_t, counts)[source] = counts[place];
        if (member == 0 && CALL->routes) IN_HANDLE(int32_t, link_counts)[link] = (int32_t)rows;
    }
    struct moe_route *routes = forwarded_routes(run, link) + (uint64_t)span.first * TOP_K;
    FOR_EACH_THREAD (run, i, span.count * TOP_K) {
        char *record = record_at(run, link, record_bytes, span.first + i / TOP_K);
        if (CALL->routes)
            routes[i] = ((const struct moe_route *)(record + record_routes_offset(run)))[i % TOP_K];
        if (i % TOP_K > 0) continue;
        run->table->rows[i / TOP_K] = record;
        run->table->row_scales[i / TOP_K] = (const float *)(record + LAYOUT->hidden);
    }
    comm_sync(run->threads, false);
    link_to_members(run, source, routes, span.count);
    set_copy(run, job, span.count, TOP_K);
    return true;
}

/* ---- To the caller's rows ---- */

COMM_INLINE void describe_choice(const struct moe_run *run, uint32_t index, int expert,
                                 float weight) {
    if (CALL->row_experts) CALL->row_experts[index] = expert;
    if (CALL->row_weights) CALL->row_weights[index] = weight;
}

/* A choice's target is its row among the caller's, or -1 if the expert is another rank's. */
COMM_INLINE int32_t settle_expert_target(const struct moe_run *run, uint64_t choice) {
    int32_t *target = IN_HANDLE(int32_t, targets) + choice;
    if (!CALL->routes) return *target;
    int expert = IN_WINDOW(int32_t, experts)[choice];
    int32_t row = expert < 0 ? -1 : *target + IN_HANDLE(int32_t, expert_starts)[expert];
    if (row >= 0) describe_choice(run, row, expert, IN_WINDOW(float, weights)[choice]);
    return *target = row;
}

COMM_INLINE void link_to_target(const struct moe_run *run, uint32_t index, int64_t target) {
    run->table->links[index] =
        target < 0 ? NULL : CALL->rows + target * moe_sent_row_bytes(LAYOUT, CALL);
    if (target >= 0 && CALL->float8)
        run->table->link_scales[index] = CALL->row_scales + target * moe_scale_count(LAYOUT, CALL);
}

COMM_INLINE void take_delivered(const struct moe_run *run, uint32_t index, int place, int64_t row) {
    run->table->rows[index] = row < 0 ? NULL : delivered_row(run, place, row);
    if (row >= 0) run->table->row_scales[index] = delivered_scales(run, place, row);
}

COMM_INLINE void collect_item(const struct moe_run *run, const struct moe_stage *stage,
                              uint32_t item, struct moe_job *job) {
    struct span span = span_at(item, stage->rows_per_item, NRANKS * stage->extent);
    uint32_t width = LAYOUT->by_expert ? TOP_K : 1;
    FOR_EACH_THREAD (run, i, span.count * width) {
        int64_t row = received_row(run, stage, IN_WINDOW(int32_t, counts), span.first + i / width);
        link_to_target(run, i,
                       row >= 0 && LAYOUT->by_expert
                           ? settle_expert_target(run, row * TOP_K + i % width)
                           : row);
        if (i % width == 0) take_delivered(run, i / width, LAYOUT->own_place, row);
    }
    set_copy(run, job, span.count, width);
    if (CALL->rows_are_in_window) job->row_bytes = 0;
}

COMM_INLINE uint32_t end_of_expert(const struct moe_run *run, uint32_t expert) {
    return IN_HANDLE(int32_t, expert_starts)[expert] + IN_HANDLE(int32_t, expert_counts)[expert];
}

/* Zeroes the rows from `first`, which follows an expert's last, to the next expert's first. */
COMM_INLINE void pad_expert(const struct moe_run *run, uint64_t first) {
    uint32_t alignment = LAYOUT->alignment, scales = moe_scale_count(LAYOUT, CALL);
    uint32_t rows = (alignment - (uint32_t)first % alignment) % alignment;
    uint32_t words = moe_sent_row_bytes(LAYOUT, CALL) / sizeof(uint64_t);
    FOR_EACH_THREAD (run, i, rows * words) ((uint64_t *)CALL->rows)[first * words + i] = 0;
    FOR_EACH_THREAD (run, i, rows * scales) CALL->row_scales[first * scales + i] = 0;
    FOR_EACH_THREAD (run, i, rows) describe_choice(run, (uint32_t)first + i, -1, 0);
}

COMM_INLINE uint32_t padding_items(const struct moe_run *run) {
    return LAYOUT->alignment > 1 ? LAYOUT->local_experts : 0;
}

COMM_INLINE void describe_count(const struct moe_run *run, uint32_t source, int32_t count) {
    IN_HANDLE(int32_t, received_counts)[source] = count;
    if (CALL->row_counts && !LAYOUT->by_expert) CALL->row_counts[source] = count;
}

COMM_INLINE void describe_counts(const struct moe_run *run) {
    FOR_EACH_THREAD (run, source, NRANKS)
        describe_count(run, source, IN_WINDOW(int32_t, counts)[source]);
}

/* Describes the same span of each source's choices. No load depends on another. */
COMM_INLINE void describe_by_rank(const struct moe_run *run, struct span span) {
    enum { IN_FLIGHT = 8 };
    uint32_t teams = smaller(NRANKS, run->threads.count), stride = run->threads.count / teams;
    uint32_t team = run->threads.index / stride, end = span.first + span.count;
    for (uint32_t source = team; team < teams && source < NRANKS; source += teams) {
        uint32_t used = IN_WINDOW(int32_t, counts)[source] * TOP_K;
        uint32_t start = source * LAYOUT->max_tokens * TOP_K;
        for (uint32_t first = span.first + run->threads.index % stride; first < end;
             first += IN_FLIGHT * stride) {
            int32_t experts[IN_FLIGHT];
            float weights[IN_FLIGHT];
            for (uint32_t i = 0; i < IN_FLIGHT; i++) {
                uint32_t choice = start + smaller(first + i * stride, end - 1);
                experts[i] = IN_WINDOW(int32_t, experts)[choice];
                weights[i] = IN_WINDOW(float, weights)[choice];
            }
            for (uint32_t i = 0, choice = first; i < IN_FLIGHT && choice < end;
                 i++, choice += stride)
                describe_choice(run, start + choice, choice < used ? experts[i] : -1,
                                choice < used ? weights[i] : 0);
        }
    }
}

/* By rank, an item takes this many choices from each source. */
COMM_INLINE uint32_t described_per_item(const struct moe_run *run) {
    return divide_up(CHOICES_PER_ITEM, LAYOUT->by_expert ? 1 : NRANKS);
}

COMM_INLINE uint32_t described_in_all(const struct moe_run *run) {
    return LAYOUT->by_expert ? LAYOUT->max_rows : LAYOUT->max_tokens * TOP_K;
}

COMM_INLINE void describe_item(const struct moe_run *run, uint32_t item) {
    if (item < padding_items(run)) {
        pad_expert(run, end_of_expert(run, item));
        return;
    }
    struct span span =
        span_at(item - padding_items(run), described_per_item(run), described_in_all(run));
    if (span.first == 0) describe_counts(run);
    if (!LAYOUT->by_expert) {
        describe_by_rank(run, span);
        return;
    }
    uint32_t used = IN_HANDLE(int32_t, expert_starts)[LAYOUT->local_experts];
    FOR_EACH_THREAD (run, i, span.count)
        if (span.first + i >= used) describe_choice(run, span.first + i, -1, 0);
}

/* ---- The stages ---- */

COMM_INLINE bool dispatch_open_sending(struct moe_run *run, int index, struct moe_stage *stage) {
    if (index == DISPATCH_ROUTE) {
        stage->items = CALL->routes ? items_for_keys(run, destination_count(run), CALL->count) : 0;
        stage->closes = true;
    } else if (index == DISPATCH_SEND) {
        if (!await_barrier(run) || (CALL->routes && !await_stage(run, DISPATCH_ROUTE)))
            return false;
        divide_messages(run, stage, dispatch_record_bytes(run));
    } else {
        divide_rows(run, stage, 1, CALL->count, TABLE_ROWS);
        stage->closes = true;
    }
    return true;
}

COMM_INLINE bool dispatch_open_receiving(struct moe_run *run, int index, struct moe_stage *stage) {
    bool sorts = LAYOUT->by_expert && CALL->routes && !CALL->is_permuted_apart;
    if (index == DISPATCH_FORWARD)
        return LAYOUT->links == LAYOUT->domains || forward_open(run, stage);
    if (index == DISPATCH_SORT) {
        if (!await_flags(run, run->step, run->signature)) return false;
        if (!sorts) return true;
        stage->extent = largest_of(IN_WINDOW(int32_t, counts), NRANKS);
        stage->items = items_for_keys(run, LAYOUT->local_experts, NRANKS * stage->extent);
        stage->closes = true;
    } else if (CALL->is_permuted_apart) {
        return true;
    } else if (index == DISPATCH_COLLECT) {
        if (sorts && !await_stage(run, DISPATCH_SORT)) return false;
        if (!CALL->rows_are_in_window || CALL->float8)
            divide_received_rows(run, stage, IN_WINDOW(int32_t, counts));
    } else {
        stage->items = padding_items(run);
        if (CALL->routes) stage->items += divide_up(described_in_all(run), described_per_item(run));
    }
    return true;
}

COMM_INLINE bool dispatch_open(struct moe_run *run, int index, struct moe_stage *stage) {
    if (index <= DISPATCH_SPREAD) return !CALL->sends || dispatch_open_sending(run, index, stage);
    return !CALL->receives || dispatch_open_receiving(run, index, stage);
}

COMM_INLINE bool dispatch_item(struct moe_run *run, int index, const struct moe_stage *stage,
                               uint32_t item, struct moe_job *job) {
    switch (index) {
    case DISPATCH_ROUTE: return route_item(run, stage, item);
    case DISPATCH_SEND: return send_item(run, item, job);
    case DISPATCH_SPREAD: spread_item(run, stage, item, job); break;
    case DISPATCH_FORWARD: return forward_item(run, stage, item, job);
    case DISPATCH_SORT: sort_item(run, stage, item); break;
    case DISPATCH_COLLECT: collect_item(run, stage, item, job); break;
    default: describe_item(run, item);
    }
    return true;
}

/* A rank sets its flags once it has stored all that it has to, for itself and for its sources. */
COMM_INLINE bool dispatch_close(struct moe_run *run, int index) {
    if (index == DISPATCH_SORT) return sort_close(run);
    if (index == DISPATCH_FORWARD && CALL->sends && !await_stage(run, DISPATCH_SPREAD))
        return false;
    if (index == (LAYOUT->links > LAYOUT->domains ? DISPATCH_FORWARD : DISPATCH_SPREAD))
        set_flags(run, run->step, run->signature);
    return true;
}

#endif
