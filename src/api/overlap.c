#include "api/overlap.h"
#include "base/log.h"
#include "base/system.h"
#include "engine/engine.h"
#include "engine/task_buffers.h"
#include <stdatomic.h>

/* The address at which the send buffer of a call in place would start. */
static uintptr_t in_place_send(uint64_t send_bytes, const char *recv, uint64_t recv_bytes,
                               int rank) {
    if (send_bytes == recv_bytes) return (uintptr_t)recv;
    return send_bytes < recv_bytes ? (uintptr_t)recv + send_bytes * rank
                                   : (uintptr_t)recv - recv_bytes * rank;
}

static bool overlaps_out_of_place(const char *send, uint64_t send_bytes, const char *recv,
                                  uint64_t recv_bytes, int rank) {
    return ranges_overlap(send, send_bytes, recv, recv_bytes) &&
           (uintptr_t)send != in_place_send(send_bytes, recv, recv_bytes, rank);
}

comm_result_t overlap_check_call(const char *send, uint64_t send_bytes, const char *recv,
                                 uint64_t recv_bytes, int rank) {
    if (!overlaps_out_of_place(send, send_bytes, recv, recv_bytes, rank)) return COMM_SUCCESS;
    return error_set(
        COMM_ERROR_ARGUMENT,
        "the send buffer (%llu bytes at %p) overlaps the receive buffer (%llu bytes at "
        "%p). Keep them apart, or for a call in place pass %p as the send buffer.",
        (unsigned long long)send_bytes, (const void *)send, (unsigned long long)recv_bytes,
        (const void *)recv, (void *)in_place_send(send_bytes, recv, recv_bytes, rank));
}

/* ---- Races between the calls of a group ---- */

/* What one call reads or writes. */
struct span {
    uintptr_t start, end;
    bool writes;
    int order;    /* of the call */
    int transfer; /* its index in the list, or -1 for a collective */
    int turn;     /* how many earlier transfers of the list have its peer and direction */
};

/* The kinds of race, as bits. */
enum { RACE_WITH_COLLECTIVE = 1, RACE_OF_SEND_AND_RECEIVE = 2, RACE_OF_RECEIVES = 4 };

struct race_search {
    const struct task_list *list;
    struct task *transfers;
    struct span *spans;
    int count;
    bool has_many; /* the list has more transfers than are sure to progress together */
    int races;
    struct span example[2]; /* a race for the message; one with a collective if there is any */
};

static void add_span(struct race_search *search, const void *buffer, uint64_t bytes,
                     struct span span) {
    span.start = (uintptr_t)buffer;
    span.end = span.start + bytes;
    if (buffer && bytes) search->spans[search->count++] = span;
}

static void list_spans(struct race_search *search) {
    const struct task_list *list = search->list;
    int turns[2] = {0, 0}, totals[2] = {0, 0};
    for (const struct task *task = list->collectives;
         task < list->collectives + list->collective_count; task++) {
        struct task_buffer buffers[TASK_MOST_BUFFERS];
        for (int i = 0, count = task_list_buffers(task, buffers); i < count; i++)
            add_span(
                search, buffers[i].at, buffers[i].bytes,
                (struct span){.writes = buffers[i].writes, .order = task->order, .transfer = -1});
    }
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        if (i > 0 && list->transfers[i - 1].transfer.peer != transfer->peer)
            turns[0] = turns[1] = 0;
        struct span span = {
            .order = list->transfers[i].order, .transfer = i, .turn = turns[transfer->sending]++};
        search->has_many |= ++totals[transfer->sending] > MAX_TRANSFERS;
        if (transfer->input == transfer->output) continue; /* a copy onto itself is no access */
        add_span(search, transfer->input, transfer->bytes, span);
        span.writes = true;
        add_span(search, transfer->output, transfer->bytes, span);
    }
}

static int compare_spans(const void *left, const void *right) {
    const struct span *a = left, *b = right;
    if (a->start != b->start) return a->start < b->start ? -1 : 1;
    if (a->end != b->end) return a->end < b->end ? -1 : 1;
    return a->order != b->order ? a->order - b->order : a->writes - b->writes;
}

static void note_race(struct race_search *search, int kind, const struct span *a,
                      const struct span *b) {
    if (!search->races || kind == RACE_WITH_COLLECTIVE) {
        search->example[0] = *a;
        search->example[1] = *b;
    }
    search->races |= kind;
}

static comm_result_t refuse(const struct race_search *search) {
    const struct span *a = &search->example[0], *b = &search->example[1];
    return error_set(COMM_ERROR_ARGUMENT,
                     "two calls of the group would run at once on buffers that overlap: one %s %zu "
                     "bytes at %p, and the other %s %zu bytes at %p. Put them in separate groups.",
                     a->writes ? "writes" : "reads", (size_t)(a->end - a->start), (void *)a->start,
                     b->writes ? "writes" : "reads", (size_t)(b->end - b->start), (void *)b->start);
}

static int peer_of(const struct race_search *search, const struct span *span) {
    return search->transfers[span->transfer].transfer.peer;
}

/* Whether an engine can hold `later` back, piece by piece, behind `earlier`. */
static bool can_follow(const struct race_search *search, const struct span *earlier,
                       const struct span *later) {
    int rank = search->list->engine->view.rank;
    if (earlier->writes == later->writes || peer_of(search, earlier) == rank ||
        peer_of(search, later) == rank)
        return false;
    return !search->has_many ||
           (peer_of(search, earlier) == peer_of(search, later) && earlier->turn <= later->turn);
}

/* For spans that are one and the same buffer, in the order of their calls. Receives from one peer
 * keep their order by themselves. A send and then a receive replace the buffer's contents. */
static void search_one_buffer(struct race_search *search, const struct span *spans, int count) {
    int writers = 0, transfers = 0;
    for (int i = 0; i < count; i++) {
        writers += spans[i].writes;
        transfers += spans[i].transfer >= 0;
    }
    for (int i = 1; i < count && writers > 0 && transfers > 0; i++) {
        const struct span *earlier = &spans[i - 1], *later = &spans[i];
        if (transfers < count)
            note_race(search, RACE_WITH_COLLECTIVE, earlier, later);
        else if (writers == count && peer_of(search, earlier) != peer_of(search, later))
            note_race(search, RACE_OF_RECEIVES, earlier, later);
        else if (writers < count && (spans->writes || !can_follow(search, earlier, later)))
            note_race(search, RACE_OF_SEND_AND_RECEIVE, earlier, later);
        else if (writers < count)
            search->transfers[later->transfer].transfer.after = earlier->transfer;
    }
}

/* For two spans that differ, of which `earlier` does not start after `later`. */
static void search_pair(struct race_search *search, const struct span *earlier,
                        const struct span *later) {
    int transfers = (earlier->transfer >= 0) + (later->transfer >= 0),
        writers = earlier->writes + later->writes;
    if (earlier->end <= later->start || writers == 0 || transfers == 0) return;
    note_race(search,
              transfers == 1 ? RACE_WITH_COLLECTIVE
              : writers == 2 ? RACE_OF_RECEIVES
                             : RACE_OF_SEND_AND_RECEIVE,
              earlier, later);
}

static void search_races(struct race_search *search) {
    list_spans(search);
    qsort(search->spans, search->count, sizeof *search->spans, compare_spans);
    /* Of the spans so far, the one that reaches furthest, by [is a transfer][writes]. */
    const struct span *furthest[2][2] = {0}, *end = search->spans + search->count;
    for (const struct span *first = search->spans, *next = first; first < end; first = next) {
        for (; next < end && next->start == first->start && next->end == first->end; next++)
            for (int sort = 0; sort < 4; sort++)
                if (furthest[sort / 2][sort % 2])
                    search_pair(search, furthest[sort / 2][sort % 2], next);
        search_one_buffer(search, first, (int)(next - first));
        for (const struct span *span = first; span < next; span++) {
            const struct span **place = &furthest[span->transfer >= 0][span->writes];
            if (!*place || (*place)->end < span->end) *place = span;
        }
    }
}

/* ---- The overlaps that NCCL lets pass ---- */

static void warn_once(atomic_flag *has_warned, const struct task_list *list, const char *text) {
    if (!atomic_flag_test_and_set(has_warned)) log_warn(list->engine->view.rank, "%s", text);
}

static comm_result_t copy_input(const struct task_list *list, struct task *task, const char **input,
                                uint64_t bytes) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    warn_once(
        &has_warned, list,
        "a call or a group receives into memory that it also sends. It sends what the "
        "memory held before, from a copy; buffers that are apart or in place save that time.");
    COMM_TRY(engine_copy(list->engine, &task->copy, *input, bytes, task->stream));
    *input = task->copy;
    return COMM_SUCCESS;
}

static comm_result_t copy_sends(const struct task_list *list, struct task *transfers) {
    for (struct task *task = transfers; task < transfers + list->transfer_count; task++) {
        struct transfer *transfer = &task->transfer;
        transfer->after = -1;
        if (transfer->input && transfer->input != transfer->output)
            COMM_TRY(copy_input(list, task, &transfer->input, transfer->bytes));
    }
    return COMM_SUCCESS;
}

static bool writes_into(const struct task *task, const char *input, uint64_t bytes) {
    struct task_buffer buffers[TASK_MOST_BUFFERS], read = {.at = input, .bytes = bytes};
    for (int i = 0, count = task_list_buffers(task, buffers); i < count; i++)
        if (task_buffers_conflict(&buffers[i], &read)) return true;
    return false;
}

/* A copy is made before the group starts, so it would miss what an earlier collective writes. */
static comm_result_t copy_collective_inputs(const struct task_list *list,
                                            struct task *collectives) {
    int rank = list->engine->view.rank;
    for (struct task *task = collectives; task < collectives + list->collective_count; task++) {
        struct work *work = &task->work;
        uint64_t bytes = work_input_bytes(work, rank), output_bytes = work_output_bytes(work, rank);
        if (!overlaps_out_of_place(work->input, bytes, work->output, output_bytes, rank)) continue;
        for (const struct task *earlier = collectives; earlier < task; earlier++)
            if (writes_into(earlier, work->input, bytes))
                return error_set(
                    COMM_ERROR_ARGUMENT,
                    "a collective's send buffer, %p, overlaps both its receive buffer and "
                    "that of an earlier collective of the group. Put them in separate groups.",
                    (const void *)work->input);
        COMM_TRY(copy_input(list, task, &work->input, bytes));
    }
    return COMM_SUCCESS;
}

static comm_result_t settle_transfers(const struct task_list *list, struct task *transfers,
                                      bool like_nccl) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    struct race_search search = {.list = list, .transfers = transfers};
    COMM_TRY(SYSTEM_ALLOCATE(search.spans, 2 * (size_t)list->transfer_count +
                                               TASK_MOST_BUFFERS * (size_t)list->collective_count));
    search_races(&search);
    free(search.spans);
    if (like_nccl ? search.races & RACE_WITH_COLLECTIVE : search.races) return refuse(&search);
    if (search.races & RACE_OF_RECEIVES)
        warn_once(&has_warned, list,
                  "receives of one group overlap. As with NCCL, the bytes that they share may come "
                  "from any of them.");
    return search.races & RACE_OF_SEND_AND_RECEIVE ? copy_sends(list, transfers) : COMM_SUCCESS;
}

comm_result_t overlap_settle_list(const struct task_list *list, struct task *tasks,
                                  bool like_nccl) {
    if (list->transfer_count > 0 && list->call_count > 1)
        COMM_TRY(
            settle_transfers(list, tasks + list->call_count - list->transfer_count, like_nccl));
    return like_nccl ? copy_collective_inputs(list, tasks) : COMM_SUCCESS;
}
