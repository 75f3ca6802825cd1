#include "transport/net/nccl_plugin/setup_thread.h"

#include "base/system.h"
#include "transport/net/nccl_plugin/log.h"
#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

struct setup_thread {
    const struct gpu *gpu;
    int rank;
    pthread_t handle;
    pthread_mutex_t lock; /* A caller holds it for the whole of its call. */
    sem_t called, returned;

    /* These describe the call under way. A NULL function ends the thread. */
    comm_result_t (*function)(void *);
    void *argument;
    comm_result_t result;
    char message[ERROR_MESSAGE_BYTES];
};

static void *run(void *argument) {
    struct setup_thread *thread = argument;
    while (TEMP_FAILURE_RETRY(sem_wait(&thread->called)) == 0 && thread->function) {
        struct gpu_scope scope = gpu_enter(thread->gpu);
        nccl_log_begin(thread->rank);
        thread->result = thread->function(thread->argument);
        if (thread->result != COMM_SUCCESS)
            snprintf(thread->message, sizeof thread->message, "%s", error_message());
        nccl_log_end();
        gpu_leave(thread->gpu, scope);
        sem_post(&thread->returned);
    }
    return NULL;
}

comm_result_t setup_thread_start(struct setup_thread **started, const struct gpu *gpu, int rank) {
    struct setup_thread *thread;
    COMM_TRY(SYSTEM_ALLOCATE(thread, 1));
    *thread = (struct setup_thread){gpu, rank, .lock = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&thread->called, false, 0);
    sem_init(&thread->returned, false, 0);
    comm_result_t result = system_start_thread(&thread->handle, "comm-net-setup", run, thread);
    if (result == COMM_SUCCESS)
        *started = thread;
    else
        free(thread);
    return result;
}

void setup_thread_stop(struct setup_thread *thread) {
    thread->function = NULL;
    sem_post(&thread->called);
    pthread_join(thread->handle, NULL);
    free(thread);
}

comm_result_t setup_thread_call(struct setup_thread *thread, comm_result_t (*function)(void *),
                                void *argument) {
    pthread_mutex_lock(&thread->lock);
    thread->function = function;
    thread->argument = argument;
    sem_post(&thread->called);
    TEMP_FAILURE_RETRY(sem_wait(&thread->returned));
    comm_result_t result = thread->result;
    if (result != COMM_SUCCESS) error_format("%s", thread->message);
    pthread_mutex_unlock(&thread->lock);
    return result;
}
