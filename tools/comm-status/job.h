/* Summarizes one job for comm-status: the state of each rank, and the speed of each link. */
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
    struct status_member *member;
    enum state state;
    /* The member failed, waits longest or made its latest call here. It may be NULL. */
    const struct status_rank *place;
    char operation[256];
    float operation_s;
    bool is_former;             /* All of its communicators are left over. */
    float idle_s, usual_wait_s; /* These are as in a report, over all of its communicators. */
    bool has_transfers;

    /* lateness_find sets the rest. A team is the ranks that communicate, directly or by way of
     * others. */
    int team; /* This is the index of another row of the team, or in the end of its first. */
    bool is_measured; /* The rank has communicated in the recent past. */
    float wait_share; /* It spent this share of its time waiting. */
    float late_share; /* Its share is this much below that of its team's median rank. */
    float step_s;     /* Its team's step takes this long. Zero if that is unknown. */
    bool is_late;
    const struct rank_row *usual; /* This is that median rank. */
};

struct link_row {
    const struct status_member *from, *to;
    const char *label;
    const struct link_report *report;
    float usual_speed; /* This is the median over the job's links of the same transport. */
    bool is_slow;
};

struct job {
    struct rank_row *ranks; /* These are sorted by job rank. */
    struct link_row *links; /* The slowest is first. */
    struct status_group **groups;
    int rank_count, link_count, group_count;
    float step_s; /* A training step takes this long. Zero if that is unknown. */

    /* verdict_decide sets the rest. */
    const char *kind;                    /* This is the verdict in a word or two. */
    const struct status_member *culprit; /* This is the rank to blame, or NULL. */
    char verdict[3 * ERROR_MESSAGE_BYTES];
};

/* Summarizes the job that `first` belongs to, and sets `is_listed` on its members and groups. */
void job_summarize(struct job *job, struct status_member *first);
void job_free(struct job *job);

#endif
