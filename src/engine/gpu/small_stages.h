/* Launches a small one-shot between hosts in kernels/small_stages.cu. */
#ifndef COMM_ENGINE_GPU_SMALL_STAGES_H
#define COMM_ENGINE_GPU_SMALL_STAGES_H

#include "engine/gpu/state.h"

bool gpu_fits_small_stages(const struct work *work, const struct plan *plan);

comm_result_t gpu_launch_small_stages(struct gpu_engine *engine, const struct work *work,
                                      cuda_function_t kernel);

#endif
