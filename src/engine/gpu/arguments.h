/* What the GPU engine hands its kernels, and the state that they keep in GPU memory. A graph
 * freezes arguments, so whatever changes from launch to launch is state. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_ARGUMENTS_H
#define COMM_ENGINE_GPU_ARGUMENTS_H

#include "base/fifo.h"
#include "base/trace.h"
#include "collectives/pattern_direct.h"
#include "collectives/zero_copy.h"

enum {
    WARP_THREADS = 32,
    BLOCK_THREADS = 512, /* or half as many */
    LINE_PAYLOAD_BYTES = 8,
    USUAL_DIRECT_RANKS = 8, /* the quickest code is for up to this many */
    MAX_BATCH = 12,         /* collectives in a launch */
};

struct __attribute__((aligned(16))) gpu_link {
    uint64_t slot, credit; /* the next slot, and at a sender the credit last seen */
    struct fifo_end end;
    int32_t peer;
    uint8_t used : 1;     /* by the running kernel, in its own copy */
    uint8_t labelled : 1; /* see fifo_stride */
    uint8_t depth;
    /* Logarithms of the bytes from one slot to the next, and the same for lines. The second is
     * zero if the link has none of its own. */
    uint8_t slot_shift, lines_shift;
};

/* How the blocks of the running kernel have ended; zero between kernels. */
struct gpu_exits {
    uint32_t clean, failed;
};

struct gpu_status {
    uint32_t blocks_done;      /* of all launches outside graphs: what another stream waits for */
    struct gpu_exits exits[2]; /* of collectives and of transfers, which may run side by side */
    struct {
        uint64_t kernels;
        uint32_t blocks;
    } ended[2]; /* the same two, for journal.ended */
    uint64_t fault_claimed, failure_noted;
    uint64_t waited_until_ns;
    uint32_t waited_us;          /* as in the journal */
    uint32_t traced;             /* records so far */
    uint64_t aborted, looked_at; /* the journal's abort word, and when it was last read */
};

struct gpu_rank {
    struct gpu_link *links; /* see gpu_link_index */
    uint64_t *sequences;    /* collectives done on each channel, then a word for each block of
                               transfers (adoption.cuh); all ones while a kernel has it */
    const struct route *routes;
    struct gpu_status *status;
    struct journal *journal;
    int32_t rank, nranks, ring_count, channels;

    uint32_t eager; /* the launch is not part of a graph */
    uint32_t has_proxy;
};

PORTABLE uint32_t gpu_link_index(int nranks, int channel, int peer, bool sending) {
    return (uint32_t)((channel * nranks + peer) * 2 + sending);
}

/* Works of one kind, algorithm, protocol and type. One with an offer or a gate is alone. */
struct gpu_collectives {
    struct gpu_rank me;
    int32_t count, channels; /* the most that any of them uses */
    bool tries_shortcut;     /* the work does, and the offer is a yes */
    const struct window *windows;
    struct offer offer;
    struct work works[MAX_BATCH];
};

/* One direct collective, with all that can be worked out beforehand. */
struct gpu_lone_direct {
    struct gpu_rank me;
    struct work work;
    struct phase phases[MAX_PHASES]; /* the last is empty in a one-shot */
    uint32_t spread_threads;         /* for each move, in a phase that has one for each peer */
    uint32_t spread_reciprocal;      /* 2^16 over as many warps, rounded up */
    bool is_gate;                    /* the collective itself is yet to run */
};

/* The beginning of the operations of a launch or, with none, their end. */
struct gpu_mark {
    struct gpu_rank me;
    struct trace_record *ring;
    uint64_t launched_ns;
    int32_t is_transfer, count;
    struct trace_subject subjects[MAX_BATCH];
};

struct gpu_transfer {
    struct transfer transfer;
    uint16_t first_block;  /* takes its channel 0 */
    uint16_t first_alike;  /* the first transfer of the list with the same peer */
    uint16_t widest_alike; /* in that one: the most channels that any of them uses */
};

/* A share of a launch's transfers, while the block that has adopted it works on another. */
struct gpu_parked_share {
    uint64_t starts[2][MAX_TRANSFERS]; /* of each transfer's next piece, by `sending` */
    int32_t next;                      /* the shares of one block form a ring */
};

struct gpu_transfers {
    struct gpu_rank me;
    int32_t counts[2]; /* by `sending` */
    /* Where a transfer waits for another: by gpu_passed_index, one more than the latest piece that
     * has been moved. It starts zeroed. */
    uint64_t *passed;
    struct gpu_parked_share *parked; /* one for each block */
    uint32_t block_limit;            /* of any launch */
};

/* The kernels' arguments are that, and then the receives and the sends. Each byte of them slows a
 * launch, so there is a kernel with room for only a few. */
enum { FEW_TRANSFERS = 16 };

PORTABLE uint32_t gpu_passed_index(int channel, bool sending, int entry) {
    return (uint32_t)((channel * 2 + sending) * MAX_TRANSFERS + entry);
}

PORTABLE size_t gpu_passed_bytes(int channels) {
    return gpu_passed_index(channels, false, 0) * sizeof(uint64_t);
}

#endif
