/* Lets all ranks succeed or fail together in a step that any one of them may fail. */
#ifndef COMM_CONTROL_VOTE_H
#define COMM_CONTROL_VOTE_H

#include "control/bootstrap.h"

struct voter {
    struct bootstrap *peers;
    struct failure *failure;
    int rank, nranks;
    const char *verb; /* An error reads "rank 3 cannot VERB: ...". */
};

/* A barrier after which all ranks have the error of the lowest rank that failed. If `own` is an
 * error, its message is the thread's pending one. That error does not break the communicator. */
comm_result_t vote(const struct voter *voter, comm_result_t own);

/* The same, and after a success `*all` has the `bytes` at `mine` of every rank. Free it always. */
comm_result_t vote_and_gather(const struct voter *voter, comm_result_t own, const void *mine,
                              size_t bytes, void *all);

#endif
