/* Writes what a communicator's engine records to the file of COMM_TRACE, on a thread that all
 * communicators share. */
#ifndef COMM_COMMUNICATOR_TRACER_H
#define COMM_COMMUNICATOR_TRACER_H

#include "base/failure.h"
#include "base/trace.h"
#include "device/gpu.h"

struct tracer;

/* Call it in the GPU's context, once the rank table of `failure` is filled in. Close it after an
 * error too. */
comm_result_t tracer_open(struct tracer **opened, const char *pattern, const struct gpu *gpu,
                          const struct failure *failure);

/* These accept NULL. No kernel may be running at tracer_close. */
struct trace_record *tracer_ring(const struct tracer *tracer);
void tracer_flush(struct tracer *tracer);
void tracer_close(struct tracer *tracer);

#endif
