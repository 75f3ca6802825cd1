/* Writes what a communicator's engine records to the file of COMM_TRACE, on a thread that all
 * communicators share. */
#ifndef COMM_COMMUNICATOR_TRACER_H
#define COMM_COMMUNICATOR_TRACER_H

#include "base/failure.h"
#include "base/trace.h"
#include "device/gpu.h"

struct tracer;

/* In the GPU's context, once the failure's roster is whole. Close it after an error too. */
comm_result_t tracer_open(struct tracer **opened, const char *pattern, const struct gpu *gpu,
                          const struct failure *failure);

/* These take NULL. The last must wait for running kernels. */
struct trace_record *tracer_ring(const struct tracer *tracer);
void tracer_flush(struct tracer *tracer);
void tracer_close(struct tracer *tracer);

#endif
