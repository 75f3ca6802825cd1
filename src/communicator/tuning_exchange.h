/* Gives all ranks of a new communicator rank 0's tuning, if that is for their machine. */
#ifndef COMM_COMMUNICATOR_TUNING_EXCHANGE_H
#define COMM_COMMUNICATOR_TUNING_EXCHANGE_H

#include "collectives/tuning.h"
#include "communicator/state.h"

/* Every rank calls this before the plan is made. It sets comm->tuning and settings.tuning. A child
 * takes its parent's tuning, so a file that changes does not change a running job. */
comm_result_t tuning_exchange_run(struct comm *comm);

/* Once the plan is made, this says whether the tuning is followed. */
void tuning_exchange_log(const struct comm *comm);

/* The name by which the file knows a rank's GPU, or its processor if it has none. */
comm_result_t tuning_exchange_name_device(const struct gpu *gpu, char name[TUNING_NAME_BYTES]);

#endif
