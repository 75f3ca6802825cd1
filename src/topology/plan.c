/* Groups ranks into hosts, checks the paths between them, and runs the steps of plan_steps.h. */
#include "topology/plan.h"
#include "base/error.h"
#include "base/system.h"
#include "topology/plan_steps.h"
#include <stdlib.h>
#include <sys/param.h>

/* Beyond this, links between all pairs cost more than the direct patterns gain. */
enum { AUTOMATIC_DIRECT_RANKS = 16 };

/* With so few ranks, the other algorithms already need a socket between every two. */
enum { NETWORKED_DIRECT_RANKS = 3 };

static comm_result_t check_memory_kinds(const struct plan *plan) {
    for (int rank = 1; rank < plan->nranks; rank++)
        if ((plan->facts[rank].device != COMM_DEVICE_HOST) != plan->on_gpu)
            return error_set(COMM_ERROR_USAGE,
                             "rank %d is on a GPU and rank %d is in host memory. Give every rank a "
                             "GPU, or set the config's memory to COMM_MEMORY_HOST on all.",
                             plan->on_gpu ? 0 : rank, plan->on_gpu ? rank : 0);
    return COMM_SUCCESS;
}

static int compare_hosts(const void *left, const void *right, void *context) {
    const struct rank_facts *facts = context;
    int a = *(const int *)left, b = *(const int *)right;
    if (facts[a].host == facts[b].host) return a - b;
    return facts[a].host < facts[b].host ? -1 : 1;
}

static comm_result_t group_hosts(struct plan *plan) {
    int nranks = plan->nranks;
    COMM_TRY(SYSTEM_ALLOCATE(plan->host_of, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(plan->local_index, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(plan->members, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(plan->host_start, nranks + 1));

    /* Tokens are random, so hosts are numbered by rank: host_of first names the lowest one. */
    for (int rank = 0; rank < nranks; rank++) plan->members[rank] = rank;
    qsort_r(plan->members, nranks, sizeof(int), compare_hosts, (void *)plan->facts);
    for (int i = 0, first = 0; i < nranks; i++) {
        int rank = plan->members[i];
        if (plan->facts[rank].host != plan->facts[plan->members[first]].host) first = i;
        plan->host_of[rank] = plan->members[first];
        plan->local_index[rank] = i - first;
        if (i - first >= plan->largest_host) plan->largest_host = i - first + 1;
    }
    for (int rank = 0; rank < nranks; rank++) {
        int lowest = plan->host_of[rank];
        plan->host_of[rank] = lowest == rank ? plan->host_count++ : plan->host_of[lowest];
        plan->host_start[plan->host_of[rank] + 1]++;
    }
    for (int host = 0; host < plan->host_count; host++)
        plan->host_start[host + 1] += plan->host_start[host];
    for (int rank = 0; rank < nranks; rank++)
        plan->members[plan->host_start[plan->host_of[rank]] + plan->local_index[rank]] = rank;
    return COMM_SUCCESS;
}

static comm_result_t survey_pair(struct plan *plan, int a, int b) {
    enum path path = plan_taken_path(plan, a, b);
    plan->shares_buffers &=
        plan_transport(plan, a, b) == (plan->on_gpu ? TRANSPORT_P2P : TRANSPORT_SHM);
    plan->worst_path = MAX(plan->worst_path, path);
    if (plan->host_of[a] == plan->host_of[b]) plan->host_path = MAX(plan->host_path, path);
    if (path != PATH_NETWORK || (plan->transports & TRANSPORT_NETWORK)) return COMM_SUCCESS;
    bool apart = plan->host_of[a] != plan->host_of[b];
    const char *cause = apart          ? "they are on different hosts"
                        : plan->on_gpu ? "their GPUs lack peer access"
                                       : "p2p is only for GPUs";
    return error_set(COMM_ERROR_ARGUMENT,
                     "COMM_TRANSPORT leaves no transport between ranks %d and %d: %s. Add %s to "
                     "it, or unset it.",
                     a, b, cause, apart ? "tcp or verbs" : "shm");
}

static comm_result_t survey_pairs(struct plan *plan) {
    plan->shares_buffers = true;
    if (!plan->on_gpu) plan->worst_path = plan->host_path = PATH_HOST_MEMORY;
    for (int host = 0; host < plan->host_count; host++) {
        const int *ranks = plan->members + plan->host_start[host];
        if (host > 0) COMM_TRY(survey_pair(plan, 0, ranks[0]));
        for (int i = 1; i < plan_host_size(plan, host); i++)
            for (int j = 0; j < i && j < FACTS_MAX_PEERS; j++)
                COMM_TRY(survey_pair(plan, ranks[j], ranks[i]));
    }
    plan->networked = plan->worst_path == PATH_NETWORK;
    return COMM_SUCCESS;
}

static comm_result_t allow_direct(struct plan *plan, const struct settings *settings) {
    if (settings->algorithm == ALGORITHM_DIRECT && plan->nranks > PLAN_MAX_DIRECT_RANKS)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_ALGO=direct works with at most %d ranks, and this communicator has "
                         "%d. Unset it.",
                         PLAN_MAX_DIRECT_RANKS, plan->nranks);
    bool demanded = settings->algorithm == ALGORITHM_DIRECT ||
                    (settings->reproducible && plan->nranks <= PLAN_MAX_DIRECT_RANKS);
    plan->direct = demanded || plan->nranks <= (plan->networked ? NETWORKED_DIRECT_RANKS
                                                                : AUTOMATIC_DIRECT_RANKS);
    return COMM_SUCCESS;
}

static comm_result_t fill(struct plan *plan, const struct settings *settings) {
    COMM_TRY(check_memory_kinds(plan));
    COMM_TRY(group_hosts(plan));
    COMM_TRY(survey_pairs(plan));
    COMM_TRY(allow_direct(plan, settings));
    COMM_TRY(rails_build(plan));
    COMM_TRY(rings_build(plan));
    COMM_TRY(trees_build(plan));
    COMM_TRY(sizing_choose(plan, settings));
    return uneven_rails_build(plan);
}

comm_result_t plan_create(struct plan **plan, const struct rank_facts *facts, int nranks,
                          const struct settings *settings) {
    COMM_TRY(SYSTEM_ALLOCATE(*plan, 1));
    **plan = (struct plan){.nranks = nranks,
                           .facts = facts,
                           .on_gpu = facts[0].device != COMM_DEVICE_HOST,
                           .forces_ring = settings->algorithm == ALGORITHM_RING,
                           .transports = settings->transports,
                           .p2p_level = settings->p2p_level};
    comm_result_t result = fill(*plan, settings);
    if (result != COMM_SUCCESS) {
        plan_destroy(*plan);
        *plan = NULL;
    }
    return result;
}

void plan_destroy(struct plan *plan) {
    if (!plan) return;
    free(plan->rings);
    for (int tree = 0; tree < 2; tree++) {
        free(plan->parents[tree]);
        free(plan->host_parents[tree]);
    }
    free(plan->rails);
    free(plan->rail_of);
    free(plan->host_rows);
    free(plan->host_of);
    free(plan->local_index);
    free(plan->members);
    free(plan->host_start);
    free(plan);
}
