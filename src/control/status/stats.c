#include "control/status/stats.h"
#include "base/system.h"
#include "base/text.h"
#include "control/status/report.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { SHORTEST_SNAPSHOT_MS = 200, LONGEST_SNAPSHOT_MS = 30000 };

/* The rank's counts since init, as they were at one time. */
struct snapshot {
    int64_t ms;
    uint64_t waited_us, collectives, transfers;
};

struct stats {
    struct context *context;
    struct progress *progress;
    const struct gather *gather;
    const struct losses *losses;
    struct snapshot seen;         /* These are the counts at the latest tick. */
    struct snapshot snapshots[2]; /* These are earlier counts. The first begins the window. */
    int64_t opened_ms;            /* The first tick was at this time. */
    int64_t started_ms;           /* The latest collective was first seen at this time. */
    int64_t active_ms;            /* The rank last showed any sign of work at this time. */
    struct meter *meters;         /* This lists all meters. */
    struct meter **meter_of_rank;
};

comm_result_t stats_create(struct stats **created, struct context *context,
                           struct progress *progress, const struct gather *gather,
                           const struct losses *losses) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct stats){context, progress, gather, .losses = losses};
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
static struct snapshot take_snapshot(struct stats *stats, int64_t now_ms) {
    const struct journal *journal = stats->context->journal;
    int32_t added_us = (int32_t)(journal_load(&journal->waited_us) - stats->seen.waited_us);
    struct snapshot snapshot = {now_ms, stats->seen.waited_us + MAX(added_us, 0),
                                progress_latest(stats->progress)->sequence,
                                journal_load(&journal->transfers_called)};
    if (snapshot.collectives != stats->seen.collectives) stats->started_ms = now_ms;
    if (stats->started_ms == now_ms || added_us > 0 || snapshot.transfers != stats->seen.transfers)
        stats->active_ms = now_ms;
    return stats->seen = snapshot;
}

/* Snapshots are taken further and further apart. So the window soon leaves the start of the job
 * behind, and in the end covers 30 to 60 s. */
void stats_tick(struct stats *stats, int64_t now_ms) {
    struct snapshot snapshot = take_snapshot(stats, now_ms);
    if (!stats->opened_ms) {
        stats->opened_ms = stats->active_ms = now_ms;
        stats->snapshots[0] = stats->snapshots[1] = snapshot;
    }
    int64_t interval_ms = MAX((now_ms - stats->opened_ms) / 2, SHORTEST_SNAPSHOT_MS);
    if (now_ms < stats->snapshots[1].ms + MIN(interval_ms, LONGEST_SNAPSHOT_MS)) return;
    stats->snapshots[0] = stats->snapshots[1];
    stats->snapshots[1] = snapshot;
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
    uint64_t longest_ms = 0;
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        report->waits[kind] = journal_load(&journal->waits[kind]);
        longest_ms = MAX(longest_ms, journal_wait_ms(report->waits[kind]));
    }
    /* A GPU adds a wait to its count only when the wait ends. */
    if (report->identity.gpu) report->waited_s += (float)longest_ms / 1000;
    if (report->waits[WAIT_COLLECTIVE])
        report->gpu_permille = journal_load(&journal->gpu_permille[0]);
    if (report->waits[WAIT_SEND] || report->waits[WAIT_RECEIVE])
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

comm_result_t stats_report(struct stats *stats, struct buffer *ranks, struct buffer *links) {
    const struct failure *failure = stats->context->failure;
    const struct operation *latest = progress_refresh(stats->progress);
    int64_t now_ms = system_now_ms();
    uint64_t called = journal_load(&stats->context->journal->collectives_called);
    stats_tick(stats, now_ms);
    const struct snapshot *now = &stats->seen, *then = stats->snapshots;
    const struct notice *loss = losses_first(stats->losses);
    bool has_lost = loss && loss->result != LOSS_BY_REVOKE;
    struct rank_report report = {.comm_hash = failure->rank_table->comm_hash,
                                 .identity =
                                     *rank_table_find(failure->rank_table, stats->context->rank),
                                 .rank = stats->context->rank,
                                 .nranks = stats->context->nranks,
                                 .failure = failure_result(failure),
                                 .lost = has_lost ? loss->rank : NO_RANK,
                                 .latest = journal_pack_operation(latest),
                                 .previous = progress_of_previous(stats->progress),
                                 .gathers = gather_count(stats->gather),
                                 .is_held_up = called > latest->sequence,
                                 .latest_s = (float)(now_ms - stats->started_ms) / 1000,
                                 .idle_s = (float)(now_ms - stats->active_ms) / 1000,
                                 .window_s = (float)MAX(now_ms - then->ms, 1) / 1000,
                                 .waited_s = (float)(now->waited_us - then->waited_us) / 1e6F,
                                 .collectives = now->collectives - then->collectives,
                                 .transfers = now->transfers - then->transfers,
                                 .period = find_period(stats->context->journal, latest->sequence)};
    memcpy(report.label, failure->rank_table->label, sizeof report.label);
    if (report.failure)
        text_append_printable(report.failure_text, sizeof report.failure_text, failure->message);
    else
        report_waits(stats, &report, now_ms);
    for (const struct meter *meter = stats->meters; meter; meter = meter->next, report.link_count++)
        COMM_TRY(report_link(meter, report.window_s, links));
    return buffer_append(ranks, &report, sizeof report);
}
