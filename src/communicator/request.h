/* A call that makes, suspends or resumes a communicator, and so waits for other ranks. It may wait
 * in a group, or run on its own thread. */
#ifndef COMM_COMMUNICATOR_REQUEST_H
#define COMM_COMMUNICATOR_REQUEST_H

#include "communicator/offspring.h"
#include <pthread.h>

struct request {
    struct request *next;
    comm_t comm;    /* held; NULL in a split without a colour */
    comm_t *handle; /* the caller's, which a blocking call clears if it fails */
    bool nonblocking;
    struct entrance entrance; /* afterwards its result and message are the request's */
    struct descent descent;   /* its parent is held, or NULL in an init */

    comm_t switched; /* held; if not NULL, the request only suspends or resumes it */

    pthread_t thread;
    bool has_thread;
};

/* Runs a list side by side, and frees it. COMM_IN_PROGRESS if some go on in the background. */
comm_result_t request_run(struct request *list);

/* Frees a list that will not run. */
void request_cancel(struct request *list);

#endif
