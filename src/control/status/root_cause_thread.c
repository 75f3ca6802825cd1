#include "control/status/root_cause_thread.h"
#include "base/system.h"
#include "control/sockets.h"
#include "control/status/root_cause.h"

enum { LIMIT_MS = 4000, ANSWER_MS = 700, MAX_OPEN = 64 };

struct root_cause_thread {
    pthread_t thread;
    atomic_bool is_cancelled, is_over;
    uint64_t identity;
    int rank;
    struct endpoint endpoint;
    struct auth_key secret;
    struct root_cause cause;
};

static void *run(void *argument) {
    struct root_cause_thread *search = argument;
    struct status_client client = {.end_ms = system_now_ms() + LIMIT_MS,
                                   .answer_ms = ANSWER_MS,
                                   .max_open = socket_budget(16, MAX_OPEN),
                                   .is_cancelled = &search->is_cancelled};
    status_client_add_endpoint(&client, system_process_token(), &search->endpoint, search->secret);
    status_client_run(&client);
    const struct status_group *group = status_client_find_group(&client, search->identity);
    if (group && search->rank < group->nranks && group->places[search->rank].report)
        root_cause_find(&search->cause, &client, &group->places[search->rank]);
    status_client_free(&client);
    search->is_over = true;
    return NULL;
}

struct root_cause_thread *root_cause_thread_start(uint64_t identity, int rank,
                                                  const struct endpoint *endpoint,
                                                  struct auth_key secret) {
    struct root_cause_thread *search;
    if (SYSTEM_ALLOCATE(search, 1) != COMM_SUCCESS) return NULL;
    *search = (struct root_cause_thread){.identity = identity,
                                         .rank = rank,
                                         .endpoint = *endpoint,
                                         .secret = auth_observer_secret(secret)};
    if (system_start_thread(&search->thread, "comm-inquest", run, search) == COMM_SUCCESS)
        return search;
    free(search);
    return NULL;
}

const char *inquest_finding(const struct root_cause_thread *search) {
    return search->is_over ? search->cause.text : NULL;
}

void root_cause_thread_free(struct root_cause_thread *search) {
    if (!search) return;
    search->is_cancelled = true;
    pthread_join(search->thread, NULL);
    free(search);
}
