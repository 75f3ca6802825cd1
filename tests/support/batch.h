/* A batch is several trials in one buffer. They are loaded with one copy, issued back to back, and
 * checked together.
 *
 * Outputs start poisoned and lie between guard bytes, and nothing but an output may change. */
#ifndef TESTS_SUPPORT_BATCH_H
#define TESTS_SUPPORT_BATCH_H

#include "rank.h"
#include "trial.h"

enum { BATCH_MAX_TRIALS = 1024 };

struct batch {
    struct rank *rank;
    char *buffer; /* a test may replace this memory while the batch is empty */
    size_t capacity, used;
    const char *context; /* names the batch in the report of a failure */
    bool in_rank_order;  /* applies to the trials that are added from now on */
    bool delays;         /* ranks sleep for a random time between calls */
    char *loaded, *fetched;
    int count;
    struct trial trials[BATCH_MAX_TRIALS];
};

struct batch *batch_create(struct rank *rank, size_t capacity);
void batch_destroy(struct batch *batch);

/* Gives the trial its buffers. A NULL `comm` adds nothing, for a rank that takes no part. */
struct trial *batch_add(struct batch *batch, comm_t comm, struct trial trial);

/* Adds the random trial that trial_draw makes. */
struct trial *batch_draw(struct batch *batch, comm_t comm, enum call call, comm_type_t type,
                         comm_op_t op, size_t count, uint64_t seed);

/* Writes inputs and poison. Each load brings new data. */
void batch_load(struct batch *batch);

/* Calls the trials in order on the rank's stream, through rank_issue. */
void batch_issue(struct batch *batch);

/* Waits for the rank's stream. */
void batch_check(struct batch *batch);

/* Checks that nothing at all was written. */
void batch_check_untouched(struct batch *batch);

void batch_clear(struct batch *batch);

/* These load, issue, check and clear the batch. The second issues its trials in one group. */
void batch_run(struct batch *batch);
void batch_run_grouped(struct batch *batch);

/* Runs each of the five collectives once, with about `count` elements, to show that `comm` works.
 * Communicators of one size need different seeds. */
void batch_exercise(struct batch *batch, comm_t comm, size_t count, uint64_t seed);

/* Calls `function`, whose first argument is a batch, under its own name in reports. A job is slow
 * to start on a GPU, so one job runs several scenarios. */
#define SCENARIO(function, ...) (batch_name(#function, __VA_ARGS__), function(__VA_ARGS__))
void batch_name(const char *context, struct batch *batch, ...);

#endif
