#include "engine/host/host_engine.h"
#include "base/system.h"
#include "engine/host/collectives.h"
#include "engine/host/moe.h"
#include "engine/host/norm.h"
#include "engine/host/one_sided.h"
#include "engine/host/transfers.h"
#include <sched.h>
#include <string.h>
#include <sys/param.h>

enum {
    /* A waiting thread first spins, then yields, and finally sleeps. */
    SPIN_PASSES = 64,
    YIELD_US = 2000,
    LONGEST_SLEEP_US = 1000,
    HAND_OVER_MS = 2, /* After this long, small sends are left to the network's own thread. */
};

static struct host_engine *host_engine_of(const struct task_list *list) {
    return (struct host_engine *)list->engine;
}

comm_result_t host_engine_create(struct engine **created, const struct rank_view *view) {
    struct host_engine *engine;
    COMM_TRY(SYSTEM_ALLOCATE(engine, 1));
    engine->base.view = *view;
    *created = &engine->base;
    engine->wait.journal = view->journal;
    pthread_mutex_init(&engine->delivery_lock, NULL);
    COMM_TRY(SYSTEM_ALLOCATE(engine->links, (size_t)view->nranks * HOST_LINK_CHANNELS * 2));
    COMM_TRY(SYSTEM_ALLOCATE(engine->proxied_senders, (size_t)view->nranks * HOST_CHANNELS));
    COMM_TRY(SYSTEM_ALLOCATE(engine->scratch, view->plan->ring_slot_bytes));
    for (int channel = 0; channel < view->link_plan->stash_channels; channel++) {
        engine->stashes[channel].size.depth = 1;
        COMM_TRY(
            SYSTEM_ALLOCATE(engine->stashes[channel].end.payload, view->link_plan->stash_bytes));
    }
    return host_open_collective_links(engine);
}

void host_engine_destroy(struct engine *base) {
    struct host_engine *engine = (struct host_engine *)base;
    free(engine->links);
    free(engine->proxied_senders);
    free(engine->scratch);
    free(engine->moe);
    for (int channel = 0; channel < HOST_CHANNELS; channel++)
        free(engine->stashes[channel].end.payload);
    free(engine->transfers.progress);
    free(engine);
}

/* The calling thread drives the network, so all that it has sent must have left before it returns.
 * But a transport may hold a slot until the receiver comes, and small sends must not wait
 * for that. */
static bool link_has_drained(struct host_engine *engine, struct host_link *link,
                             int64_t waited_ms) {
    uint64_t credit = __atomic_load_n(link->end.credit, __ATOMIC_ACQUIRE);
    if (credit == link->slot || link->handed_over == link->slot) return true;
    if (credit >= link->must_deliver && waited_ms >= HAND_OVER_MS) {
        network_hand_over(link->network);
        link->handed_over = link->slot;
        return true;
    }
    engine->wait.peers[link->channel == HOST_TRANSFER_CHANNEL ? WAIT_SEND : WAIT_COLLECTIVE] =
        link->peer;
    return false;
}

static bool network_has_drained(struct host_engine *engine, int64_t waited_ms) {
    for (int i = 0; i < engine->proxied_sender_count; i++)
        if (!link_has_drained(engine, engine->proxied_senders[i], waited_ms)) return false;
    for (int i = 0; i < engine->list->transfer_count; i++) {
        const struct transfer *transfer = &engine->list->transfers[i].transfer;
        struct host_link *link = host_link_at(engine, transfer->peer, HOST_TRANSFER_CHANNEL, true);
        if (transfer->sending && link->network && !link_has_drained(engine, link, waited_ms))
            return false;
    }
    return true;
}

static void poison_outputs(const struct host_engine *engine) {
    const struct rank_view *view = &engine->base.view;
    const struct task_list *list = engine->list;
    for (int i = 0; i < list->collective_count; i++) {
        const struct work *work = &list->collectives[i].work;
        host_norm_poison(&list->collectives[i].norm);
        for (int part = 0; part < POISONED_PARTS; part++) {
            struct byte_range range = work_poisoned_range(work, view->rank, view->nranks, part);
            if (range.bytes) memset(work->output + range.offset, 0xFF, range.bytes);
        }
    }
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        if (transfer_is_poisoned(transfer)) memset(transfer->output, 0xFF, transfer->bytes);
    }
    host_moe_poison(list);
}

static void record_wait(struct host_engine *engine, int64_t waited_ms) {
    bool long_wait = waited_ms >= JOURNAL_WAIT_THRESHOLD_MS;
    if (!long_wait && !engine->wait_recorded) return;
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        int peer = engine->wait.peers[kind];
        __atomic_store_n(&engine->wait.journal->waits[kind],
                         long_wait && peer >= 0 ? journal_pack_wait(peer, waited_ms) : 0,
                         __ATOMIC_RELAXED);
    }
    engine->wait_recorded = long_wait;
}

static bool progress(struct host_engine *engine, int64_t waited_ms, comm_result_t *result) {
    const struct rank_view *view = &engine->base.view;
    const struct task_list *list = engine->list;
    memset(engine->wait.peers, -1, sizeof engine->wait.peers);
    bool moved = host_puts_progress(engine);
    if (engine->one_sided.puts_done == list->one_sided_count) {
        moved |= host_collectives_progress(engine);
        moved |= host_transfers_progress(engine);
        if (engine->collectives.done == list->collective_count &&
            engine->transfers.done == list->transfer_count)
            moved |= host_moe_progress(engine);
        moved |= host_waits_progress(engine);
    }
    if (view->links->network) moved |= network_progress(view->links->network);
    engine->finished = engine->collectives.done == list->collective_count &&
                       engine->transfers.done == list->transfer_count &&
                       engine->one_sided.moe_done == list->one_sided_count &&
                       engine->one_sided.waits_done == list->one_sided_count &&
                       network_has_drained(engine, waited_ms);
    /* Unlike a kernel, this thread can read the failure itself, and need not wait for the abort
     * word. */
    if (!engine->finished && failure_result(view->failure) != COMM_SUCCESS) {
        if (view->links->network) network_release_user_buffers(view->links->network);
        if (list->collective_count > 0)
            __atomic_store_n(&view->journal->first_failed, engine->sequence_before + 1,
                             __ATOMIC_RELEASE);
        poison_outputs(engine);
        host_trace_end(engine, TRACE_FAIL, false);
        host_trace_end(engine, TRACE_FAIL, true);
        *result = failure_check(view->failure);
        engine->finished = true;
    }
    if (engine->finished) {
        if (list->transfer_count + list->one_sided_count > 0)
            host_trace_end(engine, TRACE_END, true);
        buffer_mappings_end_offers(view->mappings, 0);
        __atomic_store_n(&view->journal->is_running, false, __ATOMIC_RELEASE);
    }
    record_wait(engine, moved || engine->finished ? 0 : waited_ms);
    return moved || engine->finished;
}

/* The state of a run of passes in which nothing has moved. */
struct backoff {
    int passes;
    int64_t since_ns, counted_us;
};

/* Waits a little. Once it has stopped spinning, it returns the milliseconds since the last
 * progress, and adds the wait to `journal`. */
static int64_t back_off(struct backoff *backoff, struct journal *journal) {
    if (backoff->passes < SPIN_PASSES) {
        system_relax();
        if (++backoff->passes == SPIN_PASSES) backoff->since_ns = system_now_ns();
        return 0;
    }
    if (backoff->counted_us < YIELD_US)
        sched_yield();
    else
        system_sleep_us(MIN(backoff->counted_us / 32, LONGEST_SLEEP_US));
    int64_t waited_us = (system_now_ns() - backoff->since_ns) / 1000;
    journal_add(&journal->waited_us, waited_us - backoff->counted_us);
    backoff->counted_us = waited_us;
    return waited_us / 1000;
}

comm_result_t host_engine_run(const struct task_list *lists, int count) {
    for (int i = 0; i < count; i++) {
        struct host_engine *engine = host_engine_of(&lists[i]);
        COMM_TRY(host_transfers_prepare(engine, &lists[i]));
        COMM_TRY(host_open_spare_chain(engine));
        engine->list = &lists[i];
        engine->collectives.done = engine->transfers.done = engine->collectives.pipeline_count = 0;
        engine->one_sided = (struct host_one_sided){.polled_peer = engine->one_sided.polled_peer};
        engine->finished = false;
        task_count_calls(&lists[i]);
        if (engine->base.view.trace && lists[i].transfer_count > 0)
            host_trace(engine, TRACE_BEGIN, true, task_trace_transfers(&lists[i]));
        else if (engine->base.view.trace && lists[i].one_sided_count > 0)
            host_trace(engine, TRACE_BEGIN, true, task_trace_one_sided(&lists[i], true, true));
        engine->sequence_before = engine->sequences[0];
        journal_note_launch(engine->wait.journal, lists[i].collective_count);
        __atomic_store_n(&engine->wait.journal->is_running, true, __ATOMIC_RELEASE);
    }
    comm_result_t result = COMM_SUCCESS;
    int64_t waited_ms = 0;
    for (struct backoff backoff = {0};;) {
        bool moved = false;
        struct journal *unfinished = NULL;
        for (int i = 0; i < count; i++) {
            struct host_engine *engine = host_engine_of(&lists[i]);
            if (!engine->finished) moved |= progress(engine, waited_ms, &result);
            if (!engine->finished) unfinished = engine->wait.journal;
        }
        if (!unfinished) return result;
        if (moved) backoff = (struct backoff){0};
        waited_ms = moved ? 0 : back_off(&backoff, unfinished);
    }
}
