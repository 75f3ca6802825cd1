#include "control/status/history.h"
#include <sys/param.h>

enum {
    SHORTEST_CLASS_MS = 125,
    MEMORY_MS = 60000, /* A span is remembered this long, or for ten times its length. */
    PAUSE_MS = 1000,   /* An unusual gap of this length is a pause. */
    SHORTEST_INTERVAL_MS = 40,
    LONGEST_INTERVAL_MS = 1500,
    SHORTEST_WINDOW_MS = 1500,
};

static void note_span(struct recurrence *recurrence, int64_t ms, int64_t now_ms) {
    for (int i = 0; i < LENGTH_CLASSES && ms >= SHORTEST_CLASS_MS << i; i++) {
        recurrence->latest[i][0] = recurrence->latest[i][1];
        recurrence->latest[i][1].ended_ms = now_ms;
        recurrence->latest[i][1].ms = ms;
    }
}

/* The greatest length that has come twice of late, or zero. */
static int64_t usual_ms(const struct recurrence *recurrence, int64_t now_ms) {
    for (int i = LENGTH_CLASSES - 1; i >= 0; i--) {
        int64_t ms = MIN(recurrence->latest[i][0].ms, recurrence->latest[i][1].ms);
        if (ms && now_ms < recurrence->latest[i][0].ended_ms + MAX(MEMORY_MS, 10 * ms)) return ms;
    }
    return 0;
}

/* As usual_ms, less the gaps that have stopped coming, such as those of a job's first steps. They
 * ended before the window, and the rank has since run for twice as long as it did between them. */
static int64_t usual_gap_ms(const struct history *history, int64_t window_start_ms) {
    struct recurrence gaps = history->gaps;
    for (int i = 0; i < LENGTH_CLASSES; i++) {
        int64_t ended_ms = gaps.latest[i][1].ended_ms;
        int64_t between_ms = ended_ms - gaps.latest[i][1].ms - gaps.latest[i][0].ended_ms;
        if (ended_ms < window_start_ms && history->now.ms > ended_ms + 2 * between_ms)
            gaps.latest[i][1].ms = 0;
    }
    return usual_ms(&gaps, history->now.ms);
}

/* All ranks see the same pause, whether they wait in it or cause it. What came before it says
 * nothing of who is slow now. */
static void note_progress(struct history *history, int64_t now_ms) {
    int64_t gap_ms = history->now.ms - history->progress_ms;
    if (gap_ms >= MAX(PAUSE_MS, 3 * usual_ms(&history->gaps, now_ms))) {
        history->sample_count = 0;
        history->begun_ms = now_ms;
        history->pause_ms = gap_ms;
    }
    note_span(&history->gaps, gap_ms, now_ms);
    history->progress_ms = now_ms;
}

/* Samples are taken further and further apart. So the window soon leaves the start of the job
 * behind, and in the end covers 48 s. */
void history_add(struct history *history, const struct snapshot *snapshot) {
    const struct snapshot *last = &history->now;
    int64_t now_ms = snapshot->ms;
    if (!history->sample_count) history->now.ms = history->begun_ms = history->progress_ms = now_ms;
    bool has_wait_ended = snapshot->wait_ms < last->wait_ms / 2;
    if (has_wait_ended) note_span(&history->waits, last->wait_ms, now_ms);
    /* A GPU's host may make calls while the GPU waits. */
    if (has_wait_ended || snapshot->collectives != last->collectives ||
        (!snapshot->wait_ms && snapshot->waited_us != last->waited_us) ||
        (snapshot->wait_ms < PAUSE_MS && snapshot->transfers != last->transfers))
        note_progress(history, now_ms);
    history->now = *snapshot;
    int64_t interval_ms =
        MIN(MAX((now_ms - history->begun_ms) / 64, SHORTEST_INTERVAL_MS), LONGEST_INTERVAL_MS);
    if (history->sample_count && now_ms < history->samples->ms + interval_ms) return;
    memmove(history->samples + 1, history->samples, sizeof history->samples - sizeof *snapshot);
    history->samples[0] = *snapshot;
    history->sample_count = MIN(history->sample_count + 1, REPORT_SAMPLES);
}

/* A GPU adds a wait to its count only when the wait ends. */
static float waited_s(const struct snapshot *then, const struct snapshot *now, bool is_on_gpu) {
    int64_t us = (int64_t)(now->waited_us - then->waited_us);
    return (float)MAX(us + (is_on_gpu ? 1000 * (now->wait_ms - then->wait_ms) : 0), 0) / 1e6F;
}

void history_report(const struct history *history, struct rank_report *report) {
    const struct snapshot *now = &history->now, *first = history->samples;
    int64_t age_ms = now->ms - history->begun_ms;
    for (int i = 0; i < history->sample_count; i++) {
        const struct snapshot *then = &history->samples[i];
        if (i && now->ms - then->ms > MAX(SHORTEST_WINDOW_MS, age_ms * 3 / 5)) break;
        first = then;
        report->samples[i] = (struct wait_sample){(float)(now->ms - then->ms) / 1000,
                                                  waited_s(then, now, report->identity.gpu)};
    }
    report->window_s = (float)MAX(now->ms - first->ms, 1) / 1000;
    report->waited_s = waited_s(first, now, report->identity.gpu);
    report->has_paused = history->pause_ms != 0;
    report->collectives = now->collectives - first->collectives;
    report->transfers = now->transfers - first->transfers;
    report->usual_wait_s = (float)usual_ms(&history->waits, now->ms) / 1000;
    /* The pause may yet turn out to be the first of a pipeline's bubbles. */
    int64_t gap_ms = MAX(usual_gap_ms(history, first->ms), now->ms - history->progress_ms);
    if (!report->period && age_ms < 2 * history->pause_ms) gap_ms = MAX(gap_ms, history->pause_ms);
    report->gap_s = (float)gap_ms / 1000;
}
