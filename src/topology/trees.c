/* Two spanning trees that share the work: the inner nodes of one are leaves of the other. */
#include "core/error.h"
#include "core/system.h"
#include "topology/planner.h"
#include <stdlib.h>

/* Numbered in order from 1, a balanced binary tree has its leaves at the odd positions, and a
 * position's height is its count of trailing zeros. The second tree moves every node on by one. */
static int binary_parent(int node, int count, int tree) {
    int position = (node + tree) % count + 1;
    do {
        int height = position & -position;
        if (2 * height > count) return -1;
        position = (position - height) | 2 * height;
    } while (position > count);
    return (position - 1 - tree + count) % count;
}

static void span_ranks(const struct plan *plan, int tree, const int *order) {
    for (int i = 0; i < plan->nranks; i++) {
        int parent = binary_parent(i, plan->nranks, tree);
        plan->parents[tree][order[i]] = parent < 0 ? -1 : order[parent];
    }
}

/* A host's chain is its stretch of a ring, so it starts at a NIC and follows the fastest links. */
static void span_hosts(const struct plan *plan, int tree, const int *order) {
    for (int host = 0; host < plan->host_count; host++) {
        const int *chain = order + plan->host_start[host];
        int above = binary_parent(host, plan->host_count, tree);
        plan->parents[tree][chain[0]] = above < 0 ? -1 : order[plan->host_start[above]];
        for (int i = 1; i < plan_host_size(plan, host); i++)
            plan->parents[tree][chain[i]] = chain[i - 1];
    }
}

comm_result_t trees_build(struct plan *plan) {
    for (int tree = 0; tree < 2; tree++) {
        COMM_TRY(SYSTEM_ALLOCATE(plan->parents[tree], plan->nranks));
        if (plan->host_count > 1)
            span_hosts(plan, tree, plan->rings + tree % plan->ring_count * plan->nranks);
        else
            span_ranks(plan, tree, plan->rings);
    }
    return COMM_SUCCESS;
}
