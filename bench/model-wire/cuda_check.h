/* Turns an error of the CUDA driver into a warning and a status of the plug-in. */
#ifndef BENCH_MODEL_WIRE_CUDA_CHECK_H
#define BENCH_MODEL_WIRE_CUDA_CHECK_H

#include "process.h"
#include <cuda.h>

static inline int cuda_check(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return NCCL_NET_OK;
    const char *text = NULL;
    cuGetErrorString(result, &text);
    process_warn("%s failed: %s", call, text ? text : "unknown error");
    return NCCL_NET_CUDA_ERROR;
}

#define CUDA_TRY(function, ...) WIRE_TRY(cuda_check(function(__VA_ARGS__), #function))

#endif
