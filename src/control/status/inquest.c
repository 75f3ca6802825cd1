#include "control/status/inquest.h"
#include "base/system.h"
#include "control/sockets.h"
#include "control/status/culprit.h"

enum { LIMIT_MS = 4000, ANSWER_MS = 700, MOST_OPEN = 64 };

struct inquest {
    pthread_t thread;
    atomic_bool is_cancelled, is_over;
    uint64_t identity;
    int rank;
    struct contact contact;
    struct key secret;
    struct culprit culprit;
};

static void *run(void *argument) {
    struct inquest *inquest = argument;
    struct survey survey = {.end_ms = system_now_ms() + LIMIT_MS,
                            .answer_ms = ANSWER_MS,
                            .most_open = socket_budget(16, MOST_OPEN),
                            .is_cancelled = &inquest->is_cancelled};
    survey_add_contact(&survey, system_process_token(), &inquest->contact, inquest->secret);
    survey_run(&survey);
    const struct surveyed_group *group = survey_find_group(&survey, inquest->identity);
    if (group && inquest->rank < group->nranks && group->places[inquest->rank].report)
        culprit_find(&inquest->culprit, &survey, &group->places[inquest->rank]);
    survey_free(&survey);
    inquest->is_over = true;
    return NULL;
}

struct inquest *inquest_start(uint64_t identity, int rank, const struct contact *contact,
                              struct key secret) {
    struct inquest *inquest;
    if (SYSTEM_ALLOCATE(inquest, 1) != COMM_SUCCESS) return NULL;
    *inquest = (struct inquest){.identity = identity,
                                .rank = rank,
                                .contact = *contact,
                                .secret = wire_observer_secret(secret)};
    if (system_start_thread(&inquest->thread, "comm-inquest", run, inquest) == COMM_SUCCESS)
        return inquest;
    free(inquest);
    return NULL;
}

const char *inquest_finding(const struct inquest *inquest) {
    return inquest->is_over ? inquest->culprit.text : NULL;
}

void inquest_free(struct inquest *inquest) {
    if (!inquest) return;
    inquest->is_cancelled = true;
    pthread_join(inquest->thread, NULL);
    free(inquest);
}
