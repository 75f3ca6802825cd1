/* Brings the settings of all ranks into line, as far as they shape what is on the wire. */
#ifndef COMM_COMMUNICATOR_AGREEMENT_H
#define COMM_COMMUNICATOR_AGREEMENT_H

#include "communicator/state.h"

/* Collective. Some must be the same; of others, the strictest holds. */
comm_result_t agreement_reach(struct comm *comm);

#endif
