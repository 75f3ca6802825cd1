/* Ring orders that enter and leave each host once. */
#include "core/error.h"
#include "core/system.h"
#include "topology/planner.h"
#include <stdlib.h>
#include <string.h>

comm_result_t rings_build(struct plan *plan) {
    plan->ring_count = 1;
    COMM_TRY(SYSTEM_ALLOCATE(plan->rings, plan->nranks));
    memcpy(plan->rings, plan->members, plan->nranks * sizeof(int));
    plan->local_route = plan->on_gpu ? PATH_SAME_GPU : PATH_HOST_MEMORY;
    for (int i = 0; i < plan->nranks; i++) {
        int a = plan->rings[i], b = plan->rings[(i + 1) % plan->nranks];
        if (a == b || plan->host_of[a] != plan->host_of[b]) continue;
        if (plan_route(plan, a, b) > plan->local_route) plan->local_route = plan_route(plan, a, b);
    }
    return COMM_SUCCESS;
}
