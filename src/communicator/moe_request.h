/* Creates a comm_moe_t, which is a window with a layout and two signals of its own. */
#ifndef COMM_COMMUNICATOR_MOE_REQUEST_H
#define COMM_COMMUNICATOR_MOE_REQUEST_H

#include "communicator/state.h"

/* Called by every rank in its context, and succeeds on all or on none. `result` says how the rank's
 * preparations went. */
comm_result_t moe_request_run(comm_t comm, const struct voter *voter, comm_result_t result,
                              const comm_moe_config_t *config, comm_window_t *handle);

#endif
