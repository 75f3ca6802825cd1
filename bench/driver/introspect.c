#include "introspect.h"
#include "base/error.h"
#include "base/types.h"
#include "collectives/norm_plan.h"
#include "collectives/zero_copy.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "workload.h"
#include <sys/param.h>

enum kind introspect_kind(enum collective collective) {
    static const enum kind kinds[] = {[ALL_REDUCE] = KIND_ALL_REDUCE,
                                      [ALL_GATHER] = KIND_ALL_GATHER,
                                      [REDUCE_SCATTER] = KIND_REDUCE_SCATTER,
                                      [BROADCAST] = KIND_BROADCAST,
                                      [REDUCE] = KIND_REDUCE};
    return kinds[collective];
}

/* These are the errors that docs/networks.md states. */
static float wire_error(const struct work *work, const struct plan *plan) {
    if (!algorithm_of(work)->has_wire_type) return 0;
    return (work->parameter == COMM_WIRE_INT8 ? 0.015F : 0.004F) *
           (plan->nodes.count > 8 ? 2.0F : 1.0F);
}

struct prediction introspect_predict(comm_t handle, const struct call *call, bool registered,
                                     double hop_us) {
    comm_t comm;
    if (call->collective > REDUCE || call->nranks == 1 ||
        handle_table_find(handle, &comm) != COMM_SUCCESS)
        return (struct prediction){0};
    struct work work = {.kind = introspect_kind(call->collective),
                        .type = call->type,
                        .op = call->op == COMM_AVG ? COMM_SUM : call->op,
                        .total_bytes = workload_bytes(call)};
    choices_partition(&comm->resources.link_plan->choices, &work);
    if (registered && work_may_offer(&work)) return (struct prediction){.algorithm = "zero-copy"};
    const struct algorithm *row = &algorithms[work.algorithm];
    struct plan plan = *comm->resources.plan;
    plan.rdma_hop_us = (float)hop_us;
    return (struct prediction){row->name,
                               work.latency ? "latency" : "bandwidth",
                               hop_us ? cost_time_us(&plan, &work) : 0,
                               work.channels,
                               MIN(work.channels, partition_blocks(&work, &plan)),
                               wire_error(&work, &plan)};
}

struct prediction introspect_norm(comm_t handle, size_t tokens, size_t hidden, comm_type_t type) {
    comm_t comm;
    struct norm_call norm = {.tokens = tokens, .row_bytes = hidden * type_bytes(type)};
    struct work work = {.type = type, .total_bytes = tokens * norm.row_bytes};
    device_require(handle_table_find(handle, &comm));
    device_require(norm_plan_prepare(comm->resources.link_plan, &work, &norm));
    return (struct prediction){.algorithm = algorithm_of(&work)->name,
                               .protocol = norm.form == NORM_SLICED     ? "fused in slices"
                                           : norm.form != NORM_SEPARATE ? "fused"
                                           : work.latency               ? "latency"
                                                                        : "bandwidth"};
}

comm_result_t introspect_detect_topology(comm_t handle) {
    comm_t comm;
    COMM_TRY(handle_table_find(handle, &comm));
    struct rank_facts facts = comm->resources.facts[comm->rank];
    return facts_detect(&facts, &comm->settings);
}
