#include "communicator/finished.h"
#include "base/system.h"
#include <sys/param.h>

enum {
    /* Kernels that a failure has released end at once, unless other work is ahead of them. */
    RELEASED_KERNELS_MS = 200,
    ANSWER_MS = 2000, /* A GPU that other work holds up may not answer at all. */
    POLL_US = 50,
};

/* The engine asks the GPU by a copy on the communicator's own stream. */
static void await_answer(comm_t comm, int64_t end_ms) {
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    while (cuda.stream_query(comm->stream) == CUDA_NOT_READY && system_now_ms() < end_ms &&
           !(journal_is_blocked(comm->journal) && !journal_load(&comm->journal->abort)))
        system_sleep_us(POLL_US);
    gpu_leave(&comm->gpu, scope);
}

/* The first answer may be to an old question, so it takes two to be sure that the GPU is busy. */
static bool is_idle(comm_t comm) {
    if (!comm->gpu.context) return !journal_load(&comm->journal->is_running);
    int64_t now_ms = system_now_ms();
    bool is_released = journal_load(&comm->journal->abort);
    if (communicator_settles(comm, now_ms + (is_released ? RELEASED_KERNELS_MS : 0))) return true;
    for (int answers = 0; answers < 2; answers++) {
        await_answer(comm, now_ms + ANSWER_MS);
        if (communicator_settles(comm, 0)) return true;
    }
    return false;
}

/* A launch that has begun may yet fail, with all the collectives that it holds. */
static struct finished_counts count_own(comm_t comm) {
    const struct journal *journal = comm->journal;
    uint64_t started = journal_latest(journal).sequence;
    bool has_ended = is_idle(comm);
    if (has_ended && comm->gpu.context) started = journal_latest(journal).sequence;
    uint64_t first_failed = journal_load(&journal->first_failed),
             doubtful = has_ended ? 0 : journal_load(&journal->largest_launch);
    return (struct finished_counts){
        first_failed ? first_failed - 1 : started - MIN(started, doubtful), .started = started};
}

comm_result_t finished_compare(comm_t parent, comm_t child, struct finished_counts *counts) {
    uint64_t *all;
    COMM_TRY(SYSTEM_ALLOCATE(all, child->nranks));
    *counts = count_own(parent);
    counts->finished_on_all = all[child->rank] = counts->finished;
    comm_result_t result = bootstrap_all_gather(child->peers, all, sizeof *all);
    for (int rank = 0; rank < child->nranks; rank++)
        counts->finished_on_all = MIN(counts->finished_on_all, all[rank]);
    free(all);
    return result;
}

void finished_keep(comm_t parent, const struct finished_counts *counts) {
    bool has_failed = failure_result(&parent->failure) != COMM_SUCCESS;
    parent->at_shrink.finished_on_all = counts->finished_on_all;
    parent->at_shrink.finished = counts->finished;
    parent->at_shrink.started = has_failed ? UINT64_MAX : counts->started;
}

/* A shrink with a list may leave the communicator in use. The survivors' number holds until it has
 * gone on from there, which the end of a launch that fails with it does not show. */
uint64_t finished_count(comm_t comm) {
    if (comm->at_shrink.started == UINT64_MAX) return comm->at_shrink.finished_on_all;
    uint64_t own = count_own(comm).finished;
    bool has_failed = failure_result(&comm->failure) != COMM_SUCCESS;
    return own > (has_failed ? comm->at_shrink.started : comm->at_shrink.finished)
               ? own
               : comm->at_shrink.finished_on_all;
}
