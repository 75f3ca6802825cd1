#include "control/status/stats.h"
#include "base/system.h"
#include "base/text.h"
#include "control/status/history.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { SHORTEST_METER_MS = 200, LONGEST_METER_MS = 30000 };

struct stats {
    struct context *context;
    struct progress *progress;
    const struct gather *gather;
    const struct losses *losses;
    const struct membership *membership;
    const struct first_nan *nan;
    struct history history;
    int64_t opened_ms;     /* The control plane was created at this time. */
    int64_t started_ms;    /* The latest collective was first seen at this time. */
    int64_t transfer_ms;   /* So was the latest call of a send or a receive. */
    int64_t active_ms;     /* The rank last showed any sign of work at this time. */
    int64_t metered_ms[2]; /* The meters' snapshots were taken at these times. */
    struct meter *meters;  /* This lists all meters. */
    struct meter **meter_of_rank;
};

comm_result_t stats_create(struct stats **created, struct context *context,
                           struct progress *progress, const struct gather *gather,
                           const struct losses *losses, const struct membership *membership,
                           const struct first_nan *nan) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    int64_t now_ms = system_now_ms();
    **created = (struct stats){context,
                               progress,
                               gather,
                               losses,
                               membership,
                               nan,
                               .opened_ms = now_ms,
                               .active_ms = now_ms,
                               .metered_ms = {now_ms, now_ms}};
    return SYSTEM_ALLOCATE((*created)->meter_of_rank, context->nranks);
}

void stats_free(struct stats *stats) {
    if (!stats) return;
    for (struct meter *meter; (meter = stats->meters); free(meter)) stats->meters = meter->next;
    free(stats->meter_of_rank);
    free(stats);
}

/* The journal's count of waiting time wraps around, and a GPU's stores to it may pass each other.
 */
static void take_snapshot(struct stats *stats, int64_t now_ms) {
    const struct journal *journal = stats->context->journal;
    const struct snapshot *last = &stats->history.now;
    int32_t added_us = (int32_t)(journal_load(&journal->waited_us) - last->waited_us);
    struct snapshot snapshot = {now_ms, last->waited_us + MAX(added_us, 0),
                                progress_latest(stats->progress)->sequence,
                                .transfers = journal_load(&journal->transfers_called)};
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        int64_t ms = (int64_t)journal_wait_ms(journal_load(&journal->waits[kind]));
        snapshot.wait_ms = MAX(snapshot.wait_ms, ms);
    }
    if (snapshot.collectives != last->collectives) stats->started_ms = now_ms;
    if (snapshot.transfers != last->transfers) stats->transfer_ms = now_ms;
    if (stats->started_ms == now_ms || stats->transfer_ms == now_ms || added_us > 0)
        stats->active_ms = now_ms;
    history_add(&stats->history, &snapshot);
}

void stats_tick(struct stats *stats, int64_t now_ms) {
    take_snapshot(stats, now_ms);
    int64_t interval_ms = MAX((now_ms - stats->opened_ms) / 2, SHORTEST_METER_MS);
    if (now_ms < stats->metered_ms[1] + MIN(interval_ms, LONGEST_METER_MS)) return;
    stats->metered_ms[0] = stats->metered_ms[1];
    stats->metered_ms[1] = now_ms;
    for (struct meter *meter = stats->meters; meter; meter = meter->next) {
        meter->snapshot_bytes[0] = meter->snapshot_bytes[1];
        meter->snapshot_bytes[1] = meter->bytes;
    }
}

struct meter *stats_find_meter(struct stats *stats, int peer, bool is_sending,
                               const char *transport) {
    pthread_mutex_lock(&stats->context->lock);
    struct meter **place = &stats->meter_of_rank[peer];
    if (!*place && SYSTEM_ALLOCATE(*place, 1) == COMM_SUCCESS) {
        **place = (struct meter){.next = stats->meters, .peer = peer, .is_sending = is_sending};
        snprintf((*place)->transport, sizeof(*place)->transport, "%s", transport);
        stats->meters = *place;
    }
    struct meter *meter = *place;
    pthread_mutex_unlock(&stats->context->lock);
    return meter;
}

/* A training loop makes the same calls in every step. */
static uint32_t find_period(const struct journal *journal, uint64_t latest) {
    uint64_t signatures[JOURNAL_DEPTH];
    uint32_t count = MIN(
        latest / 2,
        JOURNAL_DEPTH -
            JOURNAL_DEPTH / 8); /* The oldest entries of the journal may have been overwritten. */
    for (uint32_t age = 0; age < count; age++)
        signatures[age] = journal_load(&journal->started[(latest - age) % JOURNAL_DEPTH].signature)
                          << 5;
    for (uint32_t period = 1; 2 * period <= count; period++)
        if (memcmp(signatures, signatures + period, (count - period) * sizeof *signatures) == 0)
            return period;
    return 0;
}

static void report_waits(const struct stats *stats, struct rank_report *report, int64_t now_ms) {
    const struct journal *journal = stats->context->journal;
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        report->waits[kind] = journal_load(&journal->waits[kind]);
    if (report->waits[WAIT_COLLECTIVE])
        report->gpu_permille = journal_load(&journal->gpu_permille[0]);
    if (report->waits[WAIT_SEND] || report->waits[WAIT_RECEIVE] || report->waits[WAIT_SIGNAL])
        report->gpu_permille += journal_load(&journal->gpu_permille[1]);
    int awaited = gather_awaited_rank(stats->gather);
    if (awaited != NO_RANK)
        report->waits[WAIT_GATHER] =
            journal_pack_wait(awaited, now_ms - gather_started_ms(stats->gather));
}

static int compare_floats(const void *left, const void *right) {
    return (*(const float *)left > *(const float *)right) -
           (*(const float *)left < *(const float *)right);
}

static comm_result_t report_link(const struct meter *meter, float window_s, struct buffer *links) {
    float speeds[METER_SAMPLES];
    uint32_t count = MIN(meter->sample_count, METER_SAMPLES);
    for (uint32_t i = 0; i < count; i++) speeds[i] = meter->speeds[i];
    qsort(speeds, count, sizeof *speeds, compare_floats);
    struct link_report link = {meter->peer, meter->is_sending, "",
                               (float)(meter->bytes - meter->snapshot_bytes[0]) / window_s,
                               count >= METER_SAMPLES / 3 ? speeds[count / 3] : 0};
    memcpy(link.transport, meter->transport, sizeof link.transport);
    return buffer_append(links, &link, sizeof link);
}

static float seconds_since(int64_t then_ms, int64_t now_ms) {
    return (float)MAX(now_ms - then_ms, 1) / 1000;
}

static void report_recovery(const struct stats *stats, struct rank_report *report, int64_t now_ms) {
    const struct context *context = stats->context;
    const struct notice *loss = losses_first(stats->losses);
    struct membership_status membership = membership_status(stats->membership);
    report->lost = loss && loss->result != LOSS_BY_REVOKE ? loss->rank : NO_RANK;
    report->age_s = seconds_since(stats->opened_ms, now_ms);
    int64_t trouble_ms = MIN(loss ? losses_first_ms(stats->losses) : NEVER,
                             context->failed_ms ? context->failed_ms : NEVER);
    if (trouble_ms != NEVER) report->trouble_s = seconds_since(trouble_ms, now_ms);
    report->is_blocked =
        journal_is_blocked(context->journal) && !journal_load(&context->journal->abort);
    report->is_closed = loss && losses_first_is_deliberate(stats->losses) &&
                        !journal_load(&context->journal->first_failed);
    report->is_replaced =
        membership.changed_ms && (report->failure || stats->active_ms <= membership.changed_ms);
    report->is_growing = membership.is_growing;
    if (membership.waiting_ms)
        report->waits[WAIT_MEMBERSHIP] = journal_pack_wait(
            membership.awaited_rank == NO_RANK ? context->rank : membership.awaited_rank,
            now_ms - membership.waiting_ms);
}

comm_result_t stats_report(struct stats *stats, struct buffer *ranks, struct buffer *links) {
    const struct failure *failure = stats->context->failure;
    const struct journal *journal = stats->context->journal;
    const struct operation *latest = progress_refresh(stats->progress);
    int64_t now_ms = system_now_ms();
    uint64_t called = journal_load(&journal->collectives_called);
    stats_tick(stats, now_ms);
    struct rank_report report = {.comm_hash = failure->rank_table->comm_hash,
                                 .identity =
                                     *rank_table_find(failure->rank_table, stats->context->rank),
                                 .rank = stats->context->rank,
                                 .nranks = stats->context->nranks,
                                 .failure = failure_result(failure),
                                 .latest = journal_pack_operation(latest),
                                 .previous = progress_of_previous(stats->progress),
                                 .gathers = gather_count(stats->gather),
                                 .is_held_up = called > latest->sequence,
                                 .latest_s = seconds_since(stats->started_ms, now_ms),
                                 .transfer_s = seconds_since(stats->transfer_ms, now_ms),
                                 .idle_s = seconds_since(stats->active_ms, now_ms),
                                 .transfer_peers = journal_load(&journal->transfer_peers),
                                 .period = find_period(journal, latest->sequence)};
    memcpy(report.label, failure->rank_table->label, sizeof report.label);
    history_report(&stats->history, &report);
    report_recovery(stats, &report, now_ms);
    first_nan_report(stats->nan, &report);
    if (report.failure)
        text_append_printable(report.text, sizeof report.text, failure->message);
    else
        report_waits(stats, &report, now_ms);
    for (const struct meter *meter = stats->meters; meter; meter = meter->next, report.link_count++)
        COMM_TRY(report_link(meter, seconds_since(stats->metered_ms[0], now_ms), links));
    return buffer_append(ranks, &report, sizeof report);
}
