/* Runs operations that may fail, and checks what must hold whether they fail or not. */
#ifndef TESTS_SUPPORT_OUTCOME_H
#define TESTS_SUPPORT_OUTCOME_H

#include "batch.h"
#include "job.h"

struct outcome {
    comm_result_t result; /* a call's error, or else the communicator's at the end */
    int poisoned;         /* the number of outputs that are all 0xFF */
};

/* Issues a loaded batch (as one group if it has several trials, and on a GPU through a graph
 * if `replayed`), waits and clears it. Every output must be right, or after an error poisoned, or
 * after a refusal untouched; nothing else may change. */
struct outcome outcome_run(struct batch *batch, bool replayed);

/* Does the same, but on a GPU each trial goes to one of `streams` at random, plainly or as a graph,
 * with no wait between them. All are on one communicator, and none is a lone send or receive. */
struct outcome outcome_run_scattered(struct batch *batch, const comm_stream_t *streams,
                                     int stream_count, uint64_t random);

/* Adds an out-of-place float32 sum, or the like for other calls. */
struct trial *outcome_add(struct batch *batch, comm_t comm, enum call call, size_t count, int root);

/* Adds, loads and runs one call, not replayed. */
comm_result_t outcome_of(struct batch *batch, comm_t comm, enum call call, size_t count, int root);

/* Gives the factor for a test's time limits. It is 1 except under sanitizers and on simulated GPUs.
 */
int outcome_slowdown(void);

/* Reads a clock that all processes share. system_now_ms differs between processes. */
int64_t outcome_clock_ms(void);

/* Records the moment of the fault for all ranks, in the first word of rank->shared. */
void outcome_mark_fault(const struct rank *rank);

/* Gives that moment, or zero. */
int64_t outcome_fault_ms(const struct rank *rank);

/* Waits until `comm` has failed with `result` and `text`, within 2 s of the fault, and
 * checks that a later call fails likewise. */
void outcome_await(const struct rank *rank, comm_t comm, comm_result_t result, const char *text);

/* Runs `job` as processes. Successive calls take turns among one host, two hosts and a host for
 * each rank; from TEST_EFFORT=300, each call runs all three. */
void outcome_run_job(struct job job);

/* Does the same on hosts of two ranks each, with the hierarchical algorithms. */
void outcome_run_in_stages(struct job job);

#endif
