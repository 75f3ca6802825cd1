#include "transport/pxn.h"
#include "base/log.h"
#include "base/system.h"
#include "transport/gpu_trial.h"
#include "transport/p2p.h"
#include <stdatomic.h>
#include <string.h>

/* Gives the rank to which `sender` makes its test transfer, or NO_RANK if it has none to forward
 * to. The ranks of a host each try the next one's GPU. */
static int find_receiver(const struct placement *placement, int sender) {
    const struct plan *plan = placement->plan;
    int host = plan->hosts.of[sender], size = grouping_size(&plan->hosts, host);
    int channel = gpu_trial_first_channel(plan, TRIAL_FORWARDING);
    for (int step = 1; step < size; step++) {
        int other =
            plan->hosts
                .members[plan->hosts.start[host] + (plan->hosts.index[sender] + step) % size];
        if (!placement_has_nvlink(plan, sender, other)) continue;
        int receiver = gpu_trial_partner(plan, other);
        if (placement_find_forwarder(placement, sender, receiver, channel) != NO_RANK)
            return receiver;
    }
    return NO_RANK;
}

/* All ranks get the same answer. */
static bool has_sends_to_forward(const struct placement *placement) {
    const struct plan *plan = placement->plan;
    if (!plan->rdma_gigabytes_s || plan->hosts.largest > PLAN_MAX_RAILS) return false;
    for (int rank = 0; rank < plan->nranks; rank++)
        if (find_receiver(placement, rank) != NO_RANK) return true;
    return false;
}

/* The networks of aws-ofi-nccl, EFA and Slingshot, spread every flow over all their switches. */
static comm_result_t may_try(bool uses_gpu_direct, const struct member *me,
                             const struct network *network, const struct settings *settings) {
    if (settings->pxn == TRISTATE_OFF) return error_set(COMM_ERROR_USAGE, "COMM_PXN is off");
    if (!uses_gpu_direct) return error_set(COMM_ERROR_USAGE, "GPUDirect is not used");
    if (settings->pxn == TRISTATE_AUTO && strstr(network_name(network), "Libfabric"))
        return error_set(COMM_ERROR_USAGE, "the network has no rails");
    for (int i = 0; i < local_count(me); i++) {
        int other = local_rank(me, i);
        if (!placement_has_nvlink(me->plan, me->rank, other)) continue;
        if (p2p_visible_device(me->plan->facts[other].uuid) < 0)
            return error_set(COMM_ERROR_USAGE, "the GPU of rank %d is hidden", other);
        const struct nearest_nics *nics = &me->plan->facts[other].nics;
        for (int nic = 0; nic < nics->count; nic++)
            if (!network_has_nic(network, nics->names[nic]))
                return error_set(COMM_ERROR_SYSTEM, "%s cannot be used", nics->names[nic]);
    }
    return COMM_SUCCESS;
}

static comm_result_t meet_forwarders(struct placement *placement, const struct member *me) {
    struct passed_nics *all;
    COMM_TRY(SYSTEM_ALLOCATE(all, me->plan->nranks));
    all[me->rank] = placement->passed[true];
    comm_result_t result = bootstrap_all_gather(me->peers, all, sizeof *all);
    for (int i = 0; i < local_count(me); i++) {
        int device = p2p_visible_device(me->plan->facts[local_rank(me, i)].uuid);
        placement->forwarders[i] =
            (struct forwarder){device < 0 ? COMM_DEVICE_HOST : device, all[local_rank(me, i)]};
    }
    free(all);
    return result;
}

static comm_result_t add_links(struct gpu_trial *trial) {
    const struct member *me = trial->me;
    int channel = gpu_trial_first_channel(me->plan, TRIAL_FORWARDING);
    COMM_TRY(staging_reserve(&trial->staging, 1));
    for (int sender = 0; sender < me->plan->nranks; sender++) {
        int receiver = find_receiver(trial->placement, sender);
        if (receiver == me->rank) COMM_TRY(gpu_trial_add_link(trial, sender, channel, false));
        if (sender == me->rank && receiver != NO_RANK)
            COMM_TRY(gpu_trial_add_link(trial, receiver, channel, true));
    }
    return COMM_SUCCESS;
}

/* The forwarder has proved that its NIC reads its GPU. This proves that the driver lets another
 * process allocate there, and give that memory to the NIC. */
static comm_result_t try_forwarding(struct placement *placement, const struct member *me,
                                    struct network *network, comm_stream_t stream, int *objector) {
    COMM_TRY(meet_forwarders(placement, me));
    struct placement on_forwarders = *placement;
    on_forwarders.forwards = true;
    on_forwarders.passed[true] = (struct passed_nics){0};
    struct gpu_trial trial = {TRIAL_FORWARDING, me, network, stream, .placement = &on_forwarders};
    COMM_TRY(gpu_trial_run(&trial, add_links, objector));
    for (int i = 0; i < local_count(me) && trial.passed[true].count == 0; i++)
        placement->forwarders[i].device = COMM_DEVICE_HOST;
    return COMM_SUCCESS;
}

comm_result_t pxn_decide(struct placement *placement, bool uses_gpu_direct, const struct member *me,
                         struct network *network, const struct settings *settings,
                         comm_stream_t stream) {
    static const char direct[] = "sends between rails are not forwarded over NVLink";
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (!has_sends_to_forward(placement)) return COMM_SUCCESS;
    int objector;
    COMM_TRY(
        gpu_trial_find_objector(&objector, me, may_try(uses_gpu_direct, me, network, settings)));
    if (objector == me->rank) log_info(me->rank, "%s: %s", direct, error_message());
    if (objector != NO_RANK) return COMM_SUCCESS;
    COMM_TRY(try_forwarding(placement, me, network, stream, &objector));
    placement->forwards = objector == NO_RANK;
    if (objector == me->rank)
        (atomic_flag_test_and_set(&has_warned) ? log_info : log_warn)(
            me->rank, "%s, as a test transfer failed: %s", direct, error_message());
    if (placement->forwards && me->rank == 0)
        log_info(me->rank, "sends between rails are forwarded over NVLink");
    return COMM_SUCCESS;
}
