/* A checked operation on its way from the API to an engine. */
#ifndef COMM_ENGINE_TASK_H
#define COMM_ENGINE_TASK_H

#include "collectives/transfer.h"
#include "collectives/work.h"
#include "engine/view.h"

struct task {
    comm_t comm; /* The API holds a reference to it while the task exists. */
    struct engine *engine;
    comm_stream_t stream;
    bool is_transfer;
    int order;  /* of the call within its group */
    void *copy; /* NULL, or what a send reads in place of the caller's buffer */
    union {
        struct work work;
        struct transfer transfer;
    };
};

/* A communicator's share of a group. Collectives run one after another, and beside them all the
 * transfers, which are sorted by task_round and then by call. */
struct task_list {
    struct engine *engine;
    const struct task *collectives, *transfers;
    int collective_count, transfer_count;
    int call_count; /* The number of tasks from `collectives` on. It includes receives from the own
                       rank, which do no work but name a stream. */
};

/* Each round pairs the ranks off, so all transfers between two ranks share one, at both ends. Those
 * to the own rank come first. */
static inline int task_round(const struct transfer *transfer, int rank, int nranks) {
    return transfer->peer == rank ? 0 : 1 + wrap(rank + transfer->peer, nranks);
}

static inline void task_count_calls(const struct task_list *list) {
    journal_add(&list->engine->view.journal->collectives_called, list->collective_count);
    journal_add(&list->engine->view.journal->transfers_called, list->transfer_count);
}

static inline struct trace_subject task_trace_collective(const struct work *work) {
    return (struct trace_subject){work->signature, work->root,
                                  .variant = {work->algorithm, work->latency}};
}

static inline struct trace_subject task_trace_transfers(const struct task_list *list) {
    struct trace_subject subject = {.root = list->transfers->transfer.peer};
    uint64_t bytes = 0;
    for (const struct task *task = list->transfers; task < list->transfers + list->transfer_count;
         task++) {
        uint16_t *count = task->transfer.sending ? &subject.counts.sends : &subject.counts.receives;
        *count += *count < UINT16_MAX;
        bytes += task->transfer.bytes;
        if (task->transfer.peer != subject.root) subject.root = NO_RANK;
    }
    subject.signature = signature_pack(bytes % (1ULL << COUNT_BITS), KIND_TRANSFER, COMM_UINT8, 0);
    return subject;
}

#endif
