#include "job.h"
#include "control/describe.h"
#include "control/status/root_cause.h"
#include <err.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *const job_state_names[STATE_COUNT] = {"working", "waiting", "idle", "failed",
                                                  "unknown", "silent",  "left", "dead"};

static const float IDLE_AFTER_S = 1;

/* A rank is late if it works longer than the median rank by the first share, and the difference is
 * at least the second share of all time. */
static const float LATE_BY = 0.05F, LEAST_LATE_SHARE = 0.01F;
static const float LEAST_WINDOW_S = 10; /* This is needed if the length of a step is unknown. */

/* A link is slow if the median link is this many times quicker, and it is busy for at least this
 * share of the time. */
static const float SLOW_BY = 3, LEAST_BUSY_SHARE = 0.05F;

/* Adds room for one more item, in doubling steps. */
static void *grow(void *items, int count, size_t item_bytes) {
    if (count & (count - 1)) return items;
    items = reallocarray(items, count ? 2 * count : 1, item_bytes);
    if (!items) err(3, NULL);
    return items;
}

static void take_member(struct job *job, struct status_member *member) {
    if (!member || member->is_listed) return;
    member->is_listed = true;
    job->ranks = grow(job->ranks, job->rank_count, sizeof *job->ranks);
    job->ranks[job->rank_count++] = (struct rank_row){.member = member};
}

static void take_links(struct job *job, const struct status_rank *place) {
    for (const struct link_report *link = place->links;
         link < place->links + place->report->link_count; link++) {
        const struct status_member *peer =
            place->group->ranks[(unsigned)link->peer % place->group->nranks].member;
        if (!peer || !(link->bytes_s > 0)) continue;
        job->links = grow(job->links, job->link_count, sizeof *job->links);
        job->links[job->link_count++] =
            (struct link_row){.from = link->is_sending ? place->member : peer,
                              .to = link->is_sending ? peer : place->member,
                              .label = place->report->label,
                              .report = link};
    }
}

static void take_group(struct job *job, struct status_group *group) {
    if (group->is_listed) return;
    group->is_listed = true;
    job->group_count++;
    for (const struct status_rank *place = group->ranks; place < group->ranks + group->nranks;
         place++) {
        take_member(job, place->member);
        if (!place->report) continue;
        take_links(job, place);
        int lost = place->report->lost;
        if (lost >= 0 && lost < group->nranks && group->ranks[lost].member)
            group->ranks[lost].member->is_lost = true;
    }
}

/* ---- Each rank ---- */

static float wait_s(const struct status_rank *place) {
    int kind = place ? root_cause_longest_wait(place->report) : -1;
    return kind < 0 ? 0 : (float)journal_wait_ms(place->report->waits[kind]) / 1000;
}

static void measure(struct rank_row *row, const struct rank_report *report) {
    row->is_measured |= report->collectives || report->transfers || report->waited_s > 0;
    row->wait_share = fminf(row->wait_share + report->waited_s / report->window_s, 1);
    row->window_s = fmaxf(row->window_s, report->window_s);
    if (!report->period || report->collectives < 2 * report->period) return;
    float steps = (float)report->collectives / (float)report->period;
    bool has_halted = report->latest_s > report->window_s / steps;
    row->step_s =
        fmaxf(row->step_s, (report->window_s - (has_halted ? report->latest_s : 0)) / steps);
}

static void describe_activity(struct rank_row *row) {
    const struct status_rank *failed = NULL, *waiting = NULL, *latest = NULL;
    struct operation call, latest_call = {0};
    float idle_s = INFINITY;
    for (const struct status_rank *place = row->member->ranks; place; place = place->next) {
        const struct rank_report *report = place->report;
        if (!report) continue;
        measure(row, report);
        idle_s = fminf(idle_s, report->idle_s);
        if (report->failure && report->failure != COMM_ERROR_ABORTED) failed = place;
        if (wait_s(place) > wait_s(waiting)) waiting = place;
        if (journal_unpack_entry(report->latest, &call) && call.sequence &&
            (!latest || report->latest_s < latest->report->latest_s)) {
            latest = place;
            latest_call = call;
        }
    }
    row->state = failed                  ? STATE_FAILED
                 : waiting               ? STATE_WAITING
                 : isinf(idle_s)         ? STATE_LEFT
                 : idle_s < IDLE_AFTER_S ? STATE_WORKING
                                         : STATE_IDLE;
    row->place = failed ? failed : waiting ? waiting : latest;
    if (waiting) {
        root_cause_describe_wait(waiting, root_cause_longest_wait(waiting->report), row->operation,
                                 sizeof row->operation);
        row->operation_s = wait_s(waiting);
    } else if (latest) {
        describe_operation(&latest_call, row->operation, sizeof row->operation);
        text_append(row->operation, sizeof row->operation, " on %s", latest->report->label);
        row->operation_s = latest->report->latest_s;
    }
}

static void describe_rank(struct rank_row *row) {
    enum process_state state = row->member->process->state;
    if (state == PROCESS_ANSWERED)
        describe_activity(row);
    else if (row->member->is_lost)
        row->state = STATE_DEAD;
    else
        row->state = state == PROCESS_SILENT ? STATE_SILENT
                     : state == PROCESS_GONE ? STATE_LEFT
                                             : STATE_UNKNOWN;
}

/* ---- Ranks and links beside each other ---- */

static int compare_floats(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* Returns the upper median, so that the better of two values counts. Returns zero for no values. */
static float median(float *values, int count) {
    qsort(values, count, sizeof *values, compare_floats);
    return count ? values[count / 2] : 0;
}

/* All ranks take the same time for a step, so one that works longer waits less. A window does not
 * hold whole steps, which alone can make a rank look late by one of them. */
static void find_late_ranks(struct job *job, float *values) {
    const struct rank_row *end = job->ranks + job->rank_count;
    int count = 0;
    for (const struct rank_row *row = job->ranks; row < end; row++)
        if (row->step_s > 0) values[count++] = row->step_s;
    job->step_s = median(values, count);
    count = 0;
    for (const struct rank_row *row = job->ranks; row < end; row++)
        if (row->is_measured) values[count++] = row->wait_share;
    float usual_wait_share = median(values, count);
    for (struct rank_row *row = job->ranks; row < end; row++) {
        if (!row->is_measured) continue;
        row->late_share = fmaxf(usual_wait_share - row->wait_share, 0);
        float uncertainty = job->step_s > 0                  ? job->step_s / row->window_s
                            : row->window_s < LEAST_WINDOW_S ? INFINITY
                                                             : 0;
        row->is_late =
            row->late_share > LEAST_LATE_SHARE &&
            row->late_share > fmaxf(LATE_BY, 1.5F * uncertainty) * (1 - usual_wait_share);
    }
}

static void find_slow_links(struct job *job, float *values) {
    const struct link_row *end = job->links + job->link_count;
    for (struct link_row *link = job->links; link < end; link++) {
        const struct link_report *report = link->report;
        bool is_as_before =
            link > job->links && strcmp(link[-1].report->transport, report->transport) == 0;
        int count = 0;
        for (const struct link_row *other = job->links; other < end && !is_as_before; other++)
            if (other->report->speed > 0 &&
                strcmp(other->report->transport, report->transport) == 0)
                values[count++] = other->report->speed;
        link->usual_speed = is_as_before ? link[-1].usual_speed : median(values, count);
        link->is_slow = report->speed > 0 && report->speed * SLOW_BY < link->usual_speed &&
                        report->bytes_s > LEAST_BUSY_SHARE * report->speed;
    }
}

static int compare_ranks(const void *left, const void *right) {
    const struct rank_identity *a = &((const struct rank_row *)left)->member->identity,
                               *b = &((const struct rank_row *)right)->member->identity;
    return (a->job_rank > b->job_rank) - (a->job_rank < b->job_rank);
}

static int compare_links(const void *left, const void *right) {
    float a = ((const struct link_row *)left)->report->speed,
          b = ((const struct link_row *)right)->report->speed;
    return compare_floats(&(float){a > 0 ? a : INFINITY}, &(float){b > 0 ? b : INFINITY});
}

void job_summarize(struct job *job, struct status_member *first) {
    *job = (struct job){0};
    take_member(job, first);
    for (int i = 0; i < job->rank_count; i++)
        for (const struct status_rank *place = job->ranks[i].member->ranks; place;
             place = place->next)
            take_group(job, place->group);
    for (int i = 0; i < job->rank_count; i++) describe_rank(&job->ranks[i]);
    if (job->ranks) qsort(job->ranks, job->rank_count, sizeof *job->ranks, compare_ranks);
    if (job->links) qsort(job->links, job->link_count, sizeof *job->links, compare_links);
    float *values = calloc(job->rank_count + job->link_count + 1, sizeof *values);
    if (!values) err(3, NULL);
    find_late_ranks(job, values);
    find_slow_links(job, values);
    free(values);
}

void job_free(struct job *job) {
    free(job->ranks);
    free(job->links);
}
