/* Two spanning trees that share the work: the inner nodes of one are leaves of the other. */
#include "base/error.h"
#include "base/system.h"
#include "topology/plan_steps.h"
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

static void span_ranks(const struct plan *plan, int tree) {
    for (int i = 0; i < plan->nranks; i++) {
        int parent = binary_parent(i, plan->nranks, tree);
        plan->parents[tree][plan->rings[i]] = parent < 0 ? -1 : plan->rings[parent];
    }
}

/* Hangs a stretch of a ring below `parent`, by the linked rank nearest to its middle. There always
 * is one, as the stretch ends next to the parent. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as a host has GPUs
static void span_mesh(const struct plan *plan, int tree, const int *ranks, int count, int parent) {
    int top = -1, middle = (count - tree) / 2;
    for (int i = 0; i < count; i++)
        if ((parent < 0 || plan_taken_path(plan, parent, ranks[i]) <= PATH_NVLINK) &&
            (top < 0 || abs(i - middle) < abs(top - middle)))
            top = i;
    if (top < 0) return;
    plan->parents[tree][ranks[top]] = parent;
    span_mesh(plan, tree, ranks, top, ranks[top]);
    span_mesh(plan, tree, ranks + top + 1, count - top - 1, ranks[top]);
}

/* A host's chain is its stretch of a ring, so it starts at a NIC and follows the fastest links. A
 * domain of several hosts has a binary tree in its place. */
static void span_domains(const struct plan *plan, int tree, int ring) {
    for (int domain = 0; domain < plan->domains.count; domain++) {
        int above = binary_parent(domain, plan->domains.count, tree);
        int top = *rings_chain_at(plan, ring, domain, 0);
        plan->parents[tree][top] = above < 0 ? -1 : *rings_chain_at(plan, ring, above, 0);
        for (int step = 1; step < grouping_size(&plan->domains, domain); step++)
            plan->parents[tree][*rings_chain_at(plan, ring, domain, step)] = *rings_chain_at(
                plan, ring, domain, plan_uses_mnnvl(plan, top) ? step / 2 : step - 1);
    }
}

comm_result_t trees_build(struct plan *plan) {
    for (int tree = 0; tree < 2; tree++) {
        int ring = tree % plan->ring_count;
        COMM_TRY(SYSTEM_ALLOCATE(plan->parents[tree], plan->nranks));
        COMM_TRY(SYSTEM_ALLOCATE(plan->host_parents[tree], plan->nodes.count));
        for (int node = 0; node < plan->nodes.count; node++)
            plan->host_parents[tree][node] = binary_parent(node, plan->nodes.count, tree);
        if (plan->domains.count > 1) {
            plan->tree_reason =
                plan_has_mnnvl(plan)
                    ? "two binary trees over the NVLink domains, with one inside each"
                    : "two binary trees over the hosts, with a chain inside each host";
            span_domains(plan, tree, ring);
        } else if (plan->local_path <= PATH_NVLINK && plan->worst_path > PATH_NVLINK) {
            plan->tree_reason = "two binary trees that keep to the NVLinks of the mesh";
            span_mesh(plan, tree, plan_ring(plan, ring), plan->nranks, -1);
        } else {
            plan->tree_reason =
                "two binary trees; a rank that forwards in one is a leaf of the other";
            span_ranks(plan, tree);
        }
    }
    return COMM_SUCCESS;
}
