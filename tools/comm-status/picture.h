/* One job, as comm-status shows it: its ranks, its links and a verdict. */
#ifndef TOOLS_COMM_STATUS_PICTURE_H
#define TOOLS_COMM_STATUS_PICTURE_H

#include "control/status/survey.h"

enum state {
    STATE_WORKING,
    STATE_WAITING,
    STATE_IDLE,
    STATE_FAILED,
    STATE_UNKNOWN,
    STATE_SILENT,
    STATE_LEFT,
    STATE_DEAD,
    STATE_COUNT
};

extern const char *const state_names[STATE_COUNT];

struct rank_row {
    const struct surveyed_member *member;
    enum state state;
    const struct place_in_group *place; /* NULL, or of its failure, longest wait or latest call */
    char operation[256];
    float operation_s;
    bool is_measured; /* it has communicated in the recent past */
    float wait_share; /* of its time */
    float late_share; /* how much less that is than the usual rank's */
    float step_s, window_s;
    bool is_late;
};

struct link_row {
    const struct surveyed_member *from, *to;
    const char *label;
    const struct link_report *report;
    float usual_speed; /* of the job's links by that transport */
    bool is_slow;
};

struct picture {
    struct rank_row *ranks; /* by job rank */
    struct link_row *links; /* the slowest first */
    int rank_count, link_count, group_count;
    float step_s; /* zero if unknown */

    const char *kind;                      /* of verdict, in a word or two */
    const struct surveyed_member *culprit; /* or NULL */
    char verdict[2 * WIRE_TEXT_BYTES];
};

/* Of the job that `first` belongs to, whose members and groups it marks as taken. */
void picture_draw(struct picture *picture, struct survey *survey, struct surveyed_member *first);
void picture_free(struct picture *picture);

/* ---- verdict.c ---- */

void verdict_reach(struct picture *picture, struct survey *survey);

/* ---- text.c and json.c ---- */

void print_text(const struct picture *picture, bool shows_all);
void print_json(const struct picture *picture);

#endif
