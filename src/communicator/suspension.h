/* Frees a communicator's GPU memory and takes it again, at the addresses that graphs have frozen.
 *
 * Links hold nothing between operations, so they simply start anew. */
#ifndef COMM_COMMUNICATOR_SUSPENSION_H
#define COMM_COMMUNICATOR_SUSPENSION_H

#include "communicator/communicator.h"

/* Called by every rank, and blocks. An error that has not broken `comm` leaves it as it was. */
comm_result_t suspension_set(comm_t comm, bool is_suspended);

size_t suspension_gpu_bytes(struct comm *comm);

/* The signals keep their memory, since peers have mapped it. */
size_t suspension_kept_gpu_bytes(struct comm *comm);

#endif
