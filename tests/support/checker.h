/* Runs the steps of all ranks, flat or hierarchical, on symbols instead of numbers.
 *
 * Pipelines, one for each direction of a channel, block on bounded FIFOs that have one pipeline at
 * each end, so neither the results nor a deadlock depend on the schedule. Only a write over an
 * input that is still needed does; for that, the operation runs once forwards and once with
 * channels, directions and moves reversed. */
#ifndef TESTS_SUPPORT_CHECKER_H
#define TESTS_SUPPORT_CHECKER_H

#include "collectives/cursor.h"
#include "collectives/link_plan.h"

struct checked_operation {
    const struct plan *plan;
    const struct route *routes; /* routes_count for each rank */
    enum kind kind;
    int root;
    uint64_t total_bytes;
    struct variant variant;
    bool forwards_only;
    /* For planting bugs. */
    void (*spoil_step)(const struct cursor *at, struct step *step);
    void (*spoil_move)(const struct cursor *at, struct move *move);
};

/* Returns the first flaw in words, or NULL. */
const char *checker_run(const struct checked_operation *operation);

#endif
