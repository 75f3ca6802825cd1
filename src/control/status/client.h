/* Builds a view of a job by asking the status server of each of its processes directly.
 *
 * A report names the process's communicators, and a communicator's member list names its processes.
 * So any one process leads to the whole job. If memory runs out, the view is only less complete. */
#ifndef COMM_CONTROL_STATUS_CLIENT_H
#define COMM_CONTROL_STATUS_CLIENT_H

#include "control/status/report.h"
#include <stdatomic.h>

/* A member's rank in one communicator. */
struct status_rank {
    struct status_rank *next; /* This is the same member's rank in another communicator. */
    struct status_group *group;
    struct status_member *member;     /* This is NULL until a report or a member list names it. */
    const struct rank_report *report; /* This is NULL until its process answers, or if it left. */
    const struct link_report *links;
};

/* A communicator. */
struct status_group {
    struct status_group *next;
    uint64_t comm_hash;
    const char *label;
    int nranks;
    struct status_rank *ranks;     /* There is one for each rank. */
    struct status_process *source; /* This process is asked for the member list. */
    bool is_in_init;               /* Its ranks have not met, so it has no member list. */
    bool is_wanted;                /* The member list has been requested. */
    char *member_list;             /* This is the answer, or NULL. */

    uint64_t followed_wait; /* root_cause.c has followed the waits in this collective. */
    bool is_listed;         /* comm-status has put the group into a job. */
    bool is_left_over;      /* comm-status has seen that the job has gone on without the group. */
};

/* A rank of the job, which is one process's use of one GPU in any number of communicators. */
struct status_member {
    struct status_member *next;
    struct rank_identity identity;
    struct status_process *process;
    struct status_rank *ranks; /* This is the first of a list. */

    /* root_cause.c uses these for its search. */
    struct status_member *queued;  /* That member is next in the search's queue. */
    struct status_member *blocker; /* This is the first member that it was found to wait for. */
    const struct status_rank *waits_in; /* It waits for the blocker in this communicator. */
    int wait_kind;
    bool is_visited, is_on_path;

    bool is_listed; /* comm-status has put the member into a job. */
    int row;        /* It has this place among that job's ranks. */
    bool is_lost;   /* comm-status has seen a report that names it as lost. */
};

enum process_state {
    PROCESS_UNASKED,
    PROCESS_ASKED,
    PROCESS_ANSWERED,
    PROCESS_SILENT,
    PROCESS_GONE /* It no longer listens: it has ended, or has freed its communicators. */
};

struct status_process {
    struct status_process *next;
    uint64_t token;
    enum process_state state;
    const struct process_report *report;
    struct sockaddr_un local;    /* This is its unix socket, or all zeros if that is unknown. */
    struct status_route *routes; /* These are its listeners that have not refused so far. */
};

/* It starts zeroed, except for the first five fields. */
struct status_client {
    int64_t end_ms;                  /* All asking ends at this time. */
    int64_t answer_ms;               /* One answer may take this long. */
    int max_open;                    /* At most this many connections are open at once. */
    bool asks_all;                   /* It asks every process and group that it learns of. */
    const atomic_bool *is_cancelled; /* Unless this is NULL, setting the flag ends the asking. */

    struct status_process *processes;
    struct status_group *groups;
    struct status_member *members;

    /* The rest is private. */
    void *process_tree, *group_tree, *member_tree;
    struct status_request *waiting, **last_waiting, *open;
};

/* Each of these two gives the client a process to start from, and queues a request for its report.
 */
struct status_process *status_client_add_local(struct status_client *client, uint64_t token,
                                               const struct sockaddr_un *address);
void status_client_add_endpoint(struct status_client *client, uint64_t token,
                                const struct endpoint *endpoint, struct auth_key secret);

/* These queue a request for a report or a member list, unless it has been made before. */
void status_client_want_process(struct status_client *client, struct status_process *process);
void status_client_want_members(struct status_client *client, struct status_group *group);

/* Blocks until every queued request has been answered or has failed. */
void status_client_run(struct status_client *client);

/* Blocks to get the group's member list, and the reports of `count` ranks from `first` on. */
void status_client_ask_ranks(struct status_client *client, struct status_group *group, int first,
                             int count);

/* Returns NULL if the group is not known. */
struct status_group *status_client_find_group(const struct status_client *client,
                                              uint64_t comm_hash);

void status_client_free(struct status_client *client);

#endif
