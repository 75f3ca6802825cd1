/* One job, as comm-status shows it: its ranks, its links and a verdict. */
#ifndef TOOLS_COMM_STATUS_JOB_H
#define TOOLS_COMM_STATUS_JOB_H

#include "control/status/client.h"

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

extern const char *const job_state_names[STATE_COUNT];

struct rank_row {
    const struct status_member *member;
    enum state state;
    const struct status_rank *place; /* NULL, or of its failure, longest wait or latest call */
    char operation[256];
    float operation_s;
    bool is_measured; /* it has communicated in the recent past */
    float wait_share; /* of its time */
    float late_share; /* how much less that is than the usual rank's */
    float step_s, window_s;
    bool is_late;
};

struct link_row {
    const struct status_member *from, *to;
    const char *label;
    const struct link_report *report;
    float usual_speed; /* of the job's links by that transport */
    bool is_slow;
};

struct job {
    struct rank_row *ranks; /* by job rank */
    struct link_row *links; /* the slowest first */
    int rank_count, link_count, group_count;
    float step_s; /* zero if unknown */

    const char *kind;                  /* of verdict, in a word or two */
    const struct status_member *cause; /* or NULL */
    char verdict[2 * WIRE_TEXT_BYTES];
};

/* Of the job that `first` belongs to, whose members and groups it marks as taken. */
void job_summarize(struct job *job, struct status_client *client, struct status_member *first);
void job_free(struct job *job);

/* ---- verdict.c ---- */

void verdict_decide(struct job *job, struct status_client *client);

/* ---- text.c and json.c ---- */

void text_print_job(const struct job *job, bool shows_all);
void json_print_job(const struct job *job);

#endif
