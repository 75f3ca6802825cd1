#include "compat/deferred.h"
#include "base/system.h"
#include "compat/errors.h"
#include <stdio.h>
#include <string.h>

struct request {
    struct request *next;
    deferred_call_t *call;
    max_align_t arguments[];
};

/* The requests of one communicator. A thread of their own keeps them out of libcomm's group. */
struct queue {
    struct queue *next;
    comm_t comm;
    struct request *first, **end;
    pthread_t thread;
    bool has_thread;
    comm_result_t result;
    char message[ERROR_MESSAGE_BYTES];
};

static _Thread_local int depth;
static _Thread_local struct queue *queues;

static comm_result_t find_queue(comm_t comm, struct queue **found) {
    for (*found = queues; *found; *found = (*found)->next)
        if ((*found)->comm == comm) return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(*found, 1));
    **found = (struct queue){.next = queues, .comm = comm, .end = &(*found)->first};
    queues = *found;
    return COMM_SUCCESS;
}

comm_result_t deferred_submit(deferred_call_t *call, comm_t comm, const void *arguments,
                              size_t bytes) {
    if (depth == 0) return call(comm, arguments);
    struct queue *queue;
    COMM_TRY(compat_report(find_queue(comm, &queue)));
    struct request *request = calloc(1, sizeof *request + bytes);
    if (!request) return compat_report(system_out_of_memory(1, sizeof *request + bytes));
    request->call = call;
    memcpy(request->arguments, arguments, bytes);
    *queue->end = request;
    queue->end = &request->next;
    return COMM_SUCCESS;
}

void deferred_start_group(void) { depth++; }

static void keep_result(struct queue *queue, comm_result_t result) {
    if (result == COMM_SUCCESS || queue->result != COMM_SUCCESS) return;
    queue->result = result;
    snprintf(queue->message, sizeof queue->message, "%s", compat_thread_message());
}

/* It goes on after a failure, since the other ranks wait in the later calls too. */
static void *run_queue(void *argument) {
    struct queue *queue = argument;
    for (const struct request *request = queue->first; request; request = request->next)
        keep_result(queue, request->call(queue->comm, request->arguments));
    return NULL;
}

comm_result_t deferred_end_group(bool runs) {
    if (depth == 0 || --depth > 0) return COMM_SUCCESS;
    for (struct queue *queue = queues; queue && runs; queue = queue->next) {
        comm_result_t result = system_start_thread(&queue->thread, "comm-init", run_queue, queue);
        queue->has_thread = result == COMM_SUCCESS;
        if (!queue->has_thread) keep_result(queue, compat_report(result));
    }
    comm_result_t result = COMM_SUCCESS;
    for (struct queue *queue; (queue = queues); free(queue)) {
        queues = queue->next;
        if (queue->has_thread) pthread_join(queue->thread, NULL);
        if (queue->result != COMM_SUCCESS) {
            result = queue->result;
            compat_keep_message(queue->message);
        }
        for (struct request *request; (request = queue->first); free(request))
            queue->first = request->next;
    }
    return result;
}
