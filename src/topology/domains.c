/* Groups the ranks into hosts, the hosts into NVLink domains, and divides those into nodes. */
#include "base/error.h"
#include "base/system.h"
#include "topology/plan_steps.h"
#include <sys/param.h>

/* Gives zero for a rank that cannot use NVLink between hosts. Other keys are above any host's
 * number. */
static uint64_t fabric_key(const struct plan *plan, int rank) {
    const struct rank_facts *facts = &plan->facts[rank];
    if (!plan->on_gpu || facts->fabric.state != FABRIC_READY ||
        !(plan_allowed_transports(plan, rank, rank) & TRANSPORT_P2P))
        return 0;
    uint64_t key = facts->fabric.clique;
    for (size_t i = 0; i < sizeof facts->fabric.cluster; i++)
        key = key * 0x9e3779b97f4a7c15 + facts->fabric.cluster[i];
    return key | UINT64_C(1) << 63;
}

/* A host whose ranks are not all in one domain is a domain by itself. */
static void find_domain_keys(const struct plan *plan, uint64_t *keys) {
    for (int host = 0; host < plan->hosts.count; host++) {
        const int *ranks = grouping_ranks(&plan->hosts, host);
        int size = grouping_size(&plan->hosts, host);
        uint64_t key = fabric_key(plan, ranks[0]);
        for (int i = 1; i < size; i++)
            if (fabric_key(plan, ranks[i]) != key) key = 0;
        for (int i = 0; i < size; i++) keys[ranks[i]] = key ? key : (uint64_t)host;
    }
}

static int count_hosts(const struct plan *plan, int domain) {
    const int *ranks = grouping_ranks(&plan->domains, domain);
    int count = 0;
    for (int i = 0; i < grouping_size(&plan->domains, domain); i++)
        count += plan->hosts.index[ranks[i]] == 0;
    return count;
}

/* Nodes of one size have a rail for every rank, and are worth up to half of the largest size. */
static int most_hosts_in_node(const struct plan *plan) {
    int most = MAX(PLAN_MAX_RAILS / plan->hosts.largest, 1);
    for (int hosts = most; 2 * hosts >= most && plan->domains.largest > PLAN_MAX_RAILS; hosts--) {
        int domain = 0;
        while (domain < plan->domains.count && count_hosts(plan, domain) % hosts == 0) domain++;
        if (domain == plan->domains.count) return hosts;
    }
    return plan->domains.largest > PLAN_MAX_RAILS ? most : PLAN_MAX_RAILS;
}

/* Nodes are made of whole hosts, so that all have the same kinds of NIC in the same order. */
static void find_node_keys(const struct plan *plan, uint64_t *keys) {
    int most_hosts = most_hosts_in_node(plan);
    for (int domain = 0; domain < plan->domains.count; domain++) {
        const int *ranks = grouping_ranks(&plan->domains, domain);
        int hosts = count_hosts(plan, domain), nodes = howmany(hosts, most_hosts), seen = 0;
        for (int i = 0; i < grouping_size(&plan->domains, domain); i++) {
            int first = *grouping_ranks(&plan->hosts, plan->hosts.of[ranks[i]]);
            keys[ranks[i]] = first == ranks[i]
                                 ? (uint64_t)domain << 32 | (uint64_t)seen++ * nodes / hosts
                                 : keys[first];
        }
    }
}

static comm_result_t group(struct plan *plan, uint64_t *keys) {
    for (int rank = 0; rank < plan->nranks; rank++) keys[rank] = plan->facts[rank].host;
    COMM_TRY(grouping_create(&plan->hosts, keys, plan->nranks));
    find_domain_keys(plan, keys);
    COMM_TRY(grouping_create(&plan->domains, keys, plan->nranks));
    find_node_keys(plan, keys);
    return grouping_create(&plan->nodes, keys, plan->nranks);
}

comm_result_t domains_build(struct plan *plan) {
    uint64_t *keys;
    COMM_TRY(SYSTEM_ALLOCATE(keys, plan->nranks));
    comm_result_t result = group(plan, keys);
    free(keys);
    return result;
}
