/* A thread of the run, with the ranks that it drives and their devices. */
#ifndef BENCH_WORKER_H
#define BENCH_WORKER_H

#include "device.h"
#include "options.h"
#include "team.h"

struct buffers {
    void *send, *recv;
};

struct worker {
    const struct options *options;
    const struct team_member *member;
    int nranks, first_rank, local_ranks;
    int hosts;         /* real hosts, not emulated ones */
    int ranks_per_gpu; /* on the most crowded GPU; 0 on host memory */
    size_t buffer_bytes;
    uint64_t input_sets; /* how many have been used so far */
    struct device devices[MAX_LOCAL_RANKS];
    struct buffers buffers[MAX_LOCAL_RANKS];
};

void worker_open(struct worker *worker, const struct team_member *member,
                 const struct options *options);
void worker_close(struct worker *worker);

static inline bool worker_on_gpu(const struct worker *worker) { return worker->ranks_per_gpu > 0; }

/* Makes local rank `local`'s device current, and returns it. */
static inline struct device *worker_select(struct worker *worker, int local) {
    if (worker->local_ranks > 1) device_select(&worker->devices[local]);
    return &worker->devices[local];
}

/* Waits for the streams of all its ranks. */
void worker_wait(struct worker *worker);

/* Ends the run over bad usage that every worker finds. Only the first prints the message. */
void worker_usage_error(const struct worker *worker, const char *reason) __attribute__((noreturn));

#endif
