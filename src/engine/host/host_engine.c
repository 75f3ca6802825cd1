#include "engine/host/host_engine.h"
#include "base/system.h"

#include "engine/host/negotiate.h"
#include <sched.h>
#include <string.h>
#include <sys/param.h>

enum {
    CHANNELS = 2, /* a host plan has one block */
    LINK_CHANNELS = CHANNELS + 1,
    TRANSFER_CHANNEL = CHANNELS,
    /* Waiting starts by spinning, goes on by yielding, and ends up asleep. */
    SPIN_PASSES = 64,
    YIELD_US = 2000,
    LONGEST_SLEEP_US = 1000,
    HAND_OVER_MS = 2,
};

struct pipeline {
    struct cursor at;
    struct host_ports *ports;
    struct fifo_header stamp;
    struct negotiation negotiation;
};

struct transfer_progress {
    uint64_t start; /* of the next piece */
    bool done;
    /* Indices, or -1. A link serves its transfers in order, so only its first is looked at. */
    int next_on_link, first_on_next_link;
};

struct host_engine {
    struct engine base;
    struct pipeline pipelines[CHANNELS * 2];
    struct host_link *links;                              /* by peer, channel and direction */
    struct host_ports ports[MAX_ALGORITHMS][CHANNELS][2]; /* the last by pipeline */
    struct host_ports talk[CHANNELS];                     /* to all ranks, for zero_copy.h */
    struct host_link stashes[CHANNELS];
    struct host_link **pumped_senders; /* of the collectives */
    int pumped_sender_count;
    uint32_t traced;
    uint64_t sequences[CHANNELS];
    char *scratch;

    /* The list in hand. */
    const struct task_list *list;
    uint64_t sequence_before;
    int collectives_done, transfers_done;
    int pipeline_count; /* zero between collectives */
    struct transfer_progress *transfers;
    int transfer_capacity, first_on_first_link;
    bool has_dependencies; /* some receive writes what a send reads */
    bool finished, wait_recorded;
    struct host_wait wait;
};

static struct host_engine *host_engine_of(const struct task_list *list) {
    return (struct host_engine *)list->engine;
}

static struct host_link *link_at(const struct host_engine *engine, int peer, int channel,
                                 bool sending) {
    return &engine->links[((size_t)peer * LINK_CHANNELS + channel) * 2 + sending];
}

static comm_result_t open_link(struct host_engine *engine, int peer, int channel, bool sending) {
    struct host_link *link = link_at(engine, peer, channel, sending);
    if (link->end.control) return COMM_SUCCESS;
    struct links *links = engine->base.view.links;
    COMM_TRY(links_get(links, peer, channel, sending, &link->end));
    link->peer = peer;
    link->channel = channel;
    link->size = wiring_link(engine->base.view.wiring, peer, channel, sending);
    if (links_are_pumped(links, peer)) link->pump = links->network;
    link->loans = links_loans(links, peer, channel, sending);
    if (link->pump && sending && channel != TRANSFER_CHANNEL)
        engine->pumped_senders[engine->pumped_sender_count++] = link;
    return COMM_SUCCESS;
}

static comm_result_t open_port(void *context, const struct wiring_port *port) {
    struct host_engine *engine = context;
    struct host_ports *ports =
        &engine->ports[port->work->algorithm][port->channel][port->direction];
    bool is_stash = port->peer == engine->base.view.rank;
    (port->sending ? ports->to : ports->from)[port->port] =
        is_stash ? &engine->stashes[port->channel]
                 : link_at(engine, port->peer, port->link_channel, port->sending);
    return is_stash ? COMM_SUCCESS
                    : open_link(engine, port->peer, port->link_channel, port->sending);
}

static comm_result_t open_talk(struct host_engine *engine, int channel) {
    const struct rank_view *view = &engine->base.view;
    struct host_ports *ports = &engine->talk[channel];
    ports->own = view->rank;
    for (int end = 0; end < 2 * view->nranks; end++) {
        if (end / 2 == view->rank) continue;
        (end % 2 ? ports->to : ports->from)[end / 2] = link_at(engine, end / 2, channel, end % 2);
        COMM_TRY(open_link(engine, end / 2, channel, end % 2));
    }
    return COMM_SUCCESS;
}

comm_result_t host_engine_create(struct engine **created, const struct rank_view *view) {
    struct host_engine *engine;
    COMM_TRY(SYSTEM_ALLOCATE(engine, 1));
    engine->base.view = *view;
    *created = &engine->base;
    engine->wait.journal = view->journal;
    COMM_TRY(SYSTEM_ALLOCATE(engine->links, (size_t)view->nranks * LINK_CHANNELS * 2));
    COMM_TRY(SYSTEM_ALLOCATE(engine->pumped_senders, (size_t)view->nranks * CHANNELS));
    COMM_TRY(SYSTEM_ALLOCATE(engine->scratch, view->plan->ring_slot_bytes));
    for (int channel = 0; channel < view->wiring->stash_channels; channel++) {
        engine->stashes[channel].size.depth = 1;
        COMM_TRY(SYSTEM_ALLOCATE(engine->stashes[channel].end.payload, view->wiring->stash_bytes));
    }
    for (int channel = 0; channel < view->wiring->choices.negotiation_channels; channel++)
        COMM_TRY(open_talk(engine, channel));
    return wiring_visit(view->wiring, open_port, engine);
}

void host_engine_destroy(struct engine *base) {
    struct host_engine *engine = (struct host_engine *)base;
    free(engine->links);
    free(engine->pumped_senders);
    free(engine->scratch);
    for (int channel = 0; channel < CHANNELS; channel++) free(engine->stashes[channel].end.payload);
    free(engine->transfers);
    free(engine);
}

static void trace(struct host_engine *engine, enum trace_event event, bool is_transfer,
                  struct trace_subject subject) {
    trace_put(engine->base.view.trace, &engine->traced,
              (struct trace_record){.sequence = engine->sequences[0],
                                    .subject = subject,
                                    .waited_us = engine->wait.journal->waited_us,
                                    .event = event,
                                    .is_transfer = is_transfer});
}

static void trace_end(struct host_engine *engine, enum trace_event event, bool is_transfer) {
    if (engine->base.view.trace) trace(engine, event, is_transfer, (struct trace_subject){0});
}

/* ---- Collectives ---- */

static void start_collective(struct host_engine *engine, const struct work *work) {
    const struct rank_view *view = &engine->base.view;
    if (work->negotiates) windows_catch_up(view->windows);
    for (int channel = 0; channel < work->channels; channel++) {
        uint64_t sequence = ++engine->sequences[channel];
        const struct route *route = routes_of_work(view->wiring->routes, view->plan, work, channel);
        for (int index = 0; index < work_directions(work); index++) {
            struct pipeline *pipeline = &engine->pipelines[engine->pipeline_count++];
            pipeline->at = cursor_start(work, route, channel, index);
            pipeline->ports = &engine->ports[work->algorithm][channel][index];
            pipeline->ports->own = cursor_own_port(work, route);
            pipeline->stamp = fifo_stamp(work->signature, work->root, sequence);
            pipeline->negotiation.talk = work->negotiates ? TALK_OFFERS : TALK_OVER;
            pipeline->negotiation.sent = false;
            if (work->negotiates)
                pipeline->negotiation.mine = windows_offer(view->windows, work, false);
        }
    }
    uint64_t sequence = engine->sequences[0];
    host_store_entry(&view->journal->started[sequence % JOURNAL_DEPTH],
                     journal_pack_entry(work->signature, work->root, sequence));
    if (view->trace) trace(engine, TRACE_BEGIN, false, task_trace_collective(work));
}

static bool take_step(struct host_engine *engine, struct pipeline *pipeline) {
    if (pipeline->negotiation.talk != TALK_OVER)
        return host_negotiate(
            &pipeline->negotiation, &pipeline->at, &engine->talk[pipeline->at.channel],
            windows_table(engine->base.view.windows), pipeline->stamp, &engine->wait);
    struct step step = cursor_step(&pipeline->at);
    if (engine->base.view.links->staging.lends && step.moves == 1 && step.await)
        host_lend_output(pipeline->ports, pipeline->at.work, &step, cursor_move(&pipeline->at, 0));
    if (!host_step_is_ready(pipeline->ports, step, pipeline->stamp, &engine->wait)) return false;
    for (uint32_t j = 0; j < step.moves; j++)
        host_move(pipeline->ports, pipeline->at.work, &step, cursor_move(&pipeline->at, j),
                  engine->scratch);
    host_step_finish(pipeline->ports, step, pipeline->stamp);
    cursor_advance(&pipeline->at);
    return true;
}

static bool pipeline_done(const struct pipeline *pipeline) {
    return cursor_done(&pipeline->at) && pipeline->negotiation.talk == TALK_OVER;
}

/* The next collective may write what this one has lent. */
static bool loans_are_over(struct host_engine *engine) {
    for (const struct pipeline *pipeline = engine->pipelines;
         engine->base.view.links->staging.lends &&
         pipeline < engine->pipelines + engine->pipeline_count;
         pipeline++)
        for (int port = 0; port < MAX_PORTS; port++) {
            const struct host_link *link = pipeline->ports->to[port];
            if (!link || host_link_has_no_loans(link)) continue;
            engine->wait.peers[WAIT_COLLECTIVE] = link->peer;
            return false;
        }
    return true;
}

/* Pipelines take turns by the step, so that one has work while another's slot is under way. */
static bool progress_collectives(struct host_engine *engine) {
    if (engine->collectives_done == engine->list->collective_count) return false;
    if (engine->pipeline_count == 0)
        start_collective(engine, &engine->list->collectives[engine->collectives_done].work);
    bool moved = false, done = true;
    for (struct pipeline *pipeline = engine->pipelines;
         pipeline < engine->pipelines + engine->pipeline_count; pipeline++) {
        if (!pipeline_done(pipeline)) moved |= take_step(engine, pipeline);
        done &= pipeline_done(pipeline);
    }
    done = done && loans_are_over(engine);
    if (done) {
        engine->pipeline_count = 0;
        engine->collectives_done++;
        trace_end(engine, TRACE_END, false);
    }
    return moved || done;
}

/* ---- Sends and receives ---- */

static bool move_piece(struct host_engine *engine, const struct transfer *transfer,
                       struct transfer_progress *progress) {
    struct host_link *link = link_at(engine, transfer->peer, TRANSFER_CHANNEL, transfer->sending);
    struct fifo_header stamp = fifo_stamp(transfer_signature(transfer), 0, 0);
    uint32_t bytes = piece_length(progress->start, transfer->bytes, transfer->piece_bytes);
    const struct transfer_progress *earlier =
        transfer->after < 0 ? NULL : &engine->transfers[transfer->after];
    if (earlier && !earlier->done && earlier->start < progress->start + bytes) return false;
    if (transfer->peer == engine->base.view.rank) {
        if (bytes && transfer->output != transfer->input)
            memcpy(transfer->output + progress->start, transfer->input + progress->start, bytes);
    } else if (transfer->sending) {
        if (!host_link_has_room(link, &engine->wait, WAIT_SEND)) return false;
        const char *piece = bytes ? transfer->input + progress->start : NULL;
        if (bytes && (engine->has_dependencies || !host_link_lend(link, piece, bytes, true)))
            memcpy(host_link_slot(link), piece, bytes);
        host_link_publish(link, stamp, bytes);
        if (link->pump) network_offer(link->pump, link->peer, link->channel);
    } else {
        char *piece = bytes ? transfer->output + progress->start : NULL;
        host_link_lend(link, piece, bytes, false);
        if (!host_link_has_arrived(link, stamp, &engine->wait, WAIT_RECEIVE)) return false;
        if (bytes && host_link_received(link) != piece)
            memcpy(piece, host_link_received(link), bytes);
        host_link_release(link);
    }
    progress->start += transfer->piece_bytes;
    progress->done = !transfer_has_piece(transfer, progress->start);
    engine->transfers_done += progress->done;
    return true;
}

static bool progress_transfers(struct host_engine *engine) {
    bool moved = false;
    for (int *first = &engine->first_on_first_link; *first >= 0;) {
        struct transfer_progress *progress = &engine->transfers[*first];
        moved |= move_piece(engine, &engine->list->transfers[*first].transfer, progress);
        if (!progress->done) {
            first = &progress->first_on_next_link;
        } else if (progress->next_on_link >= 0) {
            *first = progress->next_on_link;
            engine->transfers[*first].first_on_next_link = progress->first_on_next_link;
        } else {
            *first = progress->first_on_next_link;
        }
    }
    return moved;
}

/* The transfers of one peer stand together in the list. */
static void queue_transfers(struct host_engine *engine, const struct task_list *list) {
    int *end_of_links = &engine->first_on_first_link, latest[2] = {-1, -1}; /* by direction */
    *end_of_links = -1;
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        int before = latest[transfer->sending];
        latest[transfer->sending] = i;
        engine->transfers[i] =
            (struct transfer_progress){.next_on_link = -1, .first_on_next_link = -1};
        if (before >= 0 && list->transfers[before].transfer.peer == transfer->peer) {
            engine->transfers[before].next_on_link = i;
        } else {
            *end_of_links = i;
            end_of_links = &engine->transfers[i].first_on_next_link;
        }
    }
}

static comm_result_t prepare_transfers(struct host_engine *engine, const struct task_list *list) {
    if (list->transfer_count > engine->transfer_capacity) {
        free(engine->transfers);
        engine->transfer_capacity = 0;
        COMM_TRY(SYSTEM_ALLOCATE(engine->transfers, list->transfer_count));
        engine->transfer_capacity = list->transfer_count;
    }
    queue_transfers(engine, list);
    engine->has_dependencies = false;
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        engine->has_dependencies |= transfer->after >= 0;
        if (transfer->peer != engine->base.view.rank)
            COMM_TRY(open_link(engine, transfer->peer, TRANSFER_CHANNEL, transfer->sending));
    }
    return COMM_SUCCESS;
}

/* ---- Running lists ---- */

/* Nobody pumps once the call has returned, so all that was sent must have left. But a transport may
 * hold a slot until its receiver comes, which small sends must not wait for. */
static bool link_has_drained(struct host_engine *engine, struct host_link *link,
                             int64_t waited_ms) {
    uint64_t credit = __atomic_load_n(link->end.credit, __ATOMIC_ACQUIRE);
    if (credit == link->slot || link->handed_over == link->slot) return true;
    if (credit >= link->binding && waited_ms >= HAND_OVER_MS) {
        network_hand_over(link->pump);
        link->handed_over = link->slot;
        return true;
    }
    engine->wait.peers[link->channel == TRANSFER_CHANNEL ? WAIT_SEND : WAIT_COLLECTIVE] =
        link->peer;
    return false;
}

static bool network_has_drained(struct host_engine *engine, int64_t waited_ms) {
    for (int i = 0; i < engine->pumped_sender_count; i++)
        if (!link_has_drained(engine, engine->pumped_senders[i], waited_ms)) return false;
    for (int i = 0; i < engine->list->transfer_count; i++) {
        const struct transfer *transfer = &engine->list->transfers[i].transfer;
        struct host_link *link = link_at(engine, transfer->peer, TRANSFER_CHANNEL, true);
        if (transfer->sending && link->pump && !link_has_drained(engine, link, waited_ms))
            return false;
    }
    return true;
}

static void poison_outputs(const struct host_engine *engine) {
    const struct rank_view *view = &engine->base.view;
    const struct task_list *list = engine->list;
    for (int i = 0; i < list->collective_count; i++) {
        const struct work *work = &list->collectives[i].work;
        for (int part = 0; part < POISONED_PARTS; part++) {
            struct byte_range range = work_poisoned_range(work, view->rank, view->nranks, part);
            if (range.bytes) memset(work->output + range.offset, 0xFF, range.bytes);
        }
    }
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        if (transfer_is_poisoned(transfer)) memset(transfer->output, 0xFF, transfer->bytes);
    }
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
    bool moved = progress_collectives(engine);
    moved |= progress_transfers(engine);
    if (view->links->network) moved |= network_progress(view->links->network);
    engine->finished = engine->collectives_done == list->collective_count &&
                       engine->transfers_done == list->transfer_count &&
                       network_has_drained(engine, waited_ms);
    /* The caller is its own stream, and nothing is gained by holding it for the abort word. */
    if (!engine->finished && failure_result(view->failure) != COMM_SUCCESS) {
        if (view->links->network) network_end_loans(view->links->network);
        if (list->collective_count > 0)
            __atomic_store_n(&view->journal->first_failed, engine->sequence_before + 1,
                             __ATOMIC_RELEASE);
        poison_outputs(engine);
        trace_end(engine, TRACE_FAIL, false);
        trace_end(engine, TRACE_FAIL, true);
        *result = failure_check(view->failure);
        engine->finished = true;
    }
    if (engine->finished) {
        if (list->transfer_count > 0) trace_end(engine, TRACE_END, true);
        windows_end_offers(view->windows, 0);
        __atomic_store_n(&view->journal->is_running, false, __ATOMIC_RELEASE);
    }
    record_wait(engine, moved || engine->finished ? 0 : waited_ms);
    return moved || engine->finished;
}

/* A spell of passes in which nothing has moved. */
struct lull {
    int passes;
    int64_t since_ns, counted_us;
};

/* Gives the time since the last progress, once that is worth knowing, and adds it to `journal`. */
static int64_t idle(struct lull *lull, struct journal *journal) {
    if (lull->passes < SPIN_PASSES) {
        system_relax();
        if (++lull->passes == SPIN_PASSES) lull->since_ns = system_now_ns();
        return 0;
    }
    if (lull->counted_us < YIELD_US)
        sched_yield();
    else
        system_sleep_us(MIN(lull->counted_us / 32, LONGEST_SLEEP_US));
    int64_t waited_us = (system_now_ns() - lull->since_ns) / 1000;
    journal_add(&journal->waited_us, waited_us - lull->counted_us);
    lull->counted_us = waited_us;
    return waited_us / 1000;
}

comm_result_t host_engine_run(const struct task_list *lists, int count) {
    for (int i = 0; i < count; i++) {
        struct host_engine *engine = host_engine_of(&lists[i]);
        COMM_TRY(prepare_transfers(engine, &lists[i]));
        engine->list = &lists[i];
        engine->collectives_done = engine->transfers_done = engine->pipeline_count = 0;
        engine->finished = false;
        task_count_calls(&lists[i]);
        if (engine->base.view.trace && lists[i].transfer_count > 0)
            trace(engine, TRACE_BEGIN, true, task_trace_transfers(&lists[i]));
        engine->sequence_before = engine->sequences[0];
        journal_note_launch(engine->wait.journal, lists[i].collective_count);
        __atomic_store_n(&engine->wait.journal->is_running, true, __ATOMIC_RELEASE);
    }
    comm_result_t result = COMM_SUCCESS;
    int64_t waited_ms = 0;
    for (struct lull lull = {0};;) {
        bool moved = false;
        struct journal *unfinished = NULL;
        for (int i = 0; i < count; i++) {
            struct host_engine *engine = host_engine_of(&lists[i]);
            if (!engine->finished) moved |= progress(engine, waited_ms, &result);
            if (!engine->finished) unfinished = engine->wait.journal;
        }
        if (!unfinished) return result;
        if (moved) lull = (struct lull){0};
        waited_ms = moved ? 0 : idle(&lull, unfinished);
    }
}
