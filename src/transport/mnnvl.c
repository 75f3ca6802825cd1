#include "transport/mnnvl.h"
#include "base/log.h"
#include "transport/gpu_trial.h"
#include <stdatomic.h>

/* The objector's reason is the pending message. It lies in how the cluster is set up, so only that
 * rank warns, and not if its process has seen such a fault before. */
static comm_result_t fall_back(struct rank_facts *facts, int nranks, int rank, int objector) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    for (int other = 0; other < nranks; other++) {
        if (facts[other].demands_mnnvl)
            return error_set(
                COMM_ERROR_SYSTEM,
                "NVLink between hosts does not work on rank %d: %s. To use the network, "
                "unset COMM_MNNVL or NCCL_MNNVL_ENABLE.",
                objector, error_message());
        facts[other].fabric.state = FABRIC_NONE;
    }
    if (rank != objector && facts[rank].process == facts[objector].process) return COMM_SUCCESS;
    bool is_first = !atomic_flag_test_and_set(&has_warned);
    if (rank == objector)
        (is_first ? log_warn : log_info)(
            rank, "NVLink between hosts does not work, so all ranks use the slower network: %s.",
            error_message());
    return COMM_SUCCESS;
}

static int first_in_state(const struct rank_facts *facts, int nranks, enum fabric_state state) {
    for (int rank = 0; rank < nranks; rank++)
        if (facts[rank].fabric.state == (int32_t)state) return rank;
    return NO_RANK;
}

comm_result_t mnnvl_check_facts(struct rank_facts *facts, int nranks, int rank) {
    int elsewhere = 1;
    while (elsewhere < nranks && facts[elsewhere].host == facts->host) elsewhere++;
    if (elsewhere == nranks) return COMM_SUCCESS;
    int objector = first_in_state(facts, nranks, FABRIC_UNKNOWN);
    if (objector != NO_RANK) {
        error_format("without NVML, its GPU's domain is unknown. Provide libnvidia-ml.so.1 (in a "
                     "container, by the driver capability \"utility\")");
        return fall_back(facts, nranks, rank, objector);
    }
    objector = first_in_state(facts, nranks, FABRIC_PENDING);
    if (objector == NO_RANK || first_in_state(facts, nranks, FABRIC_READY) == NO_RANK)
        return COMM_SUCCESS;
    error_format("its GPU has not joined the fabric. Check the section Fabric of `nvidia-smi -q`");
    return fall_back(facts, nranks, rank, objector);
}

comm_result_t mnnvl_check_transfers(struct rank_facts *facts, const struct member *me,
                                    const struct p2p *p2p, bool *have_passed) {
    *have_passed = true;
    if (!plan_has_mnnvl(me->plan)) return COMM_SUCCESS;
    int objector;
    COMM_TRY(gpu_trial_find_objector(
        &objector, me,
        *p2p->fabric_fault ? error_set(COMM_ERROR_CUDA, "%s", p2p->fabric_fault) : COMM_SUCCESS));
    *have_passed = objector == NO_RANK;
    return *have_passed ? COMM_SUCCESS : fall_back(facts, me->plan->nranks, me->rank, objector);
}
