/* Makes all ranks use the same values of the settings that shape what is on the wire. */
#ifndef COMM_COMMUNICATOR_AGREEMENT_H
#define COMM_COMMUNICATOR_AGREEMENT_H

#include "communicator/state.h"

/* Called by every rank. Some settings must be equal, and of the others the strictest value holds.
 */
comm_result_t agreement_reach(struct comm *comm);

#endif
