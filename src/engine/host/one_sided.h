/* Runs the puts, signals and waits of a list on the host. */
#ifndef COMM_ENGINE_HOST_ONE_SIDED_H
#define COMM_ENGINE_HOST_ONE_SIDED_H

#include "engine/host/state.h"

/* Neither blocks, and both return whether anything moved. All puts and signals must be done before
 * the list's other calls begin. */
bool host_puts_progress(struct host_engine *engine);
bool host_waits_progress(struct host_engine *engine);

/* These also return whether anything moved. The first is one pass of a wait for `peer`, and the
 * second fills the next slot of a put through the FIFO, if there is credit. */
bool host_wait_for(struct host_engine *engine, int peer);
bool host_put_part(struct host_engine *engine, int peer, struct comm_message whole,
                   const char *source, bool *is_done);

/* Delivers the puts that have arrived through the FIFOs, and returns whether anything moved. The
 * engine is idle while no thread does that. */
bool host_engine_deliver(struct engine *base);
bool host_engine_is_idle(struct engine *base);

#endif
