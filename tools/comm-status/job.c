#include "job.h"
#include "control/describe.h"
#include "control/status/root_cause.h"
#include "median.h"
#include <err.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *const job_state_names[STATE_COUNT] = {"working", "waiting", "idle", "failed",
                                                  "unknown", "silent",  "left", "dead"};

static const float IDLE_AFTER_S = 1;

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

static bool is_healthy(const struct status_rank *place) {
    return place->report && !place->group->is_in_init && !(place->report->trouble_s > 0);
}

/* The rank has made another communicator since this one broke, or has others and has closed it. */
static bool has_gone_on(const struct status_rank *place) {
    for (const struct status_rank *other = place->member->ranks; other; other = other->next)
        if (is_healthy(other) &&
            (place->report->is_closed || other->report->age_s < place->report->trouble_s))
            return true;
    return false;
}

static bool is_left_over(const struct status_group *group) {
    bool is_left = false, is_blocked = false;
    for (const struct status_rank *place = group->ranks; place < group->ranks + group->nranks;
         place++) {
        const struct rank_report *report = place->report;
        if (!report) continue;
        if (report->is_replaced && report->failure) return true;
        is_left |= report->is_replaced || has_gone_on(place);
        is_blocked |= report->is_blocked;
    }
    return is_left && !is_blocked;
}

static void take_group(struct job *job, struct status_group *group) {
    if (group->is_listed) return;
    group->is_listed = true;
    group->is_left_over = is_left_over(group);
    job->groups = grow(job->groups, job->group_count, sizeof(struct status_group *));
    job->groups[job->group_count++] = group;
    for (const struct status_rank *place = group->ranks; place < group->ranks + group->nranks;
         place++) {
        take_member(job, place->member);
        if (!place->report) continue;
        if (!group->is_left_over) take_links(job, place);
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

static float latest_call_s(const struct rank_report *report) {
    struct operation call;
    bool has_collective = journal_unpack_entry(report->latest, &call) && call.sequence;
    return fminf(has_collective ? report->latest_s : INFINITY,
                 report->transfer_peers ? report->transfer_s : INFINITY);
}

static void describe_latest_call(struct rank_row *row, const struct rank_report *report) {
    struct operation call;
    row->operation_s = latest_call_s(report);
    if (journal_unpack_entry(report->latest, &call) && report->latest_s == row->operation_s)
        describe_operation(&call, row->operation, sizeof row->operation);
    else
        text_append(row->operation, sizeof row->operation, "point-to-point calls");
    text_append(row->operation, sizeof row->operation, " on %s", report->label);
}

/* A rank that waits although a communicator of its own has failed is recovering from that. */
static void describe_activity(struct rank_row *row) {
    const struct status_rank *failed = NULL, *waiting = NULL, *latest = NULL;
    float latest_s = INFINITY;
    row->idle_s = INFINITY;
    for (const struct status_rank *place = row->member->ranks; place; place = place->next) {
        const struct rank_report *report = place->report;
        if (!report) continue;
        if (wait_s(place) > wait_s(waiting)) waiting = place;
        if (place->group->is_in_init || (place->group->is_left_over && !row->is_former)) continue;
        row->idle_s = fminf(row->idle_s, report->idle_s);
        row->usual_wait_s = fmaxf(row->usual_wait_s, report->usual_wait_s);
        row->has_transfers |= report->transfers != 0;
        if (report->failure && report->failure != COMM_ERROR_ABORTED) failed = place;
        if (latest_call_s(report) < latest_s) latest = place;
        latest_s = fminf(latest_s, latest_call_s(report));
    }
    int kind = waiting ? root_cause_longest_wait(waiting->report) : -1;
    if (kind > WAIT_GATHER) failed = NULL;
    row->state = failed                       ? STATE_FAILED
                 : waiting                    ? STATE_WAITING
                 : isinf(row->idle_s)         ? STATE_LEFT
                 : row->idle_s < IDLE_AFTER_S ? STATE_WORKING
                                              : STATE_IDLE;
    row->place = failed ? failed : waiting ? waiting : latest;
    if (waiting) {
        root_cause_describe_wait(waiting, kind, row->operation, sizeof row->operation);
        row->operation_s = wait_s(waiting);
    } else if (latest) {
        describe_latest_call(row, latest->report);
    }
}

static void describe_rank(struct rank_row *row) {
    row->is_former = true;
    for (const struct status_rank *place = row->member->ranks; place; place = place->next)
        row->is_former &= place->group->is_left_over;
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

/* ---- Links beside each other ---- */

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
    for (int i = 0; i < job->rank_count; i++) job->ranks[i].member->row = i;
    if (job->links) qsort(job->links, job->link_count, sizeof *job->links, compare_links);
    float *values = calloc(job->link_count + 1, sizeof *values);
    if (!values) err(3, NULL);
    find_slow_links(job, values);
    free(values);
}

void job_free(struct job *job) {
    free(job->ranks);
    free(job->links);
    free(job->groups);
}
