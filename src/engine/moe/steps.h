/* What a dispatch and a combine have in common: their memory, their messages, and how they take
 * turns. Shared with kernels.
 *
 * A step ends on a rank only after it has heard from all that write its memory or read it. The two
 * kinds alternate and use different memory, so none has to ask whether a peer is ready. Two calls
 * of one kind get a barrier between them, which is an empty step of the other kind. */
#ifndef COMM_ENGINE_MOE_STEPS_H
#define COMM_ENGINE_MOE_STEPS_H

#include "engine/moe/run.h"

enum {
    STAGE_BARRIER_SEND,
    STAGE_BARRIER_RECEIVE,
    FIRST_MOE_STAGE,

    SHORTEST_MESSAGE_BYTES = 32 << 10,
    LONGEST_MESSAGE_BYTES = 252 << 10, /* With its header, it fills one of the longest slots. */
    PIPELINED_MESSAGES = 8,
};

/* These need `run`. */
#define LAYOUT (&run->launch->layout)
#define CALL (&run->launch->call.moe)
#define NRANKS ((uint32_t)run->launch->window.nranks)
#define TOP_K ((uint32_t)LAYOUT->top_k)
#define IN_WINDOW_AT(place, Type, field) ((Type *)(window_at(run, place) + LAYOUT->window.field))
#define IN_WINDOW(Type, field) IN_WINDOW_AT(LAYOUT->own_place, Type, field)
#define IN_HANDLE(Type, field) ((Type *)(CALL->handle + LAYOUT->handle.field))

/* ---- Memory ---- */

COMM_INLINE char *window_at(const struct moe_run *run, int place) {
    return run->launch->window.base + place * run->launch->window.stride;
}

COMM_INLINE struct moe_state *state_of(const struct moe_run *run) {
    return (struct moe_state *)window_at(run, LAYOUT->own_place);
}

COMM_INLINE struct moe_link *link_at(const struct moe_run *run, uint32_t link) {
    return IN_WINDOW(struct moe_link, links) + link;
}

COMM_INLINE char *box_at(const struct moe_run *run, uint32_t link) {
    return IN_WINDOW(char, boxes) + link * LAYOUT->box_bytes;
}

COMM_INLINE char *record_at(const struct moe_run *run, uint32_t link, uint32_t record_bytes,
                            uint32_t row) {
    return box_at(run, link) + LAYOUT->header_bytes + (uint64_t)row * record_bytes;
}

/* The row of a window's arrays that holds a token from `source`. */
COMM_INLINE uint64_t window_row(const struct moe_run *run, uint32_t source, uint32_t slot) {
    return (uint64_t)source * LAYOUT->max_tokens + slot;
}

/* The routes of the tokens that have come over a link from a source. */
COMM_INLINE struct moe_route *forwarded_routes(const struct moe_run *run, uint32_t link) {
    return IN_HANDLE(struct moe_route, forwarded) +
           window_row(run, link - LAYOUT->domains, 0) * TOP_K;
}

/* ---- Routes ---- */

COMM_INLINE struct moe_peer peer_at(const struct moe_run *run, int rank) {
    struct moe_peer in_one_domain = {0, rank};
    return LAYOUT->domains == 1 ? in_one_domain : IN_WINDOW(struct moe_peer, peers)[rank];
}

COMM_INLINE int member_at(const struct moe_run *run, uint32_t member) {
    return LAYOUT->domains == 1 ? (int)member : IN_WINDOW(int32_t, members)[member];
}

COMM_INLINE int rank_of_expert(const struct moe_run *run, int expert) {
    return (int)moe_rank_of(LAYOUT, expert);
}

/* Gives the place of the rank that has the expert, or -1 unless that is in this rank's domain. */
COMM_INLINE int place_of_expert(const struct moe_run *run, int expert) {
    if (expert < 0) return -1;
    struct moe_peer peer = peer_at(run, rank_of_expert(run, expert));
    return peer.domain == LAYOUT->own_domain ? peer.place : -1;
}

COMM_INLINE uint32_t slot_number(int32_t slot) { return (uint32_t)(slot < 0 ? ~slot : slot); }

/* ---- Items ---- */

struct span {
    uint32_t first, count;
};

COMM_INLINE struct span span_at(uint32_t index, uint32_t length, uint32_t total) {
    uint32_t first = smaller(index * length, total);
    struct span span = {first, smaller(length, total - first)};
    return span;
}

COMM_INLINE uint32_t table_rows(const struct moe_run *run) {
    return smaller(TABLE_ROWS, TABLE_LINKS / TOP_K);
}

/* Divides `lists` of up to `rows` each among the blocks, so that all get equally many items. */
COMM_INLINE void divide_rows(const struct moe_run *run, struct moe_stage *stage, uint32_t lists,
                             uint32_t rows, uint32_t longest) {
    uint32_t share = larger(divide_up(lists * rows, run->blocks), 1);
    stage->rows_per_item = divide_up(share, divide_up(share, smaller(longest, table_rows(run))));
    stage->items = lists * larger(divide_up(rows, stage->rows_per_item), 1);
}

COMM_INLINE uint32_t largest_of(const int32_t *counts, uint32_t length) {
    uint32_t largest = 0;
    for (uint32_t i = 0; i < length; i++) largest = larger(largest, (uint32_t)counts[i]);
    return largest;
}

/* A stage over the received rows numbers them as if each source had sent as many as the most. */
COMM_INLINE void divide_received_rows(const struct moe_run *run, struct moe_stage *stage,
                                      const int32_t *counts) {
    stage->extent = largest_of(counts, NRANKS);
    divide_rows(run, stage, 1, NRANKS * stage->extent, TABLE_ROWS);
}

/* Gives the window's row for such a number, or -1 if the source has sent fewer. */
COMM_INLINE int64_t received_row(const struct moe_run *run, const struct moe_stage *stage,
                                 const int32_t *counts, uint32_t number) {
    uint32_t source = number / stage->extent, slot = number % stage->extent;
    return slot < (uint32_t)counts[source] ? (int64_t)window_row(run, source, slot) : -1;
}

COMM_INLINE void set_move(struct moe_job *job, enum row_move move, uint32_t rows, uint32_t width,
                          uint32_t row_bytes) {
    job->move = rows ? move : MOVE_NOTHING;
    job->rows = rows;
    job->width = width;
    job->row_bytes = row_bytes;
}

/* ---- Within a domain, a flag for each member says that its part of a step is done ---- */

COMM_INLINE uint64_t tag_of(uint64_t step, uint32_t signature) {
    return step << MOE_SIGNATURE_BITS | signature;
}

COMM_INLINE uint64_t *flag_at(const struct moe_run *run, int owner, int writer, uint64_t step) {
    uint32_t index = (uint32_t)step % 2 * LAYOUT->largest_domain + writer;
    return IN_WINDOW_AT(owner, uint64_t, flags) + (uint64_t)index * LAYOUT->flag_words;
}

/* Only a dispatch uses more than a flag's first word. */
COMM_INLINE uint32_t flag_words_of(const struct moe_run *run, uint32_t signature) {
    return moe_signature_kind(signature) == MOE_DISPATCH ? LAYOUT->flag_words : 1;
}

COMM_INLINE void set_flags(const struct moe_run *run, uint64_t step, uint32_t signature) {
    uint32_t words = flag_words_of(run, signature);
    FOR_EACH_THREAD (run, i, LAYOUT->members * words) {
        int place = peer_at(run, member_at(run, i / words)).place;
        comm_fence();
        comm_store_relaxed(flag_at(run, place, LAYOUT->own_place, step) + i % words,
                           tag_of(step, signature));
    }
}

COMM_INLINE bool is_mismatch(const struct moe_run *run, int peer, uint64_t mine, uint64_t theirs) {
    if (mine == theirs) return false;
    bool is_barrier = moe_signature_kind(mine) == MOE_NONE;
    moe_fault(run, MOE_MISMATCH, peer, is_barrier ? run->signature : mine, theirs,
              run->earlier_calls + 1);
    return true;
}

COMM_INLINE bool await_flags(struct moe_run *run, uint64_t step, uint32_t signature) {
    uint32_t words = flag_words_of(run, signature);
    FOR_EACH_PASS (run->threads, i, LAYOUT->members * words) {
        int peer = i / words < (uint32_t)LAYOUT->members ? member_at(run, i / words) : NO_PEER;
        const uint64_t *flag =
            peer == NO_PEER
                ? NULL
                : flag_at(run, LAYOUT->own_place, peer_at(run, peer).place, step) + i % words;
        if (!moe_await(run, flag, tag_of(step, 0),
                       peer == run->launch->window.rank ? NO_PEER : peer) ||
            comm_sync(run->threads, flag && is_mismatch(run, peer, tag_of(step, signature),
                                                        comm_load_relaxed(flag))))
            return false;
    }
    return true;
}

/* ---- Between domains, a box crosses in messages, each of which raises the link's signal ---- */

COMM_INLINE int signal_of(const struct moe_run *run, uint64_t step) {
    return LAYOUT->first_signal + (int)(step % 2);
}

/* In an odd step a rank sends to its forwarders, and in an even one to its sources. */
COMM_INLINE uint32_t sending_links(const struct moe_run *run, uint64_t step) {
    return (uint32_t)(step % 2 ? LAYOUT->domains - 1 : LAYOUT->links - LAYOUT->domains);
}

/* Each domain begins with the next, so that they do not all send to the same. */
COMM_INLINE uint32_t sending_link(const struct moe_run *run, uint64_t step, uint32_t index) {
    if (step % 2) return (LAYOUT->own_domain + 1 + index) % LAYOUT->domains;
    return LAYOUT->domains + (run->launch->window.rank + index) % sending_links(run, step);
}

COMM_INLINE uint32_t receiving_links(const struct moe_run *run, uint64_t step) {
    return sending_links(run, step + 1);
}

COMM_INLINE uint32_t receiving_link(const struct moe_run *run, uint64_t step, uint32_t index) {
    return sending_link(run, step + 1, index);
}

COMM_INLINE uint32_t rows_per_message(const struct moe_run *run, uint32_t rows,
                                      uint32_t record_bytes) {
    uint32_t wanted = larger(divide_up(rows, PIPELINED_MESSAGES),
                             divide_up(SHORTEST_MESSAGE_BYTES, record_bytes));
    uint32_t most = smaller(LONGEST_MESSAGE_BYTES / record_bytes, table_rows(run));
    return larger(smaller(wanted, most), 1);
}

COMM_INLINE uint32_t message_count(const struct moe_run *run, uint32_t rows,
                                   uint32_t record_bytes) {
    return larger(divide_up(rows, rows_per_message(run, rows, record_bytes)), 1);
}

/* A stage that sends has an item for each message. The links take turns. */
COMM_INLINE void divide_messages(const struct moe_run *run, struct moe_stage *stage,
                                 uint32_t record_bytes) {
    uint32_t links = sending_links(run, run->step), most = 0;
    for (uint32_t i = 0; i < links; i++) {
        uint32_t rows = IN_HANDLE(int32_t, link_counts)[sending_link(run, run->step, i)];
        most = larger(most, message_count(run, rows, record_bytes));
    }
    stage->items = links * most;
    stage->fills_fifos = most > COMM_FIFO_SLOTS;
}

COMM_INLINE void set_put(const struct moe_run *run, struct moe_job *job, uint64_t step,
                         uint32_t link, const char *source, uint64_t offset, uint64_t bytes) {
    const struct moe_link *to = link_at(run, link);
    job->peer = to->peer;
    job->source = source;
    job->message.window = run->launch->window.id;
    job->message.offset = LAYOUT->window.boxes + to->remote_box * LAYOUT->box_bytes + offset;
    job->message.bytes = bytes;
    job->message.signal = (uint64_t)signal_of(run, step) + 1;
}

/* Rows of a link, whose records are written from `records` on. In the first message of a step, the
 * header lies before them. */
struct message_rows {
    uint32_t link;
    struct span span;
    char *records; /* It is NULL if the link has fewer messages than the item's number. */
};

/* Finds the item's rows, and sets its put. */
COMM_INLINE bool open_message(struct moe_run *run, uint32_t item, uint32_t record_bytes,
                              struct message_rows *message, struct moe_job *job) {
    uint32_t links = sending_links(run, run->step), number = item / links;
    uint32_t link = message->link = sending_link(run, run->step, item % links);
    uint32_t rows = IN_HANDLE(int32_t, link_counts)[link];
    struct span span = message->span =
        span_at(number, rows_per_message(run, rows, record_bytes), rows);
    message->records = NULL;
    if (number > 0 && span.count == 0) return true;
    uint32_t header_bytes = number ? 0 : LAYOUT->header_bytes;
    char *start = record_at(run, link, record_bytes, span.first) - header_bytes;
    set_put(run, job, run->step, link, start, start - box_at(run, link),
            header_bytes + (uint64_t)span.count * record_bytes);
    job->turn = &link_at(run, link)->turn;
    job->number = number;
    start = moe_open_put(run, job, start);
    if (!start) return false;
    message->records = start + header_bytes;
    if (number == 0 && run->threads.index == 0) {
        ((struct moe_header *)start)->tag = tag_of(run->step, run->signature);
        ((struct moe_header *)start)->count = (int32_t)rows;
    }
    return true;
}

/* Waits for the first message on every link that the step arrives on. */
COMM_INLINE bool await_headers(struct moe_run *run, uint64_t step, uint32_t signature) {
    uint32_t links = receiving_links(run, step);
    FOR_EACH_PASS (run->threads, i, links) {
        uint32_t link = i < links ? receiving_link(run, step, i) : 0;
        int peer = i < links ? link_at(run, link)->peer : NO_PEER;
        const struct moe_header *header = (const struct moe_header *)box_at(run, link);
        if (!await_signals(run, peer, signal_of(run, step), 1) ||
            comm_sync(run->threads,
                      i < links && is_mismatch(run, peer, tag_of(step, signature), header->tag)))
            return false;
    }
    return true;
}

/* Each thread waits for a row of its link, which has `rows`. With none it waits for nothing. */
COMM_INLINE bool await_row(struct moe_run *run, uint32_t link, uint32_t rows, uint32_t record_bytes,
                           uint32_t row) {
    return await_signals(run, rows ? link_at(run, link)->peer : NO_PEER, signal_of(run, run->step),
                         row / rows_per_message(run, rows, record_bytes) + 1);
}

/* ---- The barrier ---- */

COMM_INLINE void barrier_open(const struct moe_run *run, int index, struct moe_stage *stage) {
    if (!run->needs_barrier) return;
    stage->items = 1 + (index == STAGE_BARRIER_SEND ? sending_links(run, run->step - 1) : 0);
    stage->closes = index == STAGE_BARRIER_RECEIVE;
}

COMM_INLINE bool barrier_item(struct moe_run *run, int index, uint32_t item, struct moe_job *job) {
    uint64_t step = run->step - 1;
    if (index == STAGE_BARRIER_SEND) {
        if (item == 0) set_flags(run, step, 0);
        if (item > 0)
            set_put(run, job, step, sending_link(run, step, item - 1),
                    (const char *)&state_of(run)->barrier, 0, sizeof(struct moe_header));
        return true;
    }
    if (!await_flags(run, step, 0) || !await_headers(run, step, 0)) return false;
    FOR_EACH_THREAD (run, i, receiving_links(run, step))
        ++*awaited_word(run, link_at(run, receiving_link(run, step, i))->peer,
                        signal_of(run, step));
    return true;
}

COMM_INLINE bool await_barrier(struct moe_run *run) {
    return !run->needs_barrier || await_stage(run, STAGE_BARRIER_RECEIVE);
}

/* ---- The start and the end of a launch ---- */

COMM_INLINE bool moe_refuse(const struct moe_run *run, enum moe_fault what, uint64_t first,
                            uint64_t second) {
    if (run->threads.index == 0) moe_fault(run, what, 0, first, second, 0);
    return false;
}

COMM_INLINE bool moe_begin(struct moe_run *run) {
    int kind = run->launch->call.kind;
    bool is_dispatch = kind == MOE_DISPATCH, fills_handle = CALL->routes && CALL->sends;
    const struct moe_state state = *state_of(run);
    struct moe_handle handle = {LAYOUT->owner, 0, CALL->count};
    if (!fills_handle) handle = *(const struct moe_handle *)CALL->handle;
    run->needs_barrier = state.steps % 2 == is_dispatch;
    run->step = state.steps + 1 + run->needs_barrier;
    run->earlier_calls = state.calls;
    run->signature =
        moe_signature(kind, CALL->float8, is_dispatch ? !CALL->routes : CALL->has_gradients,
                      CALL->routes ? 0 : handle.step);
    if (handle.owner != LAYOUT->owner) return moe_refuse(run, MOE_BAD_HANDLE, 0, 0);
    if (state.sent != (CALL->sends ? 0 : run->signature) ||
        (CALL->routes && !CALL->sends && handle.step != run->step))
        return moe_refuse(run, MOE_BAD_PHASE, state.sent != 0, 0);
    return handle.tokens == CALL->count ||
           moe_refuse(run, MOE_OTHER_TOKENS, CALL->count, handle.tokens);
}

/* One thread calls this once all blocks have begun. It also prepares the header of a barrier that
 * may follow. */
COMM_INLINE void advance_state(const struct moe_run *run) {
    struct moe_state *state = state_of(run);
    state->steps = run->step - !CALL->receives;
    state->calls = run->earlier_calls + CALL->receives;
    state->sent = CALL->receives ? 0 : run->signature;
    state->barrier.tag = tag_of(run->step + 1, 0);
}

/* The last block calls this. */
COMM_INLINE void moe_end(const struct moe_run *run, uint32_t record_bytes) {
    FOR_EACH_THREAD (run, i, sending_links(run, run->step))
        link_at(run, sending_link(run, run->step, i))->turn = 0;
    FOR_EACH_THREAD (run, i, CALL->receives ? receiving_links(run, run->step) : 0) {
        uint32_t link = receiving_link(run, run->step, i);
        *awaited_word(run, link_at(run, link)->peer, signal_of(run, run->step)) +=
            message_count(run, IN_HANDLE(int32_t, link_counts)[link], record_bytes);
    }
    if (run->threads.index == 0) advance_state(run);
}

#endif
