/* Splits a communicator by colour. */
#ifndef COMM_COMMUNICATOR_SPLIT_H
#define COMM_COMMUNICATOR_SPLIT_H

#include "communicator/child.h"

/* Blocks. `child` is NULL for a rank without a colour. Afterwards `init` has the child's id. */
comm_result_t split_run(const struct child_request *child_request, comm_t child,
                        struct init_arguments *init);

#endif
