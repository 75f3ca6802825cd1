/* Runs the sends and receives of the host engine's list, all links side by side. */
#ifndef COMM_ENGINE_HOST_TRANSFERS_H
#define COMM_ENGINE_HOST_TRANSFERS_H

#include "engine/host/state.h"

/* Queues the list's transfers on their links, and opens those that are new. */
comm_result_t host_transfers_prepare(struct host_engine *engine, const struct task_list *list);

/* Moves a piece on each link that is ready, without blocking. Returns whether anything
 * has moved. */
bool host_transfers_progress(struct host_engine *engine);

#endif
