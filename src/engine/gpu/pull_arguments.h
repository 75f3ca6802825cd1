/* What the GPU engine hands send_recv.cu for zero-copy; see kernels/pull.cuh. Shared with kernels.
 */
#ifndef COMM_ENGINE_GPU_PULL_ARGUMENTS_H
#define COMM_ENGINE_GPU_PULL_ARGUMENTS_H

#include <stdint.h>

/* A launch knows one window at most. */
struct gpu_pulls {
    /* By `sending`, a bit for each send that makes an offer, and each receive that may get one. */
    uint32_t transfers[2];
    uint64_t id, stride; /* of the window; the first is zero if there is none */
    const char *base;    /* Rank r's offsets count from base + r * stride, */
    const char *origin;  /* and those of this rank's own pointers from here. */
};

#endif
