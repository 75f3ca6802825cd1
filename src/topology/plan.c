/* Checks the paths between the ranks, and runs the steps of plan_steps.h. */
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

static comm_result_t survey_pair(struct plan *plan, int a, int b) {
    enum path path = plan_taken_path(plan, a, b);
    plan->shares_buffers &=
        plan_transport(plan, a, b) == (plan->on_gpu ? TRANSPORT_P2P : TRANSPORT_SHM);
    plan->worst_path = MAX(plan->worst_path, path);
    if (plan->domains.of[a] == plan->domains.of[b]) plan->host_path = MAX(plan->host_path, path);
    if (path != PATH_NETWORK || (plan->transports & TRANSPORT_NETWORK)) return COMM_SUCCESS;
    bool apart = plan->domains.of[a] != plan->domains.of[b];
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
    for (int domain = 0; domain < plan->domains.count; domain++) {
        const int *ranks = grouping_ranks(&plan->domains, domain);
        if (domain > 0) COMM_TRY(survey_pair(plan, 0, ranks[0]));
        for (int i = 1; i < grouping_size(&plan->domains, domain); i++)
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
    COMM_TRY(domains_build(plan));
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
    grouping_free(&plan->hosts);
    grouping_free(&plan->domains);
    grouping_free(&plan->nodes);
    free(plan);
}
