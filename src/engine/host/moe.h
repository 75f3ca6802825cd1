/* Runs the dispatches, combines and all-to-all-vs of a list on the host, one after another. */
#ifndef COMM_ENGINE_HOST_MOE_H
#define COMM_ENGINE_HOST_MOE_H

#include "engine/host/state.h"

/* It never blocks, and returns whether anything moved. */
bool host_moe_progress(struct host_engine *engine);

void host_moe_poison(const struct task_list *list);

#endif
