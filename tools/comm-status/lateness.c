/* The ranks of a team all take the same time for a step, so one that works longer waits less. */
#include "lateness.h"
#include "median.h"
#include <err.h>
#include <math.h>

/* A rank is late if it works longer than the median rank by the first share, and the difference is
 * at least the second share of all time. */
static const float LATE_BY = 0.05F, LEAST_LATE_SHARE = 0.01F, LEAST_WINDOW_S = 1;

/* Loads that vary from step to step make some rank late by chance. So the window is cut into
 * slices, and the difference must be this many times the standard error that they show. */
enum { SLICES = 8 };
static const float STANDARD_ERRORS = 5.5F;

/* A team of this size also shows what chance does, by how far its other ranks are apart. That still
 * works where long steps or a busy host make the slices uneven. */
enum { LARGE_TEAM = 8 };
static const float DEVIATIONS = 10;

#define FOR_EACH_PLACE(place, row)                                                                 \
    for (const struct status_rank *(place) = (row)->member->ranks; (place); (place) = (place)->next)

static bool is_active(const struct status_rank *place) {
    const struct rank_report *report = place->report;
    return report && !place->group->is_left_over &&
           (report->collectives || report->transfers || report->waited_s > 0);
}

/* ---- Teams ---- */

static int find_team(struct job *job, int row) {
    while (job->ranks[row].team != row)
        row = job->ranks[row].team = job->ranks[job->ranks[row].team].team;
    return row;
}

static void join(struct job *job, const struct status_rank *a, const struct status_rank *b) {
    int first = find_team(job, a->member->row), second = find_team(job, b->member->row);
    job->ranks[first > second ? first : second].team = first > second ? second : first;
    job->ranks[a->member->row].is_measured = job->ranks[b->member->row].is_measured = true;
}

/* Sends and receives join only their peers. Of windows and of graphs' sends only the waits are
 * seen, and the rank that all wait for may have none. */
static void join_ranks_of(struct job *job, const struct status_group *group) {
    const struct status_rank *end = group->ranks + group->nranks, *first = NULL, *by_bit[64] = {0};
    bool has_collectives = false, knows_peers = true;
    int active = 0;
    for (const struct status_rank *place = group->ranks; place < end; place++) {
        if (!is_active(place)) continue;
        active++;
        has_collectives |= place->report->collectives != 0;
        knows_peers &= place->report->transfer_peers != 0;
        first = first ? first : place;
        by_bit[(place - group->ranks) % 64] = place;
    }
    bool joins_all = has_collectives || (!knows_peers && 2 * active >= group->nranks);
    for (const struct status_rank *place = group->ranks; first && place < end; place++) {
        if (!is_active(place) && !(joins_all && place->report)) continue;
        join(job, place, joins_all || !knows_peers ? first : place);
        for (int bit = 0; bit < 64; bit++)
            if (by_bit[bit] && place->report->transfer_peers >> bit & 1)
                join(job, place, by_bit[bit]);
    }
}

static void find_teams(struct job *job) {
    for (int i = 0; i < job->rank_count; i++) job->ranks[i].team = i;
    for (int i = 0; i < job->group_count; i++) join_ranks_of(job, job->groups[i]);
    for (int i = 0; i < job->rank_count; i++) job->ranks[i].team = find_team(job, i);
}

/* ---- One rank ---- */

static float step_of(const struct rank_row *row) {
    float step_s = 0;
    FOR_EACH_PLACE(place, row) {
        const struct rank_report *report = place->report;
        if (!is_active(place) || !report->period || report->collectives < 2 * report->period)
            continue;
        float steps = (float)report->collectives / (float)report->period;
        bool has_halted = report->latest_s > report->window_s / steps;
        step_s = fmaxf(step_s, (report->window_s - (has_halted ? report->latest_s : 0)) / steps);
    }
    return step_s;
}

/* Before the report's window, the rank is taken to have waited as it did within it. */
static float waited_since(const struct rank_report *report, float ago_s) {
    struct wait_sample later = {0};
    for (const struct wait_sample *sample = report->samples;
         sample < report->samples + REPORT_SAMPLES; sample++) {
        if (!(sample->ago_s > later.ago_s)) continue;
        if (sample->ago_s >= ago_s)
            return later.waited_s + (sample->waited_s - later.waited_s) * (ago_s - later.ago_s) /
                                        (sample->ago_s - later.ago_s);
        later = *sample;
    }
    return later.ago_s > 0 ? later.waited_s * fminf(ago_s, report->age_s) / later.ago_s : 0;
}

static float share_waited(const struct rank_row *row, float from_ago_s, float to_ago_s) {
    float waited_s = 0;
    FOR_EACH_PLACE(place, row)
    if (is_active(place))
        waited_s += waited_since(place->report, from_ago_s) - waited_since(place->report, to_ago_s);
    return fmaxf(fminf(waited_s / (from_ago_s - to_ago_s), 1), 0);
}

/* ---- One team ---- */

struct team {
    struct rank_row **rows;
    int count;
    float *values; /* There is room for a value for each row. */
    float window_s;
    float cycle_s; /* The ranks' waits may take this long to repeat. */
    float mean_shares[SLICES];
};

static void find_window(struct team *team) {
    float since_pause_s = INFINITY;
    int known = 0;
    for (int i = 0; i < team->count; i++) {
        FOR_EACH_PLACE(place, team->rows[i]) {
            const struct rank_report *report = place->report;
            if (!is_active(place)) continue;
            team->window_s = fmaxf(team->window_s, report->window_s);
            team->cycle_s =
                fmaxf(team->cycle_s,
                      report->waited_s > LEAST_LATE_SHARE * report->window_s ? report->gap_s : 0);
            if (report->has_paused) since_pause_s = fminf(since_pause_s, report->window_s);
        }
        team->values[known] = step_of(team->rows[i]);
        known += team->values[known] > 0;
    }
    float step_s = median(team->values, known);
    for (int i = 0; i < team->count; i++) team->rows[i]->step_s = step_s;
    team->window_s = fmaxf(fminf(team->window_s, since_pause_s), 0.001F);
    team->cycle_s = fmaxf(team->cycle_s, step_s);
}

static float slice_share(const struct team *team, const struct rank_row *row, int slice) {
    float slice_s = team->window_s / SLICES;
    return share_waited(row, (float)(slice + 1) * slice_s, (float)slice * slice_s);
}

/* What delays all ranks alike is no noise, so each slice is taken beside the other ranks' mean. */
static float standard_error(const struct team *team, const struct rank_row *row) {
    float sum = 0, squares = 0;
    for (int slice = 0; slice < SLICES; slice++) {
        float difference = (slice_share(team, row, slice) - team->mean_shares[slice]) *
                           (float)team->count / (float)(team->count - 1);
        sum += difference;
        squares += difference * difference;
    }
    return sqrtf(fmaxf(squares - sum * sum / SLICES, 0) / (SLICES - 1) / SLICES);
}

/* A window does not hold whole steps, which alone can make a rank look late by one of them. */
static void compare_ranks(struct team *team) {
    find_window(team);
    for (int i = 0; i < team->count; i++) {
        team->values[i] = team->rows[i]->wait_share =
            share_waited(team->rows[i], team->window_s, 0);
        for (int slice = 0; slice < SLICES; slice++)
            team->mean_shares[slice] +=
                slice_share(team, team->rows[i], slice) / (float)team->count;
    }
    if (team->count < 2 || team->window_s < LEAST_WINDOW_S) return;
    float usual_share = median(team->values, team->count);
    const struct rank_row *usual = NULL;
    float squares = 0;
    for (int i = 0; i < team->count; i++) {
        if (team->rows[i]->wait_share == usual_share) usual = team->rows[i];
        squares += powf(team->rows[i]->wait_share - usual_share, 2);
        team->values[i] = standard_error(team, team->rows[i]);
    }
    float usual_error = median(team->values, team->count);
    float least = fmaxf(LEAST_LATE_SHARE,
                        fmaxf(LATE_BY, 1.5F * team->cycle_s / team->window_s) * (1 - usual_share));
    for (int i = 0; i < team->count; i++) {
        struct rank_row *row = team->rows[i];
        row->usual = usual;
        row->late_share = fmaxf(usual_share - row->wait_share, 0);
        float chance = STANDARD_ERRORS * fmaxf(usual_error, standard_error(team, row));
        float others = fmaxf(squares - powf(row->late_share, 2), 0);
        if (team->count >= LARGE_TEAM)
            chance = fminf(chance, DEVIATIONS * sqrtf(others / (float)(team->count - 2)));
        row->is_late = row->late_share > fmaxf(least, chance);
    }
}

static int compare_teams(const void *left, const void *right) {
    return (*(struct rank_row *const *)left)->team - (*(struct rank_row *const *)right)->team;
}

void lateness_find(struct job *job) {
    struct rank_row **rows = calloc(job->rank_count + 1, sizeof(struct rank_row *));
    float *values = calloc(job->rank_count + 1, sizeof *values);
    if (!rows || !values) err(3, NULL);
    find_teams(job);
    int count = 0, known = 0;
    for (int i = 0; i < job->rank_count; i++)
        if (job->ranks[i].is_measured) rows[count++] = &job->ranks[i];
    qsort(rows, count, sizeof(struct rank_row *), compare_teams);
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && rows[end]->team == rows[first]->team) end++;
        compare_ranks(&(struct team){rows + first, end - first, .values = values});
    }
    for (int i = 0; i < count; i++)
        if (rows[i]->step_s > 0) values[known++] = rows[i]->step_s;
    job->step_s = median(values, known);
    free(rows);
    free(values);
}
