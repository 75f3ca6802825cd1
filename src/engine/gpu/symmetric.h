/* Decides whether a collective takes the short path of kernels/symmetric.cuh. */
#ifndef COMM_ENGINE_GPU_SYMMETRIC_H
#define COMM_ENGINE_GPU_SYMMETRIC_H

#include "engine/gpu/arguments.h"
#include "transport/buffer_mappings.h"

/* Whether the short path is worth an offer for a work that is too small for the usual handshake. */
bool gpu_prefers_symmetric(const struct buffer_mappings *mappings, const struct work *work);

/* Gives zeros unless the work and this rank's buffers allow the short path. */
struct gpu_symmetric gpu_symmetric_part(const struct gpu_rank *me, const struct work *work,
                                        const struct offer *offer);

#endif
