/* Counts the collectives that have finished well, on this rank and on all survivors of a shrink. */
#ifndef COMM_COMMUNICATOR_FINISHED_H
#define COMM_COMMUNICATOR_FINISHED_H

#include "communicator/communicator.h"

struct finished_counts {
    uint64_t finished, started; /* on this rank */
    uint64_t finished_on_all;
};

/* Compares the parent's counts among the ranks of `child`. */
comm_result_t finished_compare(comm_t parent, comm_t child, struct finished_counts *counts);

/* Makes them the answer of finished_count, once the shrink has succeeded. */
void finished_keep(comm_t parent, const struct finished_counts *counts);

/* As comm_finished_count. */
uint64_t finished_count(comm_t comm);

#endif
