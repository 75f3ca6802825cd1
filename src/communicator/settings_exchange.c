#include "communicator/settings_exchange.h"
#include "base/log.h"
#include "base/nccl_variables.h"
#include "base/system.h"

struct rank_settings {
    int32_t algorithm, protocol, reproducible, infers_reproducible;
    int32_t transports, p2p_level, max_blocks, like_nccl;
    uint64_t unfollowed; /* the warnings about NCCL's variables that the rank has cause for */
    int32_t merges_groups, wire_type, nvls;
};

/* A rank that only infers reproducible mode from NCCL's variables need not agree with any other. */
static const char *first_difference(const struct rank_settings *a, const struct rank_settings *b) {
    if (a->algorithm != b->algorithm) return "COMM_ALGO";
    if (a->protocol != b->protocol) return "COMM_PROTO";
    if (a->wire_type != b->wire_type) return "COMM_WIRE_TYPE";
    if (a->infers_reproducible || b->infers_reproducible) return NULL;
    return a->reproducible != b->reproducible ? "COMM_REPRODUCIBLE" : NULL;
}

static int reach_of(int p2p_level) { return p2p_level == P2P_LEVEL_NVLINK ? -1 : p2p_level; }

/* Within a host, each pair decides for itself. A communicator has one network. */
static void merge_settings(struct settings *own, const struct rank_settings *other) {
    own->transports |= other->transports & ~TRANSPORT_NETWORK;
    own->transports &= other->transports | ~TRANSPORT_NETWORK;
    if (reach_of(other->p2p_level) < reach_of(own->p2p_level)) own->p2p_level = other->p2p_level;
    if (other->max_blocks > 0 && (own->max_blocks <= 0 || other->max_blocks < own->max_blocks))
        own->max_blocks = other->max_blocks;
    if (other->nvls != TRISTATE_AUTO && own->nvls != TRISTATE_OFF) own->nvls = other->nvls;
    own->reproducible |= other->reproducible;
    own->merges_groups &= other->merges_groups != 0;
    own->compares_bytes |= other->like_nccl;
}

/* Each warning comes from the lowest rank that has cause for it. */
static void warn(const struct comm *comm, const struct rank_settings *all) {
    const struct rank_settings *own = &all[comm->rank];
    uint64_t earlier = 0, anywhere = 0;
    bool is_first_without_verbs = !(own->transports & TRANSPORT_VERBS), has_any_verbs = false;
    for (int rank = 0; rank < comm->nranks; rank++) {
        bool has_verbs = all[rank].transports & TRANSPORT_VERBS;
        if (rank < comm->rank) earlier |= all[rank].unfollowed;
        if (rank < comm->rank && !has_verbs) is_first_without_verbs = false;
        anywhere |= all[rank].unfollowed;
        has_any_verbs |= has_verbs;
    }
    nccl_variables_warn(comm->rank, own->unfollowed & ~earlier, anywhere);
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (is_first_without_verbs && has_any_verbs && !atomic_flag_test_and_set(&has_warned))
        log_warn(comm->rank, "COMM_TRANSPORT rules out verbs here, and so for all ranks");
}

static comm_result_t compare(struct comm *comm, struct rank_settings *all) {
    struct settings *own = &comm->settings;
    all[comm->rank] = (struct rank_settings){
        own->algorithm,           own->protocol,   own->reproducible,
        own->infers_reproducible, own->transports, own->p2p_level,
        own->max_blocks,          own->like_nccl,  own->like_nccl ? nccl_variables_warnings() : 0,
        own->merges_groups,       own->wire_type,  own->nvls};
    COMM_TRY(bootstrap_all_gather(comm->peers, all, sizeof *all));
    own->denied_transports = ~own->transports & (TRANSPORT_P2P | TRANSPORT_SHM);
    for (int rank = 0; rank < comm->nranks; rank++) {
        const char *setting = first_difference(&all[0], &all[rank]);
        if (setting)
            return error_set(COMM_ERROR_USAGE,
                             "rank 0 and rank %d differ in %s, which must be the same on all ranks",
                             rank, setting);
        merge_settings(own, &all[rank]);
    }
    if (own->reproducible && own->wire_type != COMM_WIRE_EXACT)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_WIRE_TYPE rounds sums between hosts, so it cannot be combined with "
                         "reproducible mode. Turn one of them off.");
    warn(comm, all);
    return COMM_SUCCESS;
}

comm_result_t settings_exchange_run(struct comm *comm) {
    struct rank_settings *all;
    COMM_TRY(SYSTEM_ALLOCATE(all, comm->nranks));
    comm_result_t result = compare(comm, all);
    free(all);
    return result;
}
