/* Makes a communicator of the old ranks and some new ones. */
#ifndef COMM_COMMUNICATOR_GROW_H
#define COMM_COMMUNICATOR_GROW_H

#include "communicator/child.h"

/* Makes the id for the next grow, in place of any that `comm` has. */
comm_result_t grow_create_id(comm_t comm, comm_unique_id_t *id);

/* Blocks. `child` has its rank count, and `init` has the id that the caller passed, or zeros.
 * Afterwards it has the child's id. */
comm_result_t grow_run(const struct child_request *child_request, comm_t child,
                       struct init_arguments *init);

#endif
