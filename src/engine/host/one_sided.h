/* Runs the puts, signals and waits of a list on the host. */
#ifndef COMM_ENGINE_HOST_ONE_SIDED_H
#define COMM_ENGINE_HOST_ONE_SIDED_H

#include "engine/host/state.h"

/* Neither blocks, and both return whether anything moved. All puts and signals must be done before
 * the list's other calls begin. */
bool host_puts_progress(struct host_engine *engine);
bool host_waits_progress(struct host_engine *engine);

/* Delivers the puts that have arrived through the FIFOs, and returns whether anything moved. The
 * engine is idle while no thread does that. */
bool host_engine_deliver(struct engine *base);
bool host_engine_is_idle(struct engine *base);

#endif
