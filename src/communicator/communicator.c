#include "communicator/communicator.h"
#include "base/descriptors.h"
#include "base/log.h"
#include "base/system.h"
#include "device/resident.h"

enum { POLL_US = 50 };

/* Aborted kernels, or the work of a failed init, get this long to end, so that the memory is free
 * when the call returns. Otherwise each later init and close looks again, more briefly. */
enum { FIRST_SETTLE_MS = 250, LATER_SETTLE_MS = 20 };

/* Closed communicators whose memory a kernel or a graph may still use. */
static struct comm *_Atomic deferred_frees;

/* While a thread holds this, no communicator that `serves_kernels` begins to be freed. */
static pthread_mutex_t aborted_windows_lock = PTHREAD_MUTEX_INITIALIZER;

static bool serves_kernels(const struct comm *comm) {
    if (comm->user_kernels.state != USER_KERNELS_UNKNOWN)
        return comm->user_kernels.state == USER_KERNELS_AWAITED;
    return comm->aborted && windows_are_exposed(&comm->resources.windows);
}

comm_result_t communicator_create(comm_t *created) {
    struct comm *comm;
    COMM_TRY(handle_table_add(&comm));
    descriptors_reserve(INIT_DESCRIPTORS);
    pthread_mutex_init(&comm->registrations.lock, NULL);
    comm->gpu.device = COMM_DEVICE_HOST;
    comm->failure.rank = comm->rank = NO_RANK;
    comm->failure.rank_table = &comm->rank_table;
    comm->initialising = true;
    comm->references = 1;
    *created = comm;
    return COMM_SUCCESS;
}

static void free_resources(struct comm *comm) {
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    resources_destroy(&comm->resources);
    tracer_close(comm->tracer);
    resident_free(&comm->gpu, comm->journal, sizeof *comm->journal);
    if (comm->stream) cuda.stream_destroy(comm->stream);
    if (comm->kernels) resident_release(&comm->gpu, !comm->aborted);
    gpu_leave(&comm->gpu, scope);
    gpu_detach(&comm->gpu);
    free(comm->tuning);
    operators_free(&comm->operators);
    registrations_free(&comm->registrations);
    free(atomic_exchange(&comm->rank_table.identities, NULL));
    handle_table_retire(comm);
}

static bool gpu_is_idle(struct comm *comm) {
    if (!comm->stream || gpu_is_gone(&comm->gpu)) return true;
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    /* A failed init may have left work in the stream, and no engine. */
    bool idle = cuda.stream_query(comm->stream) != CUDA_NOT_READY &&
                (!comm->resources.engine || engine_is_idle(comm->resources.engine));
    gpu_leave(&comm->gpu, scope);
    return idle;
}

static void defer_free(struct comm *comm) {
    comm->next = deferred_frees;
    while (!atomic_compare_exchange_weak(&deferred_frees, &comm->next, comm)) continue;
}

/* Where the program has destroyed the context first, our handles in it mean nothing or something
 * else, so the communicator's memory is left as it is. */
static void free_or_defer(struct comm *comm, int settle_ms) {
    if (gpu_is_gone(&comm->gpu)) return;
    bool has_graphs = comm->resources.engine && engine_has_graphs(comm->resources.engine);
    pthread_mutex_lock(&aborted_windows_lock);
    bool is_in_use = has_graphs || serves_kernels(comm);
    pthread_mutex_unlock(&aborted_windows_lock);
    if (is_in_use || !communicator_settles(comm, system_now_ms() + settle_ms))
        defer_free(comm);
    else
        free_resources(comm);
}

void communicator_sweep(void) {
    struct comm *next = atomic_exchange(&deferred_frees, NULL);
    while (next) {
        struct comm *comm = next;
        next = comm->next;
        if (!handle_table_is_inherited(comm)) free_or_defer(comm, LATER_SETTLE_MS);
    }
}

void communicator_release_window(comm_t handle, comm_window_t window) {
    comm_t comm;
    pthread_mutex_lock(&aborted_windows_lock);
    if (handle_table_find(handle, &comm) == COMM_SUCCESS && serves_kernels(comm))
        windows_retire(&comm->resources.windows, window);
    pthread_mutex_unlock(&aborted_windows_lock);
    communicator_sweep();
}

static void release(struct comm *comm) {
    if (comm->journal) journal_abort(comm->journal);
    bootstrap_cancel_id(&comm->grow_id, "the communicator that was to grow has been freed");
    resources_disconnect(&comm->resources);
    bootstrap_leave(comm->peers);
    tracer_flush(comm->tracer);
    /* NCCL's callers do not destroy their windows after an abort. */
    if (comm->settings.like_nccl && serves_kernels(comm))
        user_kernels_watch(&comm->user_kernels, &comm->gpu, communicator_sweep);
    comm->released = true;
    free_or_defer(comm, FIRST_SETTLE_MS);
}

void communicator_drop(comm_t comm) {
    if (atomic_fetch_sub(&comm->references, 1) == 1) release(comm);
}

void communicator_close(comm_t comm) {
    if (!atomic_exchange(&comm->closed, true)) communicator_drop(comm);
}

static bool take_reference(struct comm *comm) {
    int references = atomic_load_explicit(&comm->references, memory_order_relaxed);
    while (references > 0 && !comm->closed)
        if (atomic_compare_exchange_weak(&comm->references, &references, references + 1))
            return true;
    return false;
}

comm_result_t communicator_hold(comm_t handle, comm_t *found) {
    COMM_TRY(handle_table_find(handle, found));
    struct comm *comm = *found;
    bool is_held = take_reference(comm);
    if (comm->handle != handle) { /* the memory has gone to another communicator meanwhile */
        if (is_held) communicator_drop(comm);
        *found = NULL;
    } else if (is_held) {
        return COMM_SUCCESS;
    } else {
        COMM_TRY(failure_check(&comm->failure));
    }
    return error_set(COMM_ERROR_USAGE, "the communicator has been destroyed");
}

comm_result_t communicator_hold_initialised(comm_t handle, comm_t *found) {
    COMM_TRY(communicator_hold(handle, found));
    struct comm *comm = *found;
    if (communicator_is_in_progress(comm) && pthread_equal(comm->deferred_by, pthread_self())) {
        const char *verb = comm->initialising ? "creates" : "suspends or resumes";
        communicator_drop(comm);
        return error_set(COMM_ERROR_USAGE,
                         "the open group %s the communicator. End the group before using it.",
                         verb);
    }
    while (communicator_is_in_progress(comm) && failure_result(&comm->failure) == COMM_SUCCESS)
        system_sleep_us(POLL_US);
    return COMM_SUCCESS;
}

comm_result_t communicator_check_usable(comm_t comm) {
    comm_result_t result = failure_check(&comm->failure);
    if (result != COMM_SUCCESS)
        return comm->revoked ? error_set(COMM_ERROR_REVOKED, "the communicator has been revoked")
                             : result;
    if (comm->is_suspended)
        return error_set(COMM_ERROR_USAGE, "the communicator is suspended. Resume it first.");
    return comm->finalized ? error_set(COMM_ERROR_USAGE, "the communicator has been finalized")
                           : COMM_SUCCESS;
}

comm_result_t communicator_hold_usable(comm_t handle, comm_t *found) {
    COMM_TRY(communicator_hold_initialised(handle, found));
    comm_result_t result = communicator_check_usable(*found);
    return result == COMM_SUCCESS ? result : communicator_return(*found, result);
}

void communicator_note_result(comm_t comm, comm_result_t result) {
    if (result != COMM_SUCCESS && result == failure_result(&comm->failure))
        comm->failure_is_known = true;
}

comm_result_t communicator_report(comm_t comm, comm_result_t result) {
    communicator_note_result(comm, result);
    const struct rank_table *previous = log_use_rank_table(&comm->rank_table);
    error_report(comm->rank, result);
    log_use_rank_table(previous);
    return result;
}

comm_result_t communicator_return(comm_t comm, comm_result_t result) {
    if (result != COMM_SUCCESS) communicator_report(comm, result);
    communicator_drop(comm);
    return result;
}

comm_result_t communicator_await_gpu(comm_t comm) {
    for (;; system_sleep_us(POLL_US)) {
        COMM_TRY(failure_check(&comm->failure));
        if (gpu_is_idle(comm)) return COMM_SUCCESS;
    }
}

comm_result_t communicator_drain(comm_t comm) {
    for (; comm->children_settled != comm->children_requested; system_sleep_us(POLL_US))
        COMM_TRY(failure_check(&comm->failure));
    COMM_TRY(communicator_await_gpu(comm));
    if (comm->resources.links.network) COMM_TRY(network_flush(comm->resources.links.network));
    return failure_check(&comm->failure);
}

bool communicator_settles(comm_t comm, int64_t end_ms) {
    for (; !gpu_is_idle(comm); system_sleep_us(POLL_US))
        if (system_now_ms() >= end_ms) return false;
    /* Without graph mixing, a graph may be running unseen. */
    return !(comm->config.no_graph_mixing && comm->resources.engine &&
             engine_has_graphs(comm->resources.engine));
}
