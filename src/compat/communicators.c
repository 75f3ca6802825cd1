/* NCCL's calls for a communicator's life and for memory. */
#include "compat/compat.h"

comm_result_t ncclGetVersion(int *version) {
    if (!version) return compat_fail(COMM_ERROR_ARGUMENT, "ncclGetVersion: the version is NULL");
    *version = COMPAT_VERSION;
    return COMM_SUCCESS;
}

comm_result_t ncclGetUniqueId(comm_unique_id_t *id) {
    COMPAT_TRY(compat_apply_environment());
    return compat_result(comm_get_unique_id(id));
}

/* Everything that comes before a communicator is made. */
static comm_result_t configure(comm_t *comm, comm_config_t *ours,
                               const struct compat_config *config) {
    if (comm) *comm = NULL;
    struct compat_config theirs = {.blocking = COMPAT_UNSET, .max_blocks = COMPAT_UNSET};
    COMPAT_TRY(compat_read_struct(&theirs, sizeof theirs, config));
    *ours = (comm_config_t)COMM_CONFIG_INIT;
    ours->nonblocking = theirs.blocking == 0;
    ours->max_blocks = theirs.max_blocks == COMPAT_UNSET ? 0 : theirs.max_blocks;
    return compat_apply_environment();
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

/* Every rank has the same ids in the same order, so all meet at the first. */
comm_result_t ncclCommInitRankScalable(comm_t *comm, int nranks, int rank, int id_count,
                                       comm_unique_id_t *ids, struct compat_config *config) {
    if (!ids || id_count < 1)
        return compat_fail(COMM_ERROR_ARGUMENT, "ncclCommInitRankScalable needs at least one id");
    return init_rank(comm, nranks, &ids[0], rank, config);
}

comm_result_t ncclCommInitAll(comm_t *comms, int nranks, const int *devices) {
    COMPAT_TRY(compat_apply_environment());
    return compat_result(comm_init_all(comms, nranks, devices));
}

comm_result_t ncclCommSplit(comm_t comm, int color, int key, comm_t *child,
                            struct compat_config *config) {
    comm_config_t ours;
    COMPAT_TRY(configure(child, &ours, config));
    return compat_result(comm_split(comm, color, key, child, config ? &ours : NULL));
}

comm_result_t ncclCommFinalize(comm_t comm) {
    return comm ? compat_result(comm_finalize(comm)) : COMM_SUCCESS;
}

comm_result_t ncclCommDestroy(comm_t comm) { return compat_result(comm_destroy(comm)); }

comm_result_t ncclCommAbort(comm_t comm) { return compat_result(comm_abort(comm)); }

comm_result_t ncclCommGetAsyncError(comm_t comm, comm_result_t *state) {
    COMPAT_TRY(compat_result(comm_get_async_error(comm, state)));
    *state = compat_state(comm, *state);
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

comm_result_t ncclMemAlloc(void **pointer, size_t bytes) {
    return compat_result(comm_mem_alloc(pointer, bytes));
}

comm_result_t ncclMemFree(void *pointer) { return compat_result(comm_mem_free(pointer)); }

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
