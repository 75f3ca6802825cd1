/* A call that makes, suspends or resumes a communicator, and so waits for other ranks. It may wait
 * in a group, or run on its own thread. */
#ifndef COMM_COMMUNICATOR_REQUEST_H
#define COMM_COMMUNICATOR_REQUEST_H

#include "communicator/window_request.h"
#include <pthread.h>

struct request {
    struct request *next;
    comm_t comm;    /* the new communicator, with a reference; NULL in a split without a colour */
    comm_t *handle; /* the caller's variable, which a blocking call sets to NULL if it fails */
    bool nonblocking;
    struct init_arguments init; /* once the request has run, this holds its result and message */
    struct child_request
        child_request;            /* its parent has a reference, and is NULL in a plain init */
    struct window_request window; /* for CHILD_WINDOW, which makes no communicator */

    /* If this is not NULL, the request only suspends or resumes it. It has a reference. */
    comm_t suspension;

    pthread_t thread;
    bool has_thread;
};

/* Runs a list side by side, and frees it. COMM_IN_PROGRESS if some go on in the background. */
comm_result_t request_run(struct request *list);

/* Frees a list that will not run. */
void request_cancel(struct request *list);

#endif
