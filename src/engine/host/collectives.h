/* Runs the collectives of the host engine's list, one after another. */
#ifndef COMM_ENGINE_HOST_COLLECTIVES_H
#define COMM_ENGINE_HOST_COLLECTIVES_H

#include "engine/host/state.h"

/* Takes the steps that are ready, without blocking. Returns whether anything has moved. */
bool host_collectives_progress(struct host_engine *engine);

#endif
