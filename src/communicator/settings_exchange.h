/* Makes all ranks use the same values of the settings that shape what is on the wire. */
#ifndef COMM_COMMUNICATOR_SETTINGS_EXCHANGE_H
#define COMM_COMMUNICATOR_SETTINGS_EXCHANGE_H

#include "communicator/state.h"

/* Called by every rank. Some settings must be equal, and of the others the strictest value holds.
 */
comm_result_t settings_exchange_run(struct comm *comm);

#endif
