/* Decides whether a collective offers its buffers for zero-copy, and whether it then takes the
 * short path of kernels/symmetric.cuh. */
#ifndef COMM_ENGINE_GPU_SYMMETRIC_H
#define COMM_ENGINE_GPU_SYMMETRIC_H

#include "engine/gpu/state.h"

/* A work `is_alone` if it is not merged, and shares its launch with nothing, not even a norm. The
 * part is all zeros unless the offer is for the short path. */
struct offer gpu_make_offer(const struct gpu_engine *engine, const struct work *work, bool is_alone,
                            struct gpu_symmetric *part);

#endif
