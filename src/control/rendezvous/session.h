/* The rendezvous of one communicator: it collects all ranks' requests, and gives all one result.
 *
 * The result is a failure, the endpoints of the rank's neighbours, or an order to retry. A session
 * holds the connections of as many ranks as it has descriptors for, which shows at once if either
 * side dies. It calls the other ranks back.
 *
 * After a reset the rank sends its request again, and the session calls the rank back. Either
 * connection can carry the result, and for either side a refusal shows that the other has died. A
 * rank acknowledges its neighbours' endpoints by closing the connection. */
#ifndef COMM_CONTROL_RENDEZVOUS_SESSION_H
#define COMM_CONTROL_RENDEZVOUS_SESSION_H

#include "control/socket/connection.h"

/* This limits the connections that are not held: requests that are being read, and callbacks. */
enum { SESSION_MAX_TRANSIENT = 64 };

/* The server's end of a connection to a rank. */
struct session_client {
    struct session_client *next;
    struct connection connection;
    struct auth_key key; /* The rank authenticated with this key. */
    int rank;
    bool is_local; /* The rank is in the server's process. */
    bool is_done;  /* Nothing more is to be sent, so the connection closes once it is flushed. */
    bool awaits_close; /* It has been sent MESSAGE_START, which a reset may yet lose. */
};

struct session {
    struct session *next;
    struct auth_key secret; /* This is the secret in the id. */
    struct auth_key key;    /* Clients authenticate with this key, which follows from the secret. */
    bool is_closed;         /* The session takes no more ranks. */
    bool is_cancelled;      /* It was stopped without a result, so its ranks are told to retry. */

    /* These are set only at COMM_ID's port, where the request of rank 0 opens the session. */
    bool is_fixed, is_rank_zero_local;
    struct id_stamp stamp; /* Rank 0's id has this stamp. */
    bool accepts_own_ids;  /* Rank 0 came with an id of its own, so other ranks may do so too. */
    bool has_own_ids;      /* Some rank has been matched by order, with an id of its own. */

    struct session_client *clients;
    int client_count, held_limit, transient_limit;

    int nranks, first_rank; /* The first request had these, and the others must agree with it. */
    int joined, expected;   /* These count requests, including those that fail the session. */
    int next_callback;      /* The ranks below this one need no callback any more. */

    /* Each of these has an entry for each rank. A state is zero until the rank has joined. */
    uint8_t *rank_states;
    struct endpoint *endpoints;
    struct id_stamp *stamps, *callers;

    int64_t opened_ms, failed_ms;
    int64_t deadline_ms; /* The earliest init timeout of its ranks falls at this time. */
    int64_t close_ms;    /* A failed or abandoned session closes at this time. */
    int64_t stop_ms;     /* A stopped session ends at this time, even with unsent results. */
    struct notice failure;
};

/* Takes a client off its list, closes its connection and frees it. */
void session_remove_client(struct session_client **place);

comm_result_t session_create(struct session **created, struct auth_key secret);
void session_free(struct session *session);

/* Takes over a client that has sent `join`. */
void session_admit(struct session *session, struct session_client *client,
                   const struct join_request *join);

/* Whether `join` repeats a request that the session has taken already. */
bool session_has_request(const struct session *session, const struct join_request *join);

bool session_has_rank(const struct session *session, int rank);
bool session_has_result(const struct session *session);

/* Makes the pending message the result, unless there is one already. */
void session_fail(struct session *session, comm_result_t result);

/* Ends the session within a moment. If it has no result yet, it fails if rank 0 is in this process,
 * and otherwise tells its ranks to retry. */
void session_stop(struct session *session);

/* If no rank has come, this closes the session unless one comes within a short while. `reason` may
 * be NULL. With a reason, the ranks that have come fail too. */
void session_abandon(struct session *session, const char *reason);

/* Returns false when the session has nothing left to do. */
bool session_step(struct session *session, const struct poller *poller);
void session_watch(const struct session *session, struct poller *poller);

#endif
