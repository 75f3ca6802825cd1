#include "api/overlap.h"
#include "base/log.h"
#include "base/system.h"
#include "engine/engine.h"
#include <stdatomic.h>

comm_result_t overlap_check_call(const char *send, uint64_t send_bytes, const char *recv,
                                 uint64_t recv_bytes, int rank) {
    uintptr_t from = (uintptr_t)send, to = (uintptr_t)recv;
    if (!send_bytes || !recv_bytes || from >= to + recv_bytes || to >= from + send_bytes)
        return COMM_SUCCESS;
    int64_t in_place = send_bytes == recv_bytes  ? 0
                       : send_bytes < recv_bytes ? (int64_t)send_bytes * rank
                                                 : -(int64_t)recv_bytes * rank;
    if ((int64_t)(from - to) == in_place) return COMM_SUCCESS;
    return error_set(
        COMM_ERROR_ARGUMENT,
        "the send buffer (%llu bytes at %p) overlaps the receive buffer (%llu bytes at "
        "%p). Keep them apart, or for a call in place pass %p as the send buffer.",
        (unsigned long long)send_bytes, (const void *)send, (unsigned long long)recv_bytes,
        (const void *)recv, (void *)(to + in_place));
}

/* What one call reads or writes. */
struct span {
    uintptr_t start, end;
    bool writes;
    int order;    /* of the call */
    int transfer; /* its index in the list, or -1 for a collective */
    int turn;     /* how many earlier transfers of the list have its peer and direction */
};

struct survey {
    const struct task_list *list;
    struct task *transfers;
    struct span *spans;
    int count;
    bool has_many; /* more transfers than are sure to progress together */
    struct span clash[2];
};

/* Which buffers of its transfers a survey takes in. */
enum { SENT = 1, RECEIVED = 2 };

static void add_span(struct survey *survey, const void *buffer, uint64_t bytes, struct span span) {
    span.start = (uintptr_t)buffer;
    span.end = span.start + bytes;
    if (buffer && bytes) survey->spans[survey->count++] = span;
}

static void list_spans(struct survey *survey, int sides) {
    const struct task_list *list = survey->list;
    int rank = list->engine->view.rank, turns[2] = {0, 0}, totals[2] = {0, 0};
    for (const struct task *task = list->collectives;
         task < list->collectives + list->collective_count; task++) {
        const struct work *work = &task->work;
        add_span(survey, work->input, work_input_bytes(work, rank),
                 (struct span){.order = task->order, .transfer = -1});
        add_span(survey, work->output, work_output_bytes(work, rank),
                 (struct span){.writes = true, .order = task->order, .transfer = -1});
    }
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        if (i > 0 && list->transfers[i - 1].transfer.peer != transfer->peer)
            turns[0] = turns[1] = 0;
        struct span span = {
            .order = list->transfers[i].order, .transfer = i, .turn = turns[transfer->sending]++};
        survey->has_many |= ++totals[transfer->sending] > MAX_TRANSFERS;
        if (transfer->input == transfer->output) continue; /* a copy onto itself is no access */
        if (sides & SENT) add_span(survey, transfer->input, transfer->bytes, span);
        span.writes = true;
        if (sides & RECEIVED) add_span(survey, transfer->output, transfer->bytes, span);
    }
}

static int compare_spans(const void *left, const void *right) {
    const struct span *a = left, *b = right;
    if (a->start != b->start) return a->start < b->start ? -1 : 1;
    if (a->end != b->end) return a->end < b->end ? -1 : 1;
    return a->order != b->order ? a->order - b->order : a->writes - b->writes;
}

static bool note_clash(struct survey *survey, const struct span *a, const struct span *b) {
    survey->clash[0] = *a;
    survey->clash[1] = *b;
    return true;
}

static comm_result_t refuse(const struct survey *survey) {
    const struct span *a = &survey->clash[0], *b = &survey->clash[1];
    return error_set(COMM_ERROR_ARGUMENT,
                     "two calls of the group would run at once on buffers that overlap: one %s %zu "
                     "bytes at %p, and the other %s %zu bytes at %p. Put them in separate groups.",
                     a->writes ? "writes" : "reads", (size_t)(a->end - a->start), (void *)a->start,
                     b->writes ? "writes" : "reads", (size_t)(b->end - b->start), (void *)b->start);
}

static int peer_of(const struct survey *survey, const struct span *span) {
    return survey->transfers[span->transfer].transfer.peer;
}

/* Whether an engine can hold `later` back, piece by piece, behind `earlier`. */
static bool can_follow(const struct survey *survey, const struct span *earlier,
                       const struct span *later) {
    int rank = survey->list->engine->view.rank;
    if (earlier->writes == later->writes || peer_of(survey, earlier) == rank ||
        peer_of(survey, later) == rank)
        return false;
    return !survey->has_many ||
           (peer_of(survey, earlier) == peer_of(survey, later) && earlier->turn <= later->turn);
}

/* For spans that are one and the same buffer, in the order of their calls. Receives from one peer
 * keep their order by themselves. A send and then a receive replace the buffer's contents. */
static bool one_buffer_clashes(struct survey *survey, const struct span *spans, int count) {
    int writers = 0, transfers = 0;
    for (int i = 0; i < count; i++) {
        writers += spans[i].writes;
        transfers += spans[i].transfer >= 0;
    }
    for (int i = 1; i < count && writers > 0 && transfers > 0; i++) {
        const struct span *earlier = &spans[i - 1], *later = &spans[i];
        if (transfers < count) return note_clash(survey, earlier, later);
        if (writers == count && peer_of(survey, earlier) == peer_of(survey, later)) continue;
        if (spans->writes || !can_follow(survey, earlier, later))
            return note_clash(survey, earlier, later);
        survey->transfers[later->transfer].transfer.after = earlier->transfer;
    }
    return false;
}

static bool finds_clash(struct survey *survey, int sides) {
    survey->count = 0;
    list_spans(survey, sides);
    qsort(survey->spans, survey->count, sizeof *survey->spans, compare_spans);
    /* Of the spans so far, those that reach furthest: of collectives and transfers, read and
     * written. */
    const struct span *furthest[2][2] = {0}, *end = survey->spans + survey->count;
    for (const struct span *first = survey->spans, *next = first; first < end; first = next) {
        for (; next < end && next->start == first->start && next->end == first->end; next++)
            for (int sort = 0; sort < 4; sort++) {
                const struct span *other = furthest[sort / 2][sort % 2];
                if (other && other->end > next->start && (other->writes || next->writes) &&
                    (other->transfer >= 0 || next->transfer >= 0))
                    return note_clash(survey, other, next);
            }
        if (one_buffer_clashes(survey, first, (int)(next - first))) return true;
        for (const struct span *span = first; span < next; span++) {
            const struct span **place = &furthest[span->transfer >= 0][span->writes];
            if (!*place || (*place)->end < span->end) *place = span;
        }
    }
    return false;
}

static comm_result_t copy_sends(const struct task_list *list, struct task *transfers) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&has_warned))
        log_warn(list->engine->view.rank,
                 "a group receives into memory that it also sends. Such groups send what the "
                 "memory held before them, from a copy; buffers that are apart save its time.");
    for (struct task *task = transfers; task < transfers + list->transfer_count; task++) {
        struct transfer *transfer = &task->transfer;
        transfer->after = -1;
        if (!transfer->input || transfer->input == transfer->output) continue;
        COMM_TRY(
            engine_copy(list->engine, &task->copy, transfer->input, transfer->bytes, task->stream));
        transfer->input = task->copy;
    }
    return COMM_SUCCESS;
}

comm_result_t overlap_settle_list(const struct task_list *list, struct task *transfers,
                                  bool may_copy) {
    if (list->transfer_count == 0 || list->call_count == 1) return COMM_SUCCESS;
    struct survey survey = {.list = list, .transfers = transfers};
    COMM_TRY(SYSTEM_ALLOCATE(survey.spans, 2 * (size_t)list->call_count));
    comm_result_t result = COMM_SUCCESS;
    if (finds_clash(&survey, SENT | RECEIVED)) {
        bool copies = may_copy && !finds_clash(&survey, SENT) && !finds_clash(&survey, RECEIVED);
        result = copies ? copy_sends(list, transfers) : refuse(&survey);
    }
    free(survey.spans);
    return result;
}
