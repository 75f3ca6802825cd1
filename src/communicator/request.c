#include "communicator/request.h"
#include "base/system.h"
#include "communicator/grow.h"
#include "communicator/shrink.h"
#include "communicator/split.h"
#include "communicator/suspension.h"
#include <stdio.h>

static void keep_result(struct request *request, comm_result_t result) {
    /* The result of a non-blocking call reaches its caller only through the communicator's state.
     */
    if (request->suspension && request->nonblocking)
        failure_raise(&request->suspension->failure, result);
    if (result != COMM_SUCCESS && request->comm)
        result = failure_raise(&request->comm->failure, result);
    request->init.result = result;
    snprintf(request->init.message, sizeof request->init.message, "%s", error_message());
}

static comm_result_t run_suspension(comm_t comm) {
    while (comm->children_settled != comm->children_requested) system_sleep_us(100);
    return communicator_report(comm, suspension_set(comm, !comm->is_suspended));
}

static comm_result_t dispatch(struct request *request) {
    const struct child_request *child_request = &request->child_request;
    if (request->suspension) return run_suspension(request->suspension);
    if (!child_request->parent) return init_communicator(request->comm, &request->init, NULL);
    if (child_request->kind == CHILD_WINDOW)
        return window_request_run(child_request, &request->window);
    if (child_request->kind == CHILD_SPLIT)
        return split_run(child_request, request->comm, &request->init);
    if (child_request->kind == CHILD_SHRINK)
        return shrink_run(child_request, request->comm, &request->init);
    return grow_run(child_request, request->comm, &request->init);
}

static void run(struct request *request) {
    struct init_arguments *init = &request->init;
    comm_result_t result = dispatch(request);
    pending_init_close(
        &init->pending_init); /* a group finishes its requests only once all have run */
    keep_result(request, result);
}

static void finish(struct request *request) {
    comm_t comm = request->comm;
    pending_init_close(&request->init.pending_init);
    if (request->init.result != COMM_SUCCESS) bootstrap_abandon_id(&request->init.id);
    if (request->child_request.parent) communicator_drop(request->child_request.parent);
    if (request->suspension) {
        request->suspension->suspension_is_pending = false;
        communicator_drop(request->suspension);
    }
    if (comm && request->init.result != COMM_SUCCESS && request->handle) {
        *request->handle = NULL;
        communicator_close(comm);
    }
    if (comm) {
        comm->init_succeeded = request->init.result == COMM_SUCCESS;
        comm->initialising = false;
        communicator_drop(comm);
    }
    free(request->child_request.stays);
    free(request);
}

static void *run_on_thread(void *argument) {
    struct request *request = argument;
    run(request);
    if (request->nonblocking) finish(request);
    return NULL;
}

/* Gives false if the request now belongs to its thread. */
static bool start_thread(struct request *request) {
    bool nonblocking = request->nonblocking;
    comm_t *handle = request->handle;
    if (nonblocking) request->handle = NULL;
    pthread_t thread;
    comm_result_t result = system_start_thread(&thread, "comm-init", run_on_thread, request);
    if (result != COMM_SUCCESS) {
        request->handle = handle;
        if (request->child_request.parent) {
            failure_raise(&request->child_request.parent->failure, result);
            child_end_turn(&request->child_request);
        }
        if (request->suspension) failure_raise(&request->suspension->failure, result);
        keep_result(request, result);
        return true;
    }
    if (nonblocking) {
        pthread_detach(thread);
        return false;
    }
    request->thread = thread;
    request->has_thread = true;
    return true;
}

/* What a forked child finds in a group that was open at the fork is for its parent to run. */
static comm_result_t check_ownership(const struct request *list) {
    for (; list; list = list->next) {
        const struct comm *comm = list->child_request.parent ? list->child_request.parent
                                  : list->suspension         ? list->suspension
                                                             : list->comm;
        if (comm && handle_table_is_inherited(comm)) return failure_check(&comm->failure);
    }
    return COMM_SUCCESS;
}

comm_result_t request_run(struct request *list) {
    comm_result_t result = check_ownership(list);
    if (result != COMM_SUCCESS) {
        request_cancel(list);
        return result;
    }
    communicator_sweep();
    struct request *awaited = NULL;
    while (list) {
        struct request *request = list;
        list = request->next;
        if (request->comm) request->comm->deferred_by = 0;
        if (request->suspension) request->suspension->deferred_by = 0;
        if (request->child_request.parent)
            request->child_request.turn = request->child_request.parent->children_requested++;
        if (!list && !request->nonblocking) {
            run(request);
        } else if (!start_thread(request)) {
            result = COMM_IN_PROGRESS;
            continue;
        }
        request->next = awaited;
        awaited = request;
    }
    char message[ERROR_MESSAGE_BYTES] = "";
    while (awaited) {
        struct request *request = awaited;
        awaited = request->next;
        if (request->has_thread) pthread_join(request->thread, NULL);
        /* Prefer the error of the rank that failed first to the remote errors that it caused. */
        if (request->init.result != COMM_SUCCESS && (!message[0] || result == COMM_ERROR_REMOTE)) {
            result = request->init.result;
            snprintf(message, sizeof message, "%s", request->init.message);
        }
        finish(request);
    }
    if (message[0]) error_recall(message);
    return result;
}

void request_cancel(struct request *list) {
    while (list) {
        struct request *request = list;
        list = request->next;
        request->init.result = COMM_ERROR_USAGE;
        finish(request);
    }
}
