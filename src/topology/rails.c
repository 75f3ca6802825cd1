/* Rails: which rank of each host shares a plane of the fabric with which of the others'. */
#include "base/error.h"
#include "base/system.h"
#include "topology/plan_steps.h"
#include <string.h>
#include <sys/param.h>

int rails_compare_places(const void *left, const void *right, void *context) {
    int first = *(const int *)left, second = *(const int *)right;
    const struct rank_facts *facts = context, *a = &facts[first], *b = &facts[second];
    if (a->place.socket != b->place.socket) return a->place.socket - b->place.socket;
    if (a->place.root_port != b->place.root_port)
        return a->place.root_port < b->place.root_port ? -1 : 1;
    if (a->place.address != b->place.address) return a->place.address < b->place.address ? -1 : 1;
    int by_gpu = memcmp(a->uuid, b->uuid, sizeof a->uuid);
    return by_gpu ? by_gpu : first - second;
}

/* NICs of one name are on one plane. Virtual machines renumber their PCI devices, but not these. */
int rails_compare_nics(const void *left, const void *right, void *context) {
    const struct rank_facts *facts = context;
    int by_name = strverscmp(facts[*(const int *)left].nics.names[0],
                             facts[*(const int *)right].nics.names[0]);
    return by_name ? by_name : rails_compare_places(left, right, context);
}

comm_result_t rails_build(struct plan *plan) {
    plan->most_nics = plan->chain_width = 1;
    for (int rank = 0; rank < plan->nranks; rank++)
        plan->most_nics = MAX(plan->most_nics, plan->facts[rank].nics.count);
    int size = plan->nodes.largest;
    if (plan->nodes.count == 1 || size > PLAN_MAX_RAILS || size * plan->nodes.count != plan->nranks)
        return COMM_SUCCESS;
    plan->rail_count = size;
    COMM_TRY(SYSTEM_ALLOCATE(plan->rails, plan->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(plan->rail_of, plan->nranks));
    memcpy(plan->rails, plan->nodes.members, plan->nranks * sizeof *plan->rails);
    for (int first = 0; first < plan->nranks; first += size)
        qsort_r(plan->rails + first, size, sizeof(int), rails_compare_nics, (void *)plan->facts);
    for (int i = 0; i < plan->nranks; i++) plan->rail_of[plan->rails[i]] = i % size;
    plan->chain_width = size;
    for (int i = 0; i < plan->nranks; i++)
        if (plan->nodes.members[i] != i) plan->chain_width = 1;
    return COMM_SUCCESS;
}
