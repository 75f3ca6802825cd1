/* An observer's picture of a job, made by asking its processes, each one directly.
 *
 * A report names the process's communicators, and a communicator's register names its processes, so
 * any one process leads to the whole job. Where memory runs out, the picture is only less whole. */
#ifndef COMM_CONTROL_STATUS_SURVEY_H
#define COMM_CONTROL_STATUS_SURVEY_H

#include "control/status/report.h"
#include <stdatomic.h>

/* An actor's rank in one group. */
struct place_in_group {
    struct place_in_group *next; /* of the same member */
    struct surveyed_group *group;
    struct surveyed_member *member;   /* NULL until a report or the register names it */
    const struct rank_report *report; /* NULL until its process has answered, and if it has left */
    const struct link_report *links;
};

struct surveyed_group {
    struct surveyed_group *next;
    uint64_t identity;
    const char *label;
    int nranks;
    struct place_in_group *places;   /* by rank */
    struct surveyed_process *teller; /* which has it */
    bool is_wanted;
    char *entries; /* its register, once that is known */

    /* For the users of the survey. */
    uint64_t mark;
    bool is_taken;
};

struct surveyed_member {
    struct surveyed_member *next;
    struct actor actor;
    struct surveyed_process *process;
    struct place_in_group *places;

    /* For the user of the survey. */
    struct surveyed_member *queued, *blocker;
    const struct place_in_group *waits_in;
    int wait_kind, mark;
    bool is_taken, is_lost;
};

enum standing {
    STANDING_UNASKED,
    STANDING_ASKED,
    STANDING_ANSWERED,
    STANDING_SILENT,
    STANDING_GONE /* nothing listens where it did: it has ended, or has freed its communicators */
};

struct surveyed_process {
    struct surveyed_process *next;
    uint64_t token;
    enum standing standing;
    const struct process_report *report;
    struct sockaddr_un local;    /* its unix socket, if that is known */
    struct survey_route *routes; /* the other ways to it that have not failed */
};

/* Starts zeroed, but for the first five fields. */
struct survey {
    int64_t end_ms, answer_ms;       /* when all asking ends, and how long one answer may take */
    int most_open;                   /* connections */
    bool is_greedy;                  /* it wants all that it learns of */
    const atomic_bool *is_cancelled; /* may be NULL */

    struct surveyed_process *processes;
    struct surveyed_group *groups;
    struct surveyed_member *members;

    /* The rest is private. */
    void *process_tree, *group_tree, *member_tree;
    struct question *waiting, **last_waiting, *open;
};

/* Two ways to start. Both want the process. */
struct surveyed_process *survey_add_local(struct survey *survey, uint64_t token,
                                          const struct sockaddr_un *address);
void survey_add_contact(struct survey *survey, uint64_t token, const struct contact *contact,
                        struct key secret);

/* These ask once, at the next survey_run, which blocks until nothing more is wanted. */
void survey_want_process(struct survey *survey, struct surveyed_process *process);
void survey_want_register(struct survey *survey, struct surveyed_group *group);
void survey_run(struct survey *survey);

/* NULL if it is not known. */
struct surveyed_group *survey_find_group(const struct survey *survey, uint64_t identity);

void survey_free(struct survey *survey);

#endif
