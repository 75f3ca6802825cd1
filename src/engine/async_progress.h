/* A thread that lets puts through the FIFOs end while their target makes no call.
 *
 * A rank's own waits deliver such puts, which is quick and takes no CUDA call. This thread steps in
 * only to accept a FIFO that the rank has not opened, and to empty one that has stayed full. */
#ifndef COMM_ENGINE_ASYNC_PROGRESS_H
#define COMM_ENGINE_ASYNC_PROGRESS_H

#include "engine/view.h"

struct async_progress;

/* Does nothing if the thread is running, or if the rank has no such FIFOs. */
comm_result_t async_progress_start(struct async_progress **progress, struct engine *engine);

/* Does nothing if it is not running. */
void async_progress_stop(struct async_progress **progress);

/* Makes one pass of that thread's work in the calling one, and empties every FIFO. */
comm_result_t async_progress_flush(struct engine *engine);

#endif
