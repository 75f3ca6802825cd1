#include "core/creation.h"
#include "core/init.h"
#include "core/system.h"
#include <stdio.h>

struct split_entry {
    int32_t color, key;
    comm_unique_id_t id; /* from each new rank 0 */
};

/* Numbers the child, and gives the old rank of its rank 0. */
static int place_child(const struct creation *creation, const struct split_entry *all) {
    comm_t child = creation->comm, parent = creation->parent;
    int leader = -1, rank = 0;
    for (int old = 0; old < parent->nranks; old++) {
        if (all[old].color != creation->color) continue;
        child->nranks++;
        rank +=
            all[old].key < creation->key || (all[old].key == creation->key && old < parent->rank);
        if (leader < 0 || all[old].key < all[leader].key) leader = old;
    }
    child->rank = child->failure.rank = rank;
    return leader;
}

static comm_result_t exchange_colors(struct creation *creation, struct split_entry *all) {
    comm_t parent = creation->parent;
    all[parent->rank] = (struct split_entry){.color = creation->color, .key = creation->key};
    COMM_TRY(bootstrap_all_gather(parent->peers, all, sizeof *all));
    int leader = creation->comm ? place_child(creation, all) : -1;
    if (leader == parent->rank) {
        struct settings settings = parent->settings;
        settings.id[0] = '\0';
        COMM_TRY(bootstrap_create_id(&all[leader].id, &settings));
    }
    COMM_TRY(bootstrap_all_gather(parent->peers, all, sizeof *all));
    if (leader >= 0) creation->id = all[leader].id;
    return COMM_SUCCESS;
}

/* A rank that fails here breaks the parent, or the others would wait for it. */
static comm_result_t split_parent(struct creation *creation) {
    comm_t parent = creation->parent;
    while (parent->splits_exchanged != creation->turn) {
        COMM_TRY(failure_check(&parent->failure));
        system_sleep_us(100);
    }
    struct split_entry *all;
    comm_result_t result = SYSTEM_ALLOCATE(all, parent->nranks);
    if (result == COMM_SUCCESS) result = exchange_colors(creation, all);
    free(all);
    parent->splits_exchanged++;
    return result == COMM_SUCCESS ? result : failure_raise(&parent->failure, result);
}

static void keep_result(struct creation *creation, comm_result_t result) {
    if (result != COMM_SUCCESS && creation->comm)
        result = failure_raise(&creation->comm->failure, result);
    creation->result = result;
    snprintf(creation->message, sizeof creation->message, "%s", error_message());
}

static void run(struct creation *creation) {
    comm_result_t result = creation->parent ? split_parent(creation) : COMM_SUCCESS;
    if (result == COMM_SUCCESS && creation->comm) {
        error_format("%s", creation->message);
        result = init_communicator(creation->comm, &creation->id, creation->result,
                                   creation->parent ? &creation->parent->failure : NULL);
    }
    keep_result(creation, result);
}

static void finish(struct creation *creation) {
    comm_t comm = creation->comm;
    if (creation->parent) communicator_drop(creation->parent);
    if (comm && creation->result != COMM_SUCCESS && creation->handle) {
        *creation->handle = NULL;
        communicator_close(comm);
    }
    if (comm) {
        comm->initialising = false;
        communicator_drop(comm);
    }
    free(creation);
}

static void *run_on_thread(void *argument) {
    struct creation *creation = argument;
    run(creation);
    if (creation->nonblocking) finish(creation);
    return NULL;
}

/* Gives false if the creation now belongs to its thread. */
static bool start_thread(struct creation *creation) {
    bool nonblocking = creation->nonblocking;
    comm_t *handle = creation->handle;
    if (nonblocking) creation->handle = NULL;
    pthread_t thread;
    comm_result_t result = system_start_thread(&thread, "comm-init", run_on_thread, creation);
    if (result != COMM_SUCCESS) {
        creation->handle = handle;
        if (creation->parent) failure_raise(&creation->parent->failure, result);
        keep_result(creation, result);
        return true;
    }
    if (nonblocking) {
        pthread_detach(thread);
        return false;
    }
    creation->thread = thread;
    creation->has_thread = true;
    return true;
}

comm_result_t creation_run(struct creation *list) {
    communicator_sweep();
    comm_result_t result = COMM_SUCCESS;
    struct creation *awaited = NULL;
    while (list) {
        struct creation *creation = list;
        list = creation->next;
        if (creation->parent) creation->turn = creation->parent->splits_called++;
        if (!list && !creation->nonblocking) {
            run(creation);
        } else if (!start_thread(creation)) {
            result = COMM_IN_PROGRESS;
            continue;
        }
        creation->next = awaited;
        awaited = creation;
    }
    char message[ERROR_MESSAGE_BYTES] = "";
    while (awaited) {
        struct creation *creation = awaited;
        awaited = creation->next;
        if (creation->has_thread) pthread_join(creation->thread, NULL);
        /* The cause says more than its echo on the other ranks. */
        if (creation->result != COMM_SUCCESS && (!message[0] || result == COMM_ERROR_REMOTE)) {
            result = creation->result;
            snprintf(message, sizeof message, "%s", creation->message);
        }
        finish(creation);
    }
    if (message[0]) error_recall(message);
    return result;
}

void creation_cancel(struct creation *list) {
    while (list) {
        struct creation *creation = list;
        list = creation->next;
        creation->result = COMM_ERROR_USAGE;
        finish(creation);
    }
}
