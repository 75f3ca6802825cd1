/* What the GPU engine hands the kernel of pack.cu. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_PACK_ARGUMENTS_H
#define COMM_ENGINE_GPU_PACK_ARGUMENTS_H

#include "engine/gpu/arguments.h"

enum { PACKED_CALLS = 64, PACK_LOADS_A_THREAD = 4 };

/* One call's input on its way into the buffer, or its output on its way out. */
struct gpu_pack_copy {
    const char *from;
    char *to;
    uint32_t chunks, chunk_bytes, from_stride, to_stride;
    int32_t kept_chunk;  /* -1, or the one that an all-gather in place must not overwrite */
    uint32_t unit_bytes; /* 1, 2, 4 or 16, whichever the addresses and lengths allow */
};

struct gpu_pack {
    struct gpu_rank me;
    uint32_t blocks_each; /* for a copy */
    uint32_t unpacks;
    uint32_t finished; /* This many calls are added to the count of channel 0. */
    uint32_t started;  /* This many are entered in the journal. */
    uint64_t signatures[PACKED_CALLS + 1];
    int32_t roots[PACKED_CALLS + 1];
    struct gpu_pack_copy copies[PACKED_CALLS];
};

#endif
