#include "api/group.h"
#include "api/overlap.h"
#include "base/system.h"
#include "device/ranges.h"
#include "engine/packing.h"
#include <stdio.h>
#include <sys/param.h>

static _Thread_local struct {
    int depth;
    struct task *tasks; /* each holds its communicator */
    int task_count, task_capacity;
    struct request *requests, *last_request;
    comm_result_t result; /* of the first refused call */
    char message[ERROR_MESSAGE_BYTES];
} group;

/* An engine that cannot start a list may have started part of it, and the other ranks will wait for
 * the rest. So any error that has broken no communicator yet breaks them all. */
static comm_result_t run_lists(const struct task_list *lists, int count) {
    comm_result_t result = engine_run(lists, count);
    if (result == COMM_SUCCESS) return result;
    for (int i = 0; i < count; i++)
        if (failure_result(lists[i].engine->view.failure) == result) return result;
    for (int i = 0; i < count; i++) failure_raise(lists[i].engine->view.failure, result);
    return result;
}

/* Communicators come in the same order on all ranks, whatever the order of the calls. */
static int compare_tasks(const void *left, const void *right) {
    const struct task *a = left, *b = right;
    if (a->engine->on_gpu != b->engine->on_gpu) return a->engine->on_gpu ? -1 : 1;
    if (a->comm->rank_table.comm_hash != b->comm->rank_table.comm_hash)
        return a->comm->rank_table.comm_hash < b->comm->rank_table.comm_hash ? -1 : 1;
    if (a->comm != b->comm) return a->comm->rank - b->comm->rank;
    if (a->is_one_sided != b->is_one_sided) return a->is_one_sided ? 1 : -1;
    if (a->is_transfer != b->is_transfer) return a->is_transfer ? 1 : -1;
    int rounds = !a->is_transfer ? 0
                                 : task_round(&a->transfer, a->comm->rank, a->comm->nranks) -
                                       task_round(&b->transfer, b->comm->rank, b->comm->nranks);
    return rounds ? rounds : a->order - b->order;
}

/* Gives each send to the own rank the output of its receive. Those are in round 0, so they lead the
 * list; the sends are packed at their end, and the list starts there. */
static comm_result_t pair_own_transfers(struct task_list *list, struct task *transfers) {
    int count = 0, sends = 0;
    while (count < list->transfer_count &&
           transfers[count].transfer.peer == list->engine->view.rank)
        sends += transfers[count++].transfer.sending;
    if (2 * sends != count)
        return error_set(COMM_ERROR_USAGE,
                         "rank %d has %d sends to itself and %d receives from itself; they must "
                         "pair up within one group",
                         list->engine->view.rank, sends, count - sends);
    for (int send = 0, receive = 0; send < count; send++) {
        if (!transfers[send].transfer.sending) continue;
        while (transfers[receive].transfer.sending) receive++;
        struct transfer *sent = &transfers[send].transfer,
                        *received = &transfers[receive++].transfer;
        if (sent->bytes != received->bytes)
            return error_set(COMM_ERROR_USAGE, "rank %d sends itself %llu bytes but receives %llu",
                             list->engine->view.rank, (unsigned long long)sent->bytes,
                             (unsigned long long)received->bytes);
        sent->output = received->output;
    }
    int first = count;
    for (int i = count - 1; i >= 0; i--)
        if (transfers[i].transfer.sending) {
            struct task send = transfers[i];
            transfers[i] = transfers[--first];
            transfers[first] = send;
        }
    list->transfers = transfers + first;
    list->transfer_count -= first;
    return COMM_SUCCESS;
}

/* A norm whose buffers have no room for its sums gets memory for the time of the call. */
static comm_result_t find_room_for_sums(struct task *task) {
    if (!task->norm.tokens || task->work.output) return COMM_SUCCESS;
    COMM_TRY(engine_copy(task->engine, &task->copy, NULL, task->work.total_bytes, task->stream));
    task->work.output = task->copy;
    return COMM_SUCCESS;
}

static comm_result_t make_list(struct task_list *list, struct task *tasks, int count) {
    COMM_TRY(failure_check(&tasks->comm->failure));
    int collectives = 0, two_sided = count;
    while (two_sided > 0 && tasks[two_sided - 1].is_one_sided) two_sided--;
    while (collectives < two_sided && !tasks[collectives].is_transfer) collectives++;
    *list = (struct task_list){tasks->engine,
                               tasks,
                               NULL,
                               collectives,
                               two_sided - collectives,
                               two_sided,
                               tasks + two_sided,
                               count - two_sided};
    COMM_TRY(pair_own_transfers(list, tasks + collectives));
    for (int i = 0; i < collectives; i++) COMM_TRY(find_room_for_sums(&tasks[i]));
    COMM_TRY(overlap_settle_list(list, tasks, tasks->comm->settings.like_nccl));
    list->call_count = count;
    return COMM_SUCCESS;
}

/* Ranks count these decisions alike, so they come only once no call can be refused any more. The
 * result says whether the call is sure to use the FIFOs, and is the same on all ranks. */
static bool decide_on_handshake(struct task *task) {
    bool may_try_handshake = task->work.tries_handshake;
    if (work_may_offer(&task->work))
        buffer_mappings_decide(task->engine->view.mappings, &task->work);
    return !may_try_handshake && !task->work.must_answer;
}

static void merge(struct task *tasks, int count) {
    const struct link_plan *link_plan = tasks->engine->view.link_plan;
    const struct work *works[MERGED_CALLS] = {0};
    for (int i = 0; i < count; i++) works[i] = &tasks[i].work;
    struct merged_batch batch;
    merging_begin(&batch, link_plan, works, count);
    for (int i = 0; i < count; i++)
        if (decide_on_handshake(&tasks[i]) && !tasks[i].norm.hidden)
            tasks[i].place = merging_place(&batch, link_plan, &tasks[i].work, i);
}

static void plan_collectives(struct task *tasks, int count) {
    if (count < 2 || !tasks->engine->on_gpu || !tasks->engine->view.merges_groups) {
        for (int i = 0; i < count; i++) decide_on_handshake(&tasks[i]);
        return;
    }
    packing_choose(tasks, count);
    for (int first = 0, end = 0; first < count; first = end) {
        end += tasks[first].place.packed;
        if (end > first) continue;
        while (end < MIN(count, first + MERGED_CALLS) && !tasks[end].place.packed) end++;
        merge(tasks + first, end - first);
    }
}

/* `tasks` are sorted, and `lists` has room for one list for each of their communicators. */
static comm_result_t run_as_lists(struct task_list *lists, int list_count, struct task *tasks,
                                  int count) {
    comm_result_t result = COMM_SUCCESS;
    for (int list = 0, first = 0; list < list_count && result == COMM_SUCCESS; list++) {
        int end = first;
        while (end < count && tasks[end].comm == tasks[first].comm) end++;
        result = make_list(&lists[list], tasks + first, end - first);
        first = end;
    }
    if (result == COMM_SUCCESS) {
        for (const struct task_list *list = lists; list < lists + list_count; list++)
            plan_collectives(tasks + (list->collectives - tasks), list->collective_count);
        result = run_lists(lists, list_count);
    }
    for (struct task *task = tasks; task < tasks + count; task++)
        if (task->copy) engine_free_copy(task->engine, task->copy, task->stream);
    return result;
}

/* The collectives of one communicator are in order as they come, and a task is long to move. */
static void sort_tasks(struct task *tasks, int count) {
    int sorted = 1;
    while (sorted < count && compare_tasks(&tasks[sorted - 1], &tasks[sorted]) < 0) sorted++;
    if (sorted < count) qsort(tasks, count, sizeof *tasks, compare_tasks);
}

static comm_result_t run_tasks(struct task *tasks, int count) {
    if (count == 0) return COMM_SUCCESS;
    sort_tasks(tasks, count);
    int list_count = 1;
    for (int i = 1; i < count; i++) list_count += tasks[i].comm != tasks[i - 1].comm;
    struct task_list *lists;
    COMM_TRY(SYSTEM_ALLOCATE(lists, list_count));
    comm_result_t result = run_as_lists(lists, list_count, tasks, count);
    free(lists);
    return result;
}

comm_result_t group_submit_task(const struct task *task) {
    if (group.depth == 0) {
        struct task only = *task;
        struct task_list list;
        return run_as_lists(&list, 1, &only, 1);
    }
    if (group.task_count == group.task_capacity) {
        int capacity = group.task_capacity ? 2 * group.task_capacity : 8;
        struct task *grown = reallocarray(group.tasks, capacity, sizeof *grown);
        if (!grown) return system_out_of_memory(capacity, sizeof *grown);
        group.tasks = grown;
        group.task_capacity = capacity;
    }
    task->comm->references++;
    if (task->is_one_sided && task->one_sided.window) task->one_sided.window->references++;
    group.tasks[group.task_count] = *task;
    group.tasks[group.task_count].order = group.task_count;
    group.task_count++;
    return COMM_SUCCESS;
}

comm_result_t group_submit_request(struct request *request) {
    if (group.depth == 0) return request_run(request);
    *(group.requests ? &group.last_request->next : &group.requests) = request;
    group.last_request = request;
    if (request->comm) request->comm->deferred_by = pthread_self();
    if (request->suspension) request->suspension->deferred_by = pthread_self();
    return COMM_SUCCESS;
}

comm_result_t group_return(int rank, comm_result_t result) {
    if (result == COMM_SUCCESS || result == COMM_IN_PROGRESS) return result;
    if (group.depth > 0 && group.result == COMM_SUCCESS) {
        group.result = result;
        snprintf(group.message, sizeof group.message, "%s", error_message());
    }
    return error_report(rank, result);
}

comm_result_t group_return_for(comm_t comm, comm_result_t result) {
    return result == COMM_SUCCESS ? result
                                  : group_return(comm->rank, communicator_report(comm, result));
}

bool group_uses(comm_t comm) {
    for (int i = 0; i < group.task_count; i++)
        if (group.tasks[i].comm == comm) return true;
    for (const struct request *request = group.requests; request; request = request->next)
        if (request->comm == comm || request->child_request.parent == comm ||
            request->suspension == comm)
            return true;
    return false;
}

comm_result_t comm_group_start(void) {
    group.depth++;
    return COMM_SUCCESS;
}

static void forget_calls(void) {
    for (const struct task *task = group.tasks; task && task < group.tasks + group.task_count;
         task++) {
        if (task->is_one_sided && task->one_sided.window) windows_drop(task->one_sided.window);
        communicator_drop(task->comm);
    }
    free(group.tasks);
    group.tasks = NULL;
    group.task_count = group.task_capacity = 0;
    group.requests = NULL;
    group.result = COMM_SUCCESS;
}

comm_result_t group_end(void) {
    if (group.depth == 0)
        return error_set(COMM_ERROR_USAGE, "comm_group_end was called with no group open");
    if (--group.depth > 0) return COMM_SUCCESS;
    comm_result_t result = group.result;
    if (result != COMM_SUCCESS) {
        request_cancel(group.requests);
        error_recall(group.message);
    } else if (group.requests) {
        result = request_run(group.requests);
    }
    if (result == COMM_SUCCESS || result == COMM_IN_PROGRESS) {
        comm_result_t ran = run_tasks(group.tasks, group.task_count);
        if (ran != COMM_SUCCESS) result = communicator_report(group.tasks->comm, ran);
    }
    for (int i = 0; i < group.task_count && result != COMM_SUCCESS; i++)
        communicator_note_result(group.tasks[i].comm, result);
    forget_calls();
    return result;
}

/* Communicators run side by side, and so do the sends and the receives of one. */
static float estimate_us(struct task *tasks, int count) {
    sort_tasks(tasks, count);
    float longest_us = 0, collectives_us = 0, transfers_us[2] = {0};
    for (const struct task *task = tasks; task < tasks + count; task++) {
        if (task > tasks && task->comm != task[-1].comm)
            collectives_us = transfers_us[0] = transfers_us[1] = 0;
        const struct rank_view *view = &task->engine->view;
        if (task->is_transfer)
            cost_add_transfer(view->plan, view->rank, &task->transfer,
                              &transfers_us[task->transfer.sending]);
        else if (task->is_one_sided)
            cost_add_transfer(
                view->plan, view->rank,
                &(struct transfer){.bytes = task->one_sided.bytes, .peer = task->one_sided.peer},
                &transfers_us[task->one_sided.wait_count == 0]);
        else
            collectives_us += cost_time_us(view->plan, &task->work);
        longest_us = MAX(longest_us, collectives_us + MAX(transfers_us[0], transfers_us[1]));
    }
    return longest_us;
}

comm_result_t comm_group_estimate(float *microseconds) {
    if (group.depth == 0)
        return error_report(
            NO_RANK,
            error_set(COMM_ERROR_USAGE, "comm_group_estimate was called with no group open"));
    if (microseconds) *microseconds = estimate_us(group.tasks, group.task_count);
    comm_result_t result = microseconds ? group.result : error_null("place for the time");
    if (--group.depth > 0)
        return group_return(NO_RANK, error_set(COMM_ERROR_USAGE,
                                               "comm_group_estimate must end the outermost group"));
    if (microseconds && result != COMM_SUCCESS) error_recall(group.message);
    request_cancel(group.requests);
    forget_calls();
    return error_report(NO_RANK, result);
}

comm_result_t comm_group_end(void) {
    ranges_begin("libcomm group");
    comm_result_t result = group_end();
    ranges_end();
    return error_report(NO_RANK, result);
}
