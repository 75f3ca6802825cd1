/* Lets a new communicator's ranks tell each other who they are, and what time it is. */
#ifndef COMM_COMMUNICATOR_IDENTITY_H
#define COMM_COMMUNICATOR_IDENTITY_H

#include "communicator/state.h"

/* Called by every rank. It fills in the rank table, and makes up a label if the config had no name.
 */
comm_result_t identity_exchange(struct comm *comm);

#endif
