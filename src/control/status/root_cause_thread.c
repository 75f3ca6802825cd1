#include "control/status/root_cause_thread.h"
#include "base/system.h"
#include "control/socket/socket.h"
#include <sys/param.h>

enum { SHORTEST_LIMIT_MS = 4000, LONGEST_LIMIT_MS = 10000, ANSWER_MS = 700, MAX_OPEN = 64 };

/* The cause is one part of a message that other ranks are sent. */
enum { CAUSE_BYTES = WIRE_TEXT_BYTES / 2 };

struct root_cause_thread {
    pthread_t thread;
    atomic_bool is_cancelled, is_done;
    uint64_t comm_hash;
    int rank, nranks;
    struct status_client client;
    const struct status_rank *ranks;
    struct root_cause cause;
};

int64_t root_cause_thread_limit_ms(int nranks) {
    return MIN(SHORTEST_LIMIT_MS + nranks, LONGEST_LIMIT_MS);
}

static void *run(void *argument) {
    struct root_cause_thread *search = argument;
    struct status_client *client = &search->client;
    status_client_run(client);
    struct status_group *group = status_client_find_group(client, search->comm_hash);
    if (group && group->nranks == search->nranks && group->ranks[search->rank].report) {
        status_client_ask_ranks(client, group, 0, group->nranks);
        search->ranks = group->ranks;
        root_cause_find(&search->cause, client, &group->ranks[search->rank], CAUSE_BYTES);
    }
    search->is_done = true;
    return NULL;
}

struct root_cause_thread *root_cause_thread_start(uint64_t comm_hash, int rank, int nranks,
                                                  const struct endpoint *endpoint,
                                                  struct auth_key secret) {
    struct root_cause_thread *search;
    if (SYSTEM_ALLOCATE(search, 1) != COMM_SUCCESS) return NULL;
    *search = (struct root_cause_thread){.comm_hash = comm_hash, .rank = rank, .nranks = nranks};
    search->client =
        (struct status_client){.end_ms = system_now_ms() + root_cause_thread_limit_ms(nranks),
                               .answer_ms = ANSWER_MS,
                               .max_open = socket_budget(16, MAX_OPEN),
                               .is_cancelled = &search->is_cancelled};
    status_client_add_endpoint(&search->client, system_process_token(), endpoint,
                               auth_observer_secret(secret));
    if (system_start_thread(&search->thread, "comm-root-cause", run, search) == COMM_SUCCESS)
        return search;
    status_client_free(&search->client);
    free(search);
    return NULL;
}

bool root_cause_thread_is_done(const struct root_cause_thread *search) { return search->is_done; }

const char *root_cause_thread_text(const struct root_cause_thread *search) {
    return search->cause.text;
}

const struct status_rank *root_cause_thread_ranks(const struct root_cause_thread *search) {
    return search->ranks;
}

void root_cause_thread_free(struct root_cause_thread *search) {
    if (!search) return;
    search->is_cancelled = true;
    pthread_join(search->thread, NULL);
    status_client_free(&search->client);
    free(search);
}
