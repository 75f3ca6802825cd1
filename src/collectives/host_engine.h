/* Runs operations on host memory, in the calling thread. No step blocks, so one thread can drive
 * any number of operations and ranks. */
#ifndef COMM_COLLECTIVES_HOST_ENGINE_H
#define COMM_COLLECTIVES_HOST_ENGINE_H

#include "collectives/task.h"

struct host_engine;

/* Makes comm->host_engine, and asks for the links of the collectives. */
comm_result_t host_engine_create(comm_t comm);
void host_engine_destroy(struct host_engine *engine);

/* Returns when every list is done, or has failed and had its outputs poisoned. */
comm_result_t host_engine_run(const struct task_list *lists, int count);

#endif
