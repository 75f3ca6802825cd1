/* Runs the drop-in's own collective calls, which take several of libcomm's each. In a group they
 * are put off to its end, where those of different communicators run side by side. */
#ifndef COMM_COMPAT_DEFERRED_H
#define COMM_COMPAT_DEFERRED_H

#include "comm.h"
#include <stdbool.h>

typedef comm_result_t deferred_call_t(comm_t comm, const void *arguments);

/* Makes the call now, or in a group keeps a copy of its arguments. */
comm_result_t deferred_submit(deferred_call_t *call, comm_t comm, const void *arguments,
                              size_t bytes);

void deferred_start_group(void);

/* The outermost end makes the calls if `runs`, and else drops them. */
comm_result_t deferred_end_group(bool runs);

#endif
