/* NCCL's calls for a communicator's life and for memory. */
#include "compat/compat.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

comm_result_t ncclGetVersion(int *version) {
    if (!version) return compat_fail(COMM_ERROR_ARGUMENT, "ncclGetVersion: the version is NULL");
    *version = COMPAT_VERSION;
    return COMM_SUCCESS;
}

comm_result_t ncclGetUniqueId(comm_unique_id_t *id) {
    COMPAT_TRY(compat_set_defaults());
    return compat_result(comm_get_unique_id(id));
}

/* Everything that comes before a communicator is made. */
static comm_result_t configure(comm_t *comm, comm_config_t *ours,
                               const struct compat_config *config) {
    if (comm) *comm = NULL;
    struct compat_config theirs = {.blocking = COMPAT_UNSET, .max_blocks = COMPAT_UNSET};
    COMPAT_TRY(compat_read_struct(&theirs, sizeof theirs, config));
    *ours = (comm_config_t)COMM_CONFIG_INIT;
    ours->name = theirs.name;
    ours->max_blocks = theirs.max_blocks == COMPAT_UNSET ? 0 : theirs.max_blocks;
    ours->network = theirs.network;
    ours->traffic_class = theirs.traffic_class > 0 ? theirs.traffic_class : 0;
    COMPAT_TRY(compat_set_defaults());
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    blocking = blocking ? strpbrk(blocking, "01") : NULL;
    ours->nonblocking = blocking ? *blocking == '0' : theirs.blocking == 0;
    return COMM_SUCCESS;
}

static comm_result_t init_rank(comm_t *comm, int nranks, const comm_unique_id_t *id, int rank,
                               const struct compat_config *config) {
    comm_config_t ours;
    COMPAT_TRY(configure(comm, &ours, config));
    return compat_result(comm_init_rank_config(comm, nranks, *id, rank, &ours));
}

comm_result_t ncclCommInitRank(comm_t *comm, int nranks, comm_unique_id_t id, int rank) {
    return init_rank(comm, nranks, &id, rank, NULL);
}

comm_result_t ncclCommInitRankConfig(comm_t *comm, int nranks, comm_unique_id_t id, int rank,
                                     struct compat_config *config) {
    return init_rank(comm, nranks, &id, rank, config);
}

/* An init that is aborted before it starts only tells the id's maker, wherever that is, to close
 * it. This runs on a thread of its own to stay out of the caller's group. */
static void *give_up_id(void *id) {
    comm_config_t config = {.size = sizeof config, .memory = COMM_MEMORY_HOST, .nonblocking = 1};
    comm_t comm;
    comm_group_start();
    comm_init_rank_config(&comm, 1, *(comm_unique_id_t *)id, 0, &config);
    comm_abort(comm);
    comm_group_end();
    return NULL;
}

/* Every rank has the same ids in the same order, so all meet at the first, and share the work of
 * giving up the rest. */
comm_result_t ncclCommInitRankScalable(comm_t *comm, int nranks, int rank, int id_count,
                                       comm_unique_id_t *ids, struct compat_config *config) {
    if (!ids || id_count < 1)
        return compat_fail(COMM_ERROR_ARGUMENT, "ncclCommInitRankScalable needs at least one id");
    comm_config_t ours;
    COMPAT_TRY(configure(comm, &ours, config));
    for (int i = 1; i < id_count && nranks > 0; i++) {
        if (i % nranks != rank || memcmp(&ids[i], &ids[0], sizeof *ids) == 0) continue;
        pthread_t thread;
        if (pthread_create(&thread, NULL, give_up_id, &ids[i]) == 0) pthread_join(thread, NULL);
    }
    return compat_result(comm_init_rank_config(comm, nranks, ids[0], rank, &ours));
}

comm_result_t ncclCommInitAll(comm_t *comms, int nranks, const int *devices) {
    COMPAT_TRY(compat_set_defaults());
    return compat_result(comm_init_all(comms, nranks, devices));
}

comm_result_t ncclCommSplit(comm_t comm, int color, int key, comm_t *child,
                            struct compat_config *config) {
    comm_config_t ours;
    COMPAT_TRY(configure(child, &ours, config));
    return compat_result(comm_split(comm, color, key, child, config ? &ours : NULL));
}

comm_result_t ncclCommRevoke(comm_t comm, int flags) {
    if (flags) return compat_fail(COMM_ERROR_ARGUMENT, "ncclCommRevoke: the flags must be 0");
    return comm ? compat_result(comm_revoke(comm)) : COMM_SUCCESS;
}

comm_result_t ncclCommShrink(comm_t comm, int *excluded, int count, comm_t *child,
                             struct compat_config *config, int flags) {
    comm_config_t ours;
    COMPAT_TRY(configure(child, &ours, config));
    if (count < 0 || flags & ~COMPAT_SHRINK_ABORT)
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclCommShrink: the count, %d, or the flags, %d, are not valid", count,
                           flags);
    if (flags & COMPAT_SHRINK_ABORT) COMPAT_TRY(compat_result(comm_revoke(comm)));
    return compat_result(comm_shrink(comm, excluded, count, child, config ? &ours : NULL));
}

comm_result_t ncclCommGetUniqueId(comm_t comm, comm_unique_id_t *id) {
    return compat_result(comm_get_grow_id(comm, id));
}

comm_result_t ncclCommGrow(comm_t comm, int nranks, const comm_unique_id_t *id, int rank,
                           comm_t *child, struct compat_config *config) {
    if (!comm && id) return init_rank(child, nranks, id, rank, config);
    comm_config_t ours;
    COMPAT_TRY(configure(child, &ours, config));
    if (!comm || rank != -1)
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclCommGrow: a member passes its communicator and rank -1, and a "
                           "newcomer passes the id and its new rank");
    return compat_result(comm_grow(comm, nranks, id, child, config ? &ours : NULL));
}

comm_result_t ncclCommFinalize(comm_t comm) {
    return comm ? compat_result(comm_finalize(comm)) : COMM_SUCCESS;
}

comm_result_t ncclCommDestroy(comm_t comm) { return compat_result(comm_destroy(comm)); }

comm_result_t ncclCommAbort(comm_t comm) { return compat_result(comm_abort(comm)); }

comm_result_t ncclCommGetAsyncError(comm_t comm, comm_result_t *state) {
    COMPAT_TRY(compat_result(comm_get_async_error(comm, state)));
    /* NCCL's callers wait for success after a revoke, and poll the parent of a shrink. */
    *state = *state == COMM_ERROR_REVOKED ? COMM_SUCCESS : compat_state(comm, *state);
    return COMM_SUCCESS;
}

comm_result_t ncclCommCount(comm_t comm, int *nranks) {
    return compat_result(comm_count(comm, nranks));
}

comm_result_t ncclCommUserRank(comm_t comm, int *rank) {
    return compat_result(comm_rank(comm, rank));
}

comm_result_t ncclCommCuDevice(comm_t comm, int *device) {
    return compat_result(comm_device(comm, device));
}

/* All that follows the devices is what the device API offers, and zero says that it is absent. */
comm_result_t ncclCommQueryProperties(comm_t comm, struct compat_properties *properties) {
    struct compat_properties ours = {0};
    COMPAT_TRY(compat_read_struct(&ours.header, sizeof ours.header, properties));
    if (ours.header.size < sizeof ours)
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclCommQueryProperties: the properties are NULL or too short");
    COMPAT_TRY(ncclCommUserRank(comm, &ours.rank));
    COMPAT_TRY(ncclCommCount(comm, &ours.nranks));
    COMPAT_TRY(ncclCommCuDevice(comm, &ours.device));
    ours.nvml_device = ours.device;
    memset(properties, 0, ours.header.size);
    *properties = ours;
    return COMM_SUCCESS;
}

comm_result_t ncclMemAlloc(void **pointer, size_t bytes) {
    return compat_result(comm_mem_alloc(pointer, bytes));
}

comm_result_t ncclMemFree(void *pointer) { return compat_result(comm_mem_free(pointer)); }

comm_result_t ncclCommSuspend(comm_t comm, int flags) {
    if (flags & ~COMPAT_SUSPEND_MEMORY)
        return compat_fail(COMM_ERROR_ARGUMENT, "ncclCommSuspend: the flags, %d, are not valid",
                           flags);
    return compat_result(flags ? comm_suspend(comm) : comm_mem_stats(comm, NULL, NULL, NULL));
}

comm_result_t ncclCommResume(comm_t comm) { return compat_result(comm_resume(comm)); }

comm_result_t ncclCommMemStats(comm_t comm, enum compat_statistic statistic, uint64_t *value) {
    if (!value || (unsigned)statistic > COMPAT_TOTAL)
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclCommMemStats: the value is NULL, or %d is no statistic", statistic);
    size_t releasable, fixed;
    int is_suspended;
    COMPAT_TRY(compat_result(comm_mem_stats(comm, &releasable, &fixed, &is_suspended)));
    *value = (uint64_t[]){[COMPAT_RELEASABLE] = releasable,
                          [COMPAT_IS_SUSPENDED] = is_suspended,
                          [COMPAT_FIXED] = fixed,
                          [COMPAT_TOTAL] = releasable + fixed}[statistic];
    return COMM_SUCCESS;
}

comm_result_t ncclCommRegister(comm_t comm, void *pointer, size_t bytes, void **handle) {
    comm_registration_t registration = NULL;
    comm_result_t result = comm_register(comm, pointer, bytes, handle ? &registration : NULL);
    if (handle) *handle = registration;
    return compat_result(result);
}

comm_result_t ncclCommDeregister(comm_t comm, void *handle) {
    return compat_result(comm_deregister(comm, handle));
}

/* Without the device API, a window is no more than a registration. */
comm_result_t ncclCommWindowRegister(comm_t comm, void *pointer, size_t bytes,
                                     comm_registration_t *window, int flags) {
    (void)flags;
    return compat_result(comm_register(comm, pointer, bytes, window));
}

comm_result_t ncclCommWindowDeregister(comm_t comm, comm_registration_t window) {
    return compat_result(comm_deregister(comm, window));
}
