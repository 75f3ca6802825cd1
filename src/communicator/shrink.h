/* Makes a communicator of the ranks that stay. */
#ifndef COMM_COMMUNICATOR_SHRINK_H
#define COMM_COMMUNICATOR_SHRINK_H

#include "communicator/child.h"

/* Blocks, and succeeds on all survivors or on none. Afterwards `init` has the child's id. */
comm_result_t shrink_run(const struct child_request *child_request, comm_t child,
                         struct init_arguments *init);

#endif
