#include "transport/gpu_direct.h"
#include "base/log.h"
#include "transport/gpu_trial.h"

/* Adds links in both directions with each partner, through each NIC. */
static comm_result_t add_links(struct gpu_trial *trial) {
    const struct plan *plan = trial->me->plan;
    int rank = trial->me->rank, first = gpu_trial_first_channel(plan, trial->kind);
    COMM_TRY(staging_reserve(&trial->staging, 1));
    for (int peer = 0; peer < plan->nranks; peer++) {
        if (gpu_trial_partner(plan, rank) != peer && gpu_trial_partner(plan, peer) != rank)
            continue;
        for (int end = 0;
             end < 2 * plan->most_nics && local_uses(trial->me, peer, TRANSPORT_NETWORK); end++)
            COMM_TRY(gpu_trial_add_link(trial, peer, first + end / 2, end % 2));
    }
    return COMM_SUCCESS;
}

/* The fabric may force a link onto a NIC that is far from the GPU, which is then not tried. */
static comm_result_t try_planned(struct gpu_trial *trial, int *objector) {
    const struct member *me = trial->me;
    struct placement planned = {me->plan, trial->network, .rank = me->rank};
    const struct nearest_nics *nics = &me->plan->facts[me->rank].nics;
    planned.takes_any_nic = nics->count == 0;
    struct nic_set near = {0};
    for (int i = 0; i < nics->count; i++) nic_set_add(&near, nics->names[i]);
    planned.passed[false] = planned.passed[true] = (struct passed_nics){near, near};
    network_limit_nics(trial->network, NICS_PLANNED);
    trial->placement = &planned;
    comm_result_t result = gpu_trial_run(trial, add_links, objector);
    trial->placement = NULL;
    network_limit_nics(trial->network, NICS_ANY);
    return result;
}

/* A broken link may move only to a NIC that has passed the test transfers too. */
static comm_result_t try_spares(struct gpu_trial *trial, struct placement *placement) {
    int objector;
    trial->kind = TRIAL_SPARE_NICS;
    COMM_TRY(gpu_trial_run(trial, add_links, &objector));
    if (objector == trial->me->rank)
        log_info(objector, "links will not turn to other NICs, as GPUDirect fails there: %s",
                 error_message());
    for (int sending = 0; sending < 2; sending++)
        placement->passed[sending].any = trial->passed[sending];
    network_limit_nics(trial->network, objector == NO_RANK ? NICS_PLANNED_AND_SPARE : NICS_PLANNED);
    return COMM_SUCCESS;
}

/* Processors pass reads between PCIe devices on slowly, and some not at all. Over C2C, a NIC
 * reaches the GPU's memory as it does the processor's. */
static enum path farthest_nic(const struct rank_facts *facts, enum nic_level level) {
    if (level == NIC_LEVEL_HOST) return PATH_ACROSS_SOCKETS;
    bool takes_socket = level == NIC_LEVEL_SOCKET || (level == NIC_LEVEL_C2C && facts->has_c2c);
    return takes_socket ? PATH_HOST_BRIDGE : PATH_PCIE_SWITCH;
}

comm_result_t gpu_direct_may_try(const struct rank_facts *facts, bool is_offered,
                                 const struct settings *settings) {
    if (settings->gpu_direct != TRISTATE_AUTO)
        return error_set(COMM_ERROR_USAGE, "COMM_GPU_DIRECT is set there");
    if (!is_offered)
        return error_set(COMM_ERROR_SYSTEM, "the transport cannot reach its GPU's memory");
    if (facts->nics.path > farthest_nic(facts, settings->gpu_direct_level) &&
        facts->nics.path <= PATH_ACROSS_SOCKETS)
        return error_set(COMM_ERROR_SYSTEM,
                         "%s is further from the GPU than COMM_GPU_DIRECT_LEVEL allows",
                         facts->nics.names[0]);
    return COMM_SUCCESS;
}

comm_result_t gpu_direct_decide(bool *uses, struct placement *placement, const struct member *me,
                                struct network *network, const struct settings *settings,
                                comm_stream_t stream) {
    enum tristate wish = settings->gpu_direct;
    static const char staged[] = "data between hosts passes through host memory";
    bool is_offered = staging_offers_gpu_direct(me->gpu, network);
    *uses = placement->takes_any_nic = wish == TRISTATE_ON && is_offered;
    if (wish == TRISTATE_ON && !is_offered && me->plan->hosts.index[me->rank] == 0)
        log_warn(me->rank, "COMM_GPU_DIRECT=1, but the transport cannot reach GPU memory, so %s",
                 staged);
    int objector;
    COMM_TRY(gpu_trial_find_objector(
        &objector, me, gpu_direct_may_try(&me->plan->facts[me->rank], is_offered, settings)));
    if (objector != NO_RANK) {
        if (!*uses) log_info(me->rank, "%s. On rank %d, %s", staged, objector, error_message());
        return COMM_SUCCESS;
    }
    struct gpu_trial trial = {TRIAL_USUAL_NICS, me, network, .stream = stream};
    comm_result_t result = try_planned(&trial, &objector);
    *uses = result == COMM_SUCCESS && objector == NO_RANK;
    if (result == COMM_SUCCESS && objector == me->rank)
        log_warn(me->rank, "GPUDirect does not work here, so %s: %s", staged, error_message());
    if (*uses) log_info(me->rank, "GPUDirect has passed its test transfers");
    for (int sending = 0; sending < 2; sending++)
        placement->passed[sending] =
            (struct passed_nics){trial.passed[sending], trial.passed[sending]};
    if (*uses && network_has_spare_nics(network)) result = try_spares(&trial, placement);
    return result;
}
