/* Rails where hosts differ in their numbers of ranks.
 *
 * All data must pass the NICs of the smallest host, so more rails than that host has ranks would
 * gain nothing. Each of its ranks is joined by the rank of every other host that has the same NIC.
 * The other ranks have no rail. A rank may take several NICs in turn, so each channel can have
 * other ranks on its rails. */
#include "base/error.h"
#include "base/system.h"
#include "topology/plan_steps.h"
#include <string.h>
#include <sys/param.h>

/* Each host's ranks in the order of their NICs, with the NIC that each uses on one channel. */
struct candidate {
    int rank;
    const char *nic;
};

/* The NICs of the smallest host. The first `common` of them are on every host. */
struct rail_nics {
    const char *names[PLAN_MAX_RAILS];
    int common;
};

static int count_users(const struct candidate *ranks, int count, const char *nic) {
    int users = 0;
    for (int i = 0; i < count; i++) users += strcmp(ranks[i].nic, nic) == 0;
    return users;
}

static bool all_hosts_have(const struct plan *plan, const struct candidate *all, const char *nic,
                           int users) {
    for (int host = 0; host < plan->nodes.count; host++)
        if (count_users(all + plan->nodes.start[host], grouping_size(&plan->nodes, host), nic) <
            users)
            return false;
    return true;
}

static struct rail_nics list_nics(const struct plan *plan, const struct candidate *all) {
    int smallest = 0;
    while (grouping_size(&plan->nodes, smallest) > plan->nodes.smallest) smallest++;
    const struct candidate *ranks = all + plan->nodes.start[smallest];
    struct rail_nics nics = {0};
    for (int i = 0, others = plan->nodes.smallest; i < plan->nodes.smallest; i++) {
        bool is_common =
            all_hosts_have(plan, all, ranks[i].nic, count_users(ranks, i + 1, ranks[i].nic));
        nics.names[is_common ? nics.common++ : --others] = ranks[i].nic;
    }
    return nics;
}

/* A host that lacks a rail's NIC puts any rank on that rail that has none yet. */
static void fill_row(const struct plan *plan, int *row, int host, const struct candidate *ranks,
                     const struct rail_nics *nics) {
    int size = grouping_size(&plan->nodes, host), *locals = row + plan->nodes.largest, taken = 0;
    for (int i = 0; i < plan->nodes.largest; i++)
        row[i] = i < size ? plan->nodes.members[plan->nodes.start[host] + i] : -1;
    for (int rail = 0; rail < plan->rail_count; rail++) locals[rail] = -1;
    for (int takes_any = 0; takes_any < 2; takes_any++)
        for (int rail = 0; rail < plan->rail_count; rail++)
            for (int i = 0; i < size && locals[rail] < 0; i++) {
                int local = plan->nodes.index[ranks[i].rank];
                if (taken >> local & 1) continue;
                if (!takes_any && strcmp(ranks[i].nic, nics->names[rail]) != 0) continue;
                locals[rail] = local;
                taken |= 1 << local;
            }
    locals[plan->rail_count] = taken;
}

static void turn_to_channel(const struct plan *plan, struct candidate *all, int channel) {
    for (int i = 0; i < plan->nranks; i++) {
        const char *nic = plan_nic(plan, all[i].rank, channel);
        all[i].nic = nic ? nic : "";
    }
}

static void copy_first_channel(struct plan *plan) {
    for (int rank = 0; rank < plan->nranks; rank++) plan->rail_of[rank] = PLAN_NO_RAIL;
    for (int host = 0; host < plan->nodes.count; host++)
        for (int rail = 0; rail < plan->rail_count; rail++) {
            const int *row = plan_host_row(plan, 0, host);
            int rank = row[row[plan->nodes.largest + rail]];
            plan->rails[host * plan->rail_count + rail] = rank;
            plan->rail_of[rank] = rail;
        }
}

/* Hosts that have lost different GPUs have fewer NICs in common than the smallest has ranks. Many
 * fabrics are slow between rails, so up to a third of the rails are given up to avoid that. */
static comm_result_t match_ranks(struct plan *plan, struct candidate *all) {
    turn_to_channel(plan, all, 0);
    int common = list_nics(plan, all).common;
    plan->rail_count = 3 * common >= 2 * plan->nodes.smallest ? common : plan->nodes.smallest;
    plan->row_channels = plan->most_nics > 1 ? plan->channels : 1;
    COMM_TRY(SYSTEM_ALLOCATE(plan->host_rows, plan_host_rows_length(plan)));
    for (int channel = 0; channel < plan->row_channels; channel++) {
        turn_to_channel(plan, all, channel);
        struct rail_nics nics = list_nics(plan, all);
        for (int host = 0; host < plan->nodes.count; host++)
            fill_row(plan, plan_host_row(plan, channel, host), host, all + plan->nodes.start[host],
                     &nics);
    }
    COMM_TRY(SYSTEM_ALLOCATE(plan->rails, plan->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(plan->rail_of, plan->nranks));
    copy_first_channel(plan);
    return COMM_SUCCESS;
}

static int compare_candidates(const void *left, const void *right, void *facts) {
    return rails_compare_nics(&((const struct candidate *)left)->rank,
                              &((const struct candidate *)right)->rank, facts);
}

comm_result_t uneven_rails_build(struct plan *plan) {
    if (plan->nodes.smallest == plan->nodes.largest || plan->nodes.largest > PLAN_MAX_RAILS)
        return COMM_SUCCESS;
    struct candidate *all;
    COMM_TRY(SYSTEM_ALLOCATE(all, plan->nranks));
    plan->has_uneven_chain = true;
    for (int i = 0; i < plan->nranks; i++) {
        all[i].rank = plan->nodes.members[i];
        plan->has_uneven_chain &= plan->nodes.members[i] == i;
    }
    for (int host = 0; host < plan->nodes.count; host++)
        qsort_r(all + plan->nodes.start[host], grouping_size(&plan->nodes, host), sizeof *all,
                compare_candidates, (void *)plan->facts);
    comm_result_t result = match_ranks(plan, all);
    free(all);
    return result;
}
