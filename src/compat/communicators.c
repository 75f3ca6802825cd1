/* NCCL's calls for a communicator's life and for memory. */
#include "base/nccl_table.h"
#include "base/system.h"
#include "compat/config.h"
#include "compat/errors.h"
#include "compat/nccl_api.h"
#include "compat/registry.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

comm_result_t ncclGetVersion(int *version) {
    if (!version) return compat_fail(COMM_ERROR_ARGUMENT, "ncclGetVersion: the version is NULL");
    *version = COMPAT_VERSION;
    return COMM_SUCCESS;
}

comm_result_t ncclGetUniqueId(comm_unique_id_t *id) {
    COMM_TRY(compat_set_defaults());
    return compat_result(comm_get_unique_id(id));
}

/* Everything that comes before a communicator is made. */
static comm_result_t configure(comm_t *comm, comm_config_t *ours,
                               const struct compat_config *config) {
    if (comm) *comm = NULL;
    return compat_translate_config(ours, config);
}

static comm_result_t init_rank(comm_t *comm, int nranks, const comm_unique_id_t *id, int rank,
                               const struct compat_config *config) {
    comm_config_t ours;
    COMM_TRY(configure(comm, &ours, config));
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
    COMM_TRY(configure(comm, &ours, config));
    for (int i = 1; i < id_count && nranks > 0; i++) {
        if (i % nranks != rank || memcmp(&ids[i], &ids[0], sizeof *ids) == 0) continue;
        pthread_t thread;
        if (pthread_create(&thread, NULL, give_up_id, &ids[i]) == 0) pthread_join(thread, NULL);
    }
    return compat_result(comm_init_rank_config(comm, nranks, ids[0], rank, &ours));
}

comm_result_t ncclCommInitAll(comm_t *comms, int nranks, const int *devices) {
    COMM_TRY(compat_set_defaults());
    return compat_result(comm_init_all(comms, nranks, devices));
}

comm_result_t ncclCommSplit(comm_t comm, int color, int key, comm_t *child,
                            struct compat_config *config) {
    comm_config_t ours;
    COMM_TRY(configure(child, &ours, config));
    return compat_result(comm_split(comm, color, key, child, config ? &ours : NULL));
}

comm_result_t ncclCommRevoke(comm_t comm, int flags) {
    if (flags) return compat_fail(COMM_ERROR_ARGUMENT, "ncclCommRevoke: the flags must be 0");
    return comm ? compat_result(comm_revoke(comm)) : COMM_SUCCESS;
}

comm_result_t ncclCommShrink(comm_t comm, int *excluded, int count, comm_t *child,
                             struct compat_config *config, int flags) {
    comm_config_t ours;
    COMM_TRY(configure(child, &ours, config));
    if (count < 0 || flags & ~COMPAT_SHRINK_ABORT)
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclCommShrink: the count, %d, or the flags, %d, are not valid", count,
                           flags);
    if (flags & COMPAT_SHRINK_ABORT) COMM_TRY(compat_result(comm_revoke(comm)));
    return compat_result(comm_shrink(comm, excluded, count, child, config ? &ours : NULL));
}

comm_result_t ncclCommGetUniqueId(comm_t comm, comm_unique_id_t *id) {
    return compat_result(comm_get_grow_id(comm, id));
}

comm_result_t ncclCommGrow(comm_t comm, int nranks, const comm_unique_id_t *id, int rank,
                           comm_t *child, struct compat_config *config) {
    if (!comm && id) return init_rank(child, nranks, id, rank, config);
    comm_config_t ours;
    COMM_TRY(configure(child, &ours, config));
    if (!comm || rank != -1)
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclCommGrow: a member passes its communicator and rank -1, and a "
                           "newcomer passes the id and its new rank");
    return compat_result(comm_grow(comm, nranks, id, child, config ? &ours : NULL));
}

comm_result_t ncclCommFinalize(comm_t comm) {
    return comm ? compat_result(comm_finalize(comm)) : COMM_SUCCESS;
}

/* A destroy that is refused leaves the communicator, and with it the windows. */
comm_result_t ncclCommDestroy(comm_t comm) {
    comm_result_t result = compat_result(comm_destroy(comm));
    error_set_quiet(true);
    if (result == COMM_SUCCESS || comm_rank(comm, &(int){0}) != COMM_SUCCESS) registry_forget(comm);
    error_set_quiet(false);
    return result;
}

/* libcomm frees the windows once the kernels that may use them have ended. */
static comm_result_t abort_now(comm_t comm) {
    comm_result_t result = comm_abort(comm);
    registry_forget(comm);
    return result;
}

/* Under torchrun, PyTorch's watchdog thread answers an error or a timeout by aborting and then
 * ending the process. In between, released streams would let the main thread step and save with
 * NaN. */
static bool process_is_about_to_end(void) {
    char thread_name[16] = "";
    pthread_getname_np(pthread_self(), thread_name, sizeof thread_name);
    const char *mode = nccl_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING");
    if (!*mode) mode = nccl_variable("NCCL_ASYNC_ERROR_HANDLING");
    return strcmp(thread_name, "pt_nccl_watchdg") == 0 && strtol(mode, NULL, 10) == 1;
}

static void *abort_if_still_alive(void *comm) {
    enum { GRACE_US = 10 * 1000 * 1000 };
    system_sleep_us(GRACE_US);
    abort_now(comm);
    return NULL;
}

comm_result_t ncclCommAbort(comm_t comm) {
    pthread_t thread;
    if (!process_is_about_to_end() ||
        system_start_thread(&thread, "comm-abort", abort_if_still_alive, comm) != COMM_SUCCESS)
        return compat_result(abort_now(comm));
    pthread_detach(thread);
    return COMM_SUCCESS;
}

comm_result_t ncclCommGetAsyncError(comm_t comm, comm_result_t *state) {
    COMM_TRY(compat_result(comm_get_async_error(comm, state)));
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
    COMM_TRY(compat_result(comm_mem_stats(comm, &releasable, &fixed, &is_suspended)));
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
