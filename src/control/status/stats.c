/* Keeps a rank's recent past, and makes its report. */
#include "base/system.h"
#include "base/text.h"
#include "control/control.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { SHORTEST_TALLY_MS = 200, LONGEST_TALLY_MS = 30000 };

/* The journal's count wraps, and a GPU's stores to it may pass each other. */
static struct tally tally_now(struct bootstrap *peers, int64_t now_ms) {
    const struct journal *journal = peers->owner.journal;
    struct ledger *ledger = &peers->ledger;
    int32_t added_us = (int32_t)(journal_load(&journal->waited_us) - ledger->seen.waited_us);
    struct tally tally = {now_ms, ledger->seen.waited_us + MAX(added_us, 0),
                          peers->watchdog.latest.sequence,
                          journal_load(&journal->transfers_called)};
    if (tally.collectives != ledger->seen.collectives) ledger->started_ms = now_ms;
    if (ledger->started_ms == now_ms || added_us > 0 || tally.transfers != ledger->seen.transfers)
        ledger->active_ms = now_ms;
    return ledger->seen = tally;
}

/* Tallies grow further apart, so the window leaves the start of the job behind, and in the end
 * covers 30 to 60 s. */
void ledger_tick(struct bootstrap *peers, int64_t now_ms) {
    struct ledger *ledger = &peers->ledger;
    struct tally tally = tally_now(peers, now_ms);
    if (!ledger->opened_ms) {
        ledger->opened_ms = ledger->active_ms = now_ms;
        ledger->tallies[0] = ledger->tallies[1] = tally;
    }
    int64_t interval_ms = MAX((now_ms - ledger->opened_ms) / 2, SHORTEST_TALLY_MS);
    if (now_ms < ledger->tallies[1].ms + MIN(interval_ms, LONGEST_TALLY_MS)) return;
    ledger->tallies[0] = ledger->tallies[1];
    ledger->tallies[1] = tally;
    for (struct meter *meter = ledger->meters; meter; meter = meter->next) {
        meter->snapshot_bytes[0] = meter->snapshot_bytes[1];
        meter->snapshot_bytes[1] = meter->bytes;
    }
}

struct meter *bootstrap_find_meter(struct bootstrap *peers, int peer, bool is_sending,
                                   const char *transport) {
    pthread_mutex_lock(&peers->lock);
    struct meter **place = &peers->approaches[peer].meter;
    if (!*place && SYSTEM_ALLOCATE(*place, 1) == COMM_SUCCESS) {
        **place =
            (struct meter){.next = peers->ledger.meters, .peer = peer, .is_sending = is_sending};
        snprintf((*place)->transport, sizeof(*place)->transport, "%s", transport);
        peers->ledger.meters = *place;
    }
    struct meter *meter = *place;
    pthread_mutex_unlock(&peers->lock);
    return meter;
}

void ledger_free(struct bootstrap *peers) {
    for (struct meter *meter; (meter = peers->ledger.meters); free(meter))
        peers->ledger.meters = meter->next;
}

/* A training loop makes the same calls in every step. */
static uint32_t find_period(const struct journal *journal, uint64_t latest) {
    uint64_t signatures[JOURNAL_DEPTH];
    uint32_t count = MIN(latest / 2, JOURNAL_DEPTH - JOURNAL_DEPTH / 8); /* the rest may be newer */
    for (uint32_t age = 0; age < count; age++)
        signatures[age] = journal_load(&journal->started[(latest - age) % JOURNAL_DEPTH].signature)
                          << 5;
    for (uint32_t period = 1; 2 * period <= count; period++)
        if (memcmp(signatures, signatures + period, (count - period) * sizeof *signatures) == 0)
            return period;
    return 0;
}

static void report_waits(const struct bootstrap *peers, struct rank_report *report,
                         int64_t now_ms) {
    const struct journal *journal = peers->owner.journal;
    uint64_t longest_ms = 0;
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        report->waits[kind] = journal_load(&journal->waits[kind]);
        longest_ms = MAX(longest_ms, journal_wait_ms(report->waits[kind]));
    }
    /* A GPU adds a wait when it ends. */
    if (report->actor.gpu) report->waited_s += (float)longest_ms / 1000;
    if (report->waits[WAIT_COLLECTIVE])
        report->gpu_permille = journal_load(&journal->gpu_permille[0]);
    if (report->waits[WAIT_SEND] || report->waits[WAIT_RECEIVE])
        report->gpu_permille += journal_load(&journal->gpu_permille[1]);
    if (peers->gather.is_running && peers->gather.level < peers->levels)
        report->waits[WAIT_GATHER] = journal_pack_wait(peers->ahead[peers->gather.level]->peer,
                                                       now_ms - peers->gather.started_ms);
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

comm_result_t ledger_report(struct bootstrap *peers, struct buffer *ranks, struct buffer *links) {
    const struct failure *failure = peers->owner.failure;
    const struct ledger *ledger = &peers->ledger;
    const struct operation *latest = &peers->watchdog.latest;
    int64_t now_ms = system_now_ms();
    uint64_t called = journal_load(&peers->owner.journal->collectives_called);
    watchdog_find_latest(peers);
    ledger_tick(peers, now_ms);
    const struct tally *now = &ledger->seen, *then = ledger->tallies;
    bool has_lost = peers->loss.result && peers->loss.result != COMM_ERROR_ABORTED;
    struct rank_report report = {.identity = failure->roster->identity,
                                 .actor = *roster_actor(failure->roster, peers->rank),
                                 .rank = peers->rank,
                                 .nranks = peers->nranks,
                                 .failure = failure_result(failure),
                                 .lost = has_lost ? peers->loss.rank : NO_RANK,
                                 .latest = journal_pack_operation(latest),
                                 .gathers = peers->gather.count,
                                 .is_held_up = called > latest->sequence,
                                 .latest_s = (float)(now_ms - ledger->started_ms) / 1000,
                                 .idle_s = (float)(now_ms - ledger->active_ms) / 1000,
                                 .window_s = (float)MAX(now_ms - then->ms, 1) / 1000,
                                 .waited_s = (float)(now->waited_us - then->waited_us) / 1e6F,
                                 .collectives = now->collectives - then->collectives,
                                 .transfers = now->transfers - then->transfers,
                                 .period = find_period(peers->owner.journal, latest->sequence)};
    memcpy(report.label, failure->roster->label, sizeof report.label);
    if (report.failure)
        text_append_printable(report.failure_text, sizeof report.failure_text, failure->message);
    else
        report_waits(peers, &report, now_ms);
    for (const struct meter *meter = ledger->meters; meter;
         meter = meter->next, report.link_count++)
        COMM_TRY(report_link(meter, report.window_s, links));
    return buffer_append(ranks, &report, sizeof report);
}
