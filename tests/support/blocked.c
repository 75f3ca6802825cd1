#include "blocked.h"
#include "base/system.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "job_state.h"

void blocked_await(comm_t comm) {
    CHECK_OK(handle_table_find(comm, &comm));
    while (!journal_is_blocked(comm->journal)) system_sleep_us(1000);
}

static pthread_t start_thread(void *(*run)(void *), comm_t comm) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run, comm) == 0);
    return thread;
}

static void *count_when_blocked(void *comm) {
    blocked_await(comm);
    job_state->blocked_ranks++;
    return NULL;
}

void blocked_await_others(const struct rank *rank, comm_t comm, int last) {
    rank_barrier();
    if (rank->index != last) {
        pthread_detach(start_thread(count_when_blocked, comm));
        return;
    }
    while (job_state->blocked_ranks < rank->count - 1) system_sleep_us(1000);
    job_state->blocked_ranks = 0;
}

static void *revoke_when_blocked(void *comm) {
    blocked_await(comm);
    CHECK_OK(comm_revoke(comm));
    return NULL;
}

pthread_t blocked_revoke(comm_t comm) { return start_thread(revoke_when_blocked, comm); }
