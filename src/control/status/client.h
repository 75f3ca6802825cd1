/* An observer's picture of a job, made by asking its processes, each one directly.
 *
 * A report names the process's communicators, and a communicator's register names its processes, so
 * any one process leads to the whole job. Where memory runs out, the picture is only less whole. */
#ifndef COMM_CONTROL_STATUS_CLIENT_H
#define COMM_CONTROL_STATUS_CLIENT_H

#include "control/status/report.h"
#include <stdatomic.h>

/* An actor's rank in one group. */
struct status_rank {
    struct status_rank *next; /* of the same member */
    struct status_group *group;
    struct status_member *member;     /* NULL until a report or the register names it */
    const struct rank_report *report; /* NULL until its process has answered, and if it has left */
    const struct link_report *links;
};

struct status_group {
    struct status_group *next;
    uint64_t identity;
    const char *label;
    int nranks;
    struct status_rank *places;    /* by rank */
    struct status_process *source; /* which has it */
    bool is_wanted;
    char *entries; /* its register, once that is known */

    /* For the users of the survey. */
    uint64_t followed_wait;
    bool is_listed;
};

struct status_member {
    struct status_member *next;
    struct actor actor;
    struct status_process *process;
    struct status_rank *places;

    /* For the user of the survey. */
    struct status_member *queued, *blocker;
    const struct status_rank *waits_in;
    int wait_kind;
    bool is_visited, is_on_path;
    bool is_listed, is_lost;
};

enum process_state {
    PROCESS_UNASKED,
    PROCESS_ASKED,
    PROCESS_ANSWERED,
    PROCESS_SILENT,
    PROCESS_GONE /* nothing listens where it did: it has ended, or has freed its communicators */
};

struct status_process {
    struct status_process *next;
    uint64_t token;
    enum process_state state;
    const struct process_report *report;
    struct sockaddr_un local;    /* its unix socket, if that is known */
    struct status_route *routes; /* the other ways to it that have not failed */
};

/* Starts zeroed, but for the first five fields. */
struct status_client {
    int64_t end_ms, answer_ms;       /* when all asking ends, and how long one answer may take */
    int max_open;                    /* connections */
    bool asks_all;                   /* it wants all that it learns of */
    const atomic_bool *is_cancelled; /* may be NULL */

    struct status_process *processes;
    struct status_group *groups;
    struct status_member *members;

    /* The rest is private. */
    void *process_tree, *group_tree, *member_tree;
    struct status_request *waiting, **last_waiting, *open;
};

/* Two ways to start. Both want the process. */
struct status_process *status_client_add_local(struct status_client *client, uint64_t token,
                                               const struct sockaddr_un *address);
void status_client_add_endpoint(struct status_client *client, uint64_t token,
                                const struct endpoint *endpoint, struct auth_key secret);

/* These ask once, at the next status_client_run, which blocks until nothing more is wanted. */
void status_client_want_process(struct status_client *client, struct status_process *process);
void status_client_want_members(struct status_client *client, struct status_group *group);
void status_client_run(struct status_client *client);

/* NULL if it is not known. */
struct status_group *status_client_find_group(const struct status_client *client,
                                              uint64_t identity);

void status_client_free(struct status_client *client);

#endif
