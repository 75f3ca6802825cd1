#include "engine/gpu/transfers.h"
#include "engine/gpu/launch.h"
#include "engine/gpu/pull_arguments.h"
#include <limits.h>
#include <string.h>
#include <sys/param.h>

struct batch {
    struct gpu_transfers arguments;
    struct gpu_transfer lists[2][MAX_TRANSFERS];
    int indices[2][MAX_TRANSFERS]; /* of its entries in the task list */
};

/* Turns each `after` into an index in the batch, or into -1 if it was in an earlier launch. */
static comm_result_t link_dependencies(struct gpu_engine *engine, struct batch *batch) {
    struct gpu_transfers *arguments = &batch->arguments;
    arguments->passed = NULL;
    for (int sending = 0; sending < 2; sending++)
        for (int i = 0; i < arguments->counts[sending]; i++) {
            int32_t *after = &batch->lists[sending][i].transfer.after;
            if (*after < 0) continue;
            int place = arguments->counts[!sending] - 1;
            while (place >= 0 && batch->indices[!sending][place] != *after) place--;
            *after = place;
            arguments->passed = engine->passed;
        }
    if (!arguments->passed) return COMM_SUCCESS;
    return CUDA_CALL(fill_async, engine->passed, 0,
                     gpu_passed_bytes(engine->base.view.plan->transfer_channels),
                     engine->streams[QUEUE_TRANSFERS]);
}

/* Peers start on different blocks, so that many small transfers do not all fall to the first. */
static int assign_blocks(struct batch *batch, int limit) {
    const struct gpu_transfers *arguments = &batch->arguments;
    int blocks = 1;
    for (int sending = 0; sending < 2; sending++) {
        int next_block = 0;
        struct gpu_transfer *list = batch->lists[sending];
        for (int i = 0; i < arguments->counts[sending]; i++) {
            bool same_peer = i > 0 && list[i - 1].transfer.peer == list[i].transfer.peer;
            list[i].first_to_peer = same_peer ? list[i - 1].first_to_peer : i;
            list[i].first_block = same_peer ? list[i - 1].first_block : next_block % limit;
            struct gpu_transfer *first = &list[list[i].first_to_peer];
            first->most_channels =
                MAX(same_peer ? first->most_channels : 0, list[i].transfer.channels);
            if (!same_peer) next_block += list[i].transfer.channels;
            blocks = MAX(blocks, MIN(list[i].first_block + list[i].transfer.channels, limit));
        }
    }
    return blocks;
}

/* Both ends work this out alike. Such a send outgrows its slots, and so waits for its receive
 * anyway. Over PCIe, loads from a peer are slower than the two copies. */
static bool may_be_pulled(const struct rank_view *view, const struct transfer *transfer) {
    const struct plan *plan = view->plan;
    uint64_t in_slots =
        (uint64_t)plan->transfer_channels * plan->local.depth * plan->transfer_slot_bytes;
    return transfer->bytes > in_slots && transfer->peer != view->rank && view->mappings &&
           plan->host_path <= PATH_NVLINK;
}

/* The ranks of an all-to-all send from the same window. A rank that sends from none may have the
 * sender's window as that of its own output. Transfers that wait for each other use slots. */
static struct gpu_pulls plan_pulls(const struct gpu_engine *engine, const struct batch *batch) {
    const struct rank_view *view = &engine->base.view;
    struct gpu_pulls pulls = {0};
    for (int sending = 1; sending >= 0; sending--)
        for (int i = 0; i < batch->arguments.counts[sending]; i++) {
            const struct transfer *transfer = &batch->lists[sending][i].transfer;
            if (!may_be_pulled(view, transfer)) continue;
            const char *buffer = sending ? transfer->input : transfer->output;
            struct buffer_place place;
            bool is_in_window =
                !batch->arguments.passed && (sending || !pulls.id) &&
                buffer_mappings_offer_window(view->mappings, buffer, transfer->bytes,
                                             !engine->rank.eager, &place);
            if (is_in_window && !pulls.id)
                pulls = (struct gpu_pulls){{pulls.transfers[0]},
                                           place.id,
                                           place.stride,
                                           place.base,
                                           buffer - place.offset};
            if (!sending || (is_in_window && place.id == pulls.id))
                pulls.transfers[sending] |= 1U << i;
        }
    return pulls;
}

/* Whether this is an all-to-all in which the rank sends every peer twice what it gets from it, or
 * gets twice what it sends. That holds for two ranks at most. */
static bool is_hot_rank(const struct rank_view *view, const struct batch *batch) {
    if (batch->arguments.counts[false] < view->nranks - 1) return false;
    uint64_t bytes[MAX_TRANSFERS + 1][2] = {{0}};
    for (int sending = 0; sending < 2; sending++)
        for (int i = 0; i < batch->arguments.counts[sending]; i++) {
            const struct transfer *transfer = &batch->lists[sending][i].transfer;
            bytes[transfer->peer][sending] += transfer->bytes;
        }
    bool is_hot[2] = {true, true};
    for (int peer = 0; peer < view->nranks; peer++)
        for (int sending = 0; sending < 2 && peer != view->rank; sending++)
            is_hot[sending] &=
                bytes[peer][!sending] && bytes[peer][sending] >= 2 * bytes[peer][!sending];
    return is_hot[false] || is_hot[true];
}

static comm_result_t launch_batch(struct gpu_engine *engine, struct batch *batch) {
    const struct rank_view *view = &engine->base.view;
    struct gpu_transfers *arguments = &batch->arguments;
    COMM_TRY(link_dependencies(engine, batch));
    int usual = view->plan->waiting_blocks, most = engine->sharing.hot_rank_blocks;
    int blocks = assign_blocks(batch, most > usual && is_hot_rank(view, batch) ? most : usual);
    int *counts = arguments->counts;
    struct {
        struct gpu_transfers head;
        struct gpu_transfer entries[2 * MAX_TRANSFERS];
        struct gpu_pulls pulls;
    } packed;
    packed.pulls = plan_pulls(engine, batch);
    packed.head = *arguments;
    memcpy(packed.entries, batch->lists[0], counts[0] * sizeof *packed.entries);
    memcpy(packed.entries + counts[0], batch->lists[1], counts[1] * sizeof *packed.entries);
    bool are_few = counts[0] + counts[1] <= FEW_TRANSFERS && !packed.pulls.transfers[0] &&
                   !packed.pulls.transfers[1];
    COMM_TRY(gpu_launch(engine, QUEUE_TRANSFERS, engine->send_recv->functions[are_few][COMM_UINT8],
                        blocks, sharing_block_threads(&engine->sharing, MIN(blocks, usual)),
                        &packed));
    arguments->counts[0] = arguments->counts[1] = 0;
    return COMM_SUCCESS;
}

/* Advances `*index` to the next send or receive, and returns its round, or INT_MAX at the end. */
static int next_round(const struct task_list *list, int *index, bool sending) {
    while (*index < list->transfer_count && list->transfers[*index].transfer.sending != sending)
        ++*index;
    if (*index == list->transfer_count) return INT_MAX;
    return task_round(&list->transfers[*index].transfer, list->engine->view.rank,
                      list->engine->view.nranks);
}

/* Where one launch cannot hold them all, every rank works through the rounds in the same order, and
 * keeps a round's nth send with its nth receive. So none waits for a peer's later launch. */
static comm_result_t launch_rounds(struct gpu_engine *engine, const struct task_list *list) {
    struct batch batch = {.arguments = {.me = engine->rank,
                                        .parked = engine->parked,
                                        .block_limit = engine->sharing.hot_rank_blocks}};
    int32_t *counts = batch.arguments.counts;
    for (int next[2] = {0, 0};;) {
        int rounds[2] = {next_round(list, &next[0], false), next_round(list, &next[1], true)};
        int round = MIN(rounds[0], rounds[1]);
        if (round == INT_MAX) return launch_batch(engine, &batch);
        if ((rounds[0] == round && counts[0] == MAX_TRANSFERS) ||
            (rounds[1] == round && counts[1] == MAX_TRANSFERS))
            COMM_TRY(launch_batch(engine, &batch));
        for (int sending = 0; sending < 2; sending++) {
            if (rounds[sending] != round) continue;
            batch.indices[sending][counts[sending]] = next[sending];
            batch.lists[sending][counts[sending]++].transfer =
                list->transfers[next[sending]++].transfer;
        }
    }
}

comm_result_t gpu_launch_transfers(struct gpu_engine *engine, const struct task_list *list) {
    if (list->transfer_count == 0) return COMM_SUCCESS;
    if (!engine->base.view.trace) return launch_rounds(engine, list);
    struct trace_subject subject = task_trace_transfers(list);
    COMM_TRY(gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, &subject, 1));
    COMM_TRY(launch_rounds(engine, list));
    return gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, NULL, 0);
}
