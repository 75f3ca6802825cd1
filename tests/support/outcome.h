/* Operations that may fail, and what must hold of them either way. */
#ifndef TESTS_SUPPORT_OUTCOME_H
#define TESTS_SUPPORT_OUTCOME_H

#include "batch.h"
#include "job.h"

struct outcome {
    comm_result_t result; /* of a call, or else of a communicator once the stream has drained */
    int poisoned;         /* outputs that are all 0xFF */
};

/* Issues a loaded batch (as one group if it has several trials, and on a GPU through a graph
 * if `replayed`), waits and clears it. Every output must be right, or after an error poisoned, or
 * after a refusal untouched; nothing else may change. */
struct outcome outcome_run(struct batch *batch, bool replayed);

/* The same, but on a GPU each trial goes to one of `streams` at random, plainly or as a graph, with
 * no wait between them. All are on one communicator, and none is a lone send or receive. */
struct outcome outcome_run_scattered(struct batch *batch, const comm_stream_t *streams,
                                     int stream_count, uint64_t random);

/* Adds an out-of-place float32 sum, or the like for other calls. */
struct trial *outcome_add(struct batch *batch, comm_t comm, enum call call, size_t count, int root);

/* Adds, loads and runs one call, not replayed. */
comm_result_t outcome_of(struct batch *batch, comm_t comm, enum call call, size_t count, int root);

/* What a test's time limits are multiplied by: 1, but for sanitizers and simulated GPUs. */
int outcome_slowdown(void);

/* A clock that all processes share, as they do not system_now_ms. */
int64_t outcome_clock_ms(void);

/* Records the moment of the fault for all ranks, in the first word of rank->shared. */
void outcome_mark_fault(const struct rank *rank);

/* Waits until `comm` has failed with `result` and `text`, within 2 s of the fault, and
 * checks that a later call fails likewise. */
void outcome_await(const struct rank *rank, comm_t comm, comm_result_t result, const char *text);

/* Runs `job` as processes. Successive calls take turns among one host, two hosts and a host for
 * each rank; from TEST_EFFORT=300, each call runs all three. */
void outcome_run_job(struct job job);

/* The same on hosts of two ranks each, with the hierarchical algorithms. */
void outcome_run_in_stages(struct job job);

#endif
