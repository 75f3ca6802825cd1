/* Tears a communicator down when the program aborts or exits without destroying it. An exit also
 * writes the rest of the trace.
 *
 * Under COMM_LIKE_NCCL, a rank whose operations have ended leaves by an abort, or by an exit with
 * status 0, as it would by a destroy: only those operations fail that still need it. */
#ifndef COMM_COMMUNICATOR_TEARDOWN_H
#define COMM_COMMUNICATOR_TEARDOWN_H

#include "communicator/communicator.h"

/* For comm_abort, which holds `comm`: tells the other ranks that this one leaves in good order, if
 * its operations have ended. */
void teardown_at_abort(comm_t comm);

/* Makes the process's exit do the same for every communicator. */
void teardown_watch_exit(void);

#endif
