/* Splits a communicator by colour. */
#ifndef COMM_COMMUNICATOR_SPLIT_H
#define COMM_COMMUNICATOR_SPLIT_H

#include "communicator/child.h"

/* Blocks. `child` is NULL for a rank without a colour. Afterwards `entrance` has the child's id. */
comm_result_t split_run(const struct descent *descent, comm_t child, struct entrance *entrance);

#endif
