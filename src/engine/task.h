/* A checked operation on its way from the API to an engine. */
#ifndef COMM_ENGINE_TASK_H
#define COMM_ENGINE_TASK_H

#include "collectives/merging.h"
#include "collectives/norm.h"
#include "collectives/transfer.h"
#include "collectives/work.h"
#include "engine/moe/call.h"
#include "engine/view.h"

/* A put, a signal, which is a put of no bytes, or a wait. */
struct one_sided_call {
    struct window *window; /* The API holds it while the task exists. It may be NULL. */
    const char *source;
    uint64_t offset, bytes;
    int peer, signal;
    int wait_count;           /* It is above zero in a wait. */
    struct moe_operation moe; /* If it has a kind, the fields from `source` on do nothing. */
};

struct task {
    comm_t comm; /* The API holds a reference to it while the task exists. */
    struct engine *engine;
    comm_stream_t stream;
    bool is_transfer, is_one_sided; /* With neither, it is a collective. */
    struct merged_place place;
    int order;  /* of the call within its group */
    void *copy; /* NULL, or what a send reads in place of the caller's buffer, or a norm's sums */
    union {
        struct work work;
        struct transfer transfer;
        struct one_sided_call one_sided;
    };
    struct norm_call norm; /* It follows the work, if its hidden size is not zero. */
};

/* A communicator's share of a group. Collectives run as if one after another, and beside them all
 * the transfers, which are sorted by task_round and then by call. Puts and signals come before
 * both, and MoE operations and then waits after them. */
struct task_list {
    struct engine *engine;
    const struct task *collectives, *transfers;
    int collective_count, transfer_count;
    int call_count; /* The number of tasks from `collectives` on. It includes receives from the own
                       rank, which do no work but name a stream. */
    const struct task *one_sided;
    int one_sided_count;
};

/* Each round pairs the ranks off, so all transfers between two ranks share one, at both ends. Those
 * to the own rank come first. */
static inline int task_round(const struct transfer *transfer, int rank, int nranks) {
    return transfer->peer == rank ? 0 : 1 + wrap(rank + transfer->peer, nranks);
}

static inline void task_count_calls(const struct task_list *list) {
    journal_add(&list->engine->view.journal->collectives_called, list->collective_count);
    journal_add(&list->engine->view.journal->transfers_called,
                list->transfer_count + list->one_sided_count);
    uint64_t *known = &list->engine->view.journal->transfer_peers,
             peers = list->one_sided_count ? ~0ULL : *known;
    for (int i = 0; i < list->transfer_count; i++)
        peers |= 1ULL << list->transfers[i].transfer.peer % 64;
    __atomic_store_n(known, peers, __ATOMIC_RELAXED);
}

static inline struct trace_subject task_trace_collective(const struct work *work) {
    return (struct trace_subject){work->signature, work->root,
                                  .variant = {work->algorithm, work->latency}};
}

static inline void task_trace_add(struct trace_subject *subject, bool sending, int peer) {
    uint16_t *count = sending ? &subject->counts.sends : &subject->counts.receives;
    *count += *count < UINT16_MAX;
    if (peer != subject->root) subject->root = NO_RANK;
}

static inline struct trace_subject task_trace_transfers(const struct task_list *list) {
    struct trace_subject subject = {.root = list->transfers->transfer.peer};
    uint64_t bytes = 0;
    for (const struct task *task = list->transfers; task < list->transfers + list->transfer_count;
         task++) {
        task_trace_add(&subject, task->transfer.sending, task->transfer.peer);
        bytes += task->transfer.bytes;
    }
    subject.signature = signature_pack(bytes % (1ULL << COUNT_BITS), KIND_TRANSFER, COMM_UINT8, 0);
    return subject;
}

/* A trace shows puts and signals as sends, and waits as receives. */
static inline struct trace_subject task_trace_one_sided(const struct task_list *list, bool puts,
                                                        bool waits) {
    struct trace_subject subject = {.root = list->one_sided->one_sided.peer};
    uint64_t bytes = 0;
    for (int i = 0; i < list->one_sided_count; i++) {
        const struct one_sided_call *call = &list->one_sided[i].one_sided;
        if (call->wait_count ? !waits : !puts) continue;
        if (call->moe.kind != MOE_NONE && !(puts && waits)) continue;
        task_trace_add(&subject, !call->wait_count, call->peer);
        bytes += call->bytes;
    }
    subject.signature = signature_pack(bytes % (1ULL << COUNT_BITS), KIND_TRANSFER, COMM_UINT8, 0);
    return subject;
}

#endif
