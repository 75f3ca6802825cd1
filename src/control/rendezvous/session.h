/* One communicator's ranks at a rendezvous: it hears from each, and gives all the same verdict.
 *
 * The verdict is a failure, the contacts of the rank's neighbours, or to come again. A meeting
 * keeps the connections of as many ranks as it can afford, which shows at once if either side dies,
 * and calls the rest back. */
#ifndef COMM_CONTROL_RENDEZVOUS_SESSION_H
#define COMM_CONTROL_RENDEZVOUS_SESSION_H

#include "control/socket/connection.h"

enum {
    SESSION_MAX_TRANSIENT = 64
}; /* connections that are not held: joins being read, and calls back */

struct session_client {
    struct session_client *next;
    struct connection connection;
    struct auth_key key; /* that it proved */
    int rank;
    bool is_local, is_done;
};

struct session {
    struct session *next;
    struct auth_key secret, key; /* the id's, and what guests prove */
    bool is_closed;              /* it takes no more guests */
    bool is_cancelled;

    /* Under COMM_ID, where rank 0's join opens the meeting. */
    bool is_fixed, is_rank_zero_local;
    struct id_stamp stamp;
    bool accepts_own_ids, has_own_ids; /* ranks that come with an id of their own making */

    struct session_client *clients;
    int client_count, held_limit, transient_limit;

    int nranks, first_rank; /* as the first to come had them */
    int joined, expected, next_callback;
    uint8_t *rank_states;
    struct endpoint *endpoints;
    struct id_stamp *stamps, *callers;
    int64_t opened_ms, deadline_ms, failed_ms, close_ms, stop_ms;
    struct notice failure;
};

/* Takes a guest off its list, hangs up and frees it. */
void session_remove_client(struct session_client **place);

comm_result_t session_create(struct session **created, struct auth_key secret);
void session_free(struct session *session);

/* Takes over a guest that has sent `join`. */
void session_admit(struct session *session, struct session_client *client,
                   const struct join_request *join);

bool session_has_rank(const struct session *session, int rank);
bool session_has_result(const struct session *session);

/* Makes the pending message the verdict, unless there is one. */
void session_fail(struct session *session, comm_result_t result);

/* Ends it within a moment. Without a verdict, it fails if rank 0 is of this process; else its
 * guests are told to come again. */
void session_stop(struct session *session);

/* If nobody has come, closes it unless somebody does within a short while. With a `reason`,
 * which may be NULL, it also fails those who have come. */
void session_abandon(struct session *session, const char *reason);

/* False when there is nothing left to do. */
bool session_step(struct session *session, const struct poller *poller);
void session_watch(const struct session *session, struct poller *poller);

#endif
