/* What the GPU engine hands its kernels, and the state that they keep in GPU memory. A graph
 * freezes arguments, so whatever changes from launch to launch is state. Shared with kernels. */
#ifndef COMM_ENGINE_GPU_ARGUMENTS_H
#define COMM_ENGINE_GPU_ARGUMENTS_H

#include "base/fifo.h"
#include "base/trace.h"
#include "collectives/transfer.h"
#include "collectives/zero_copy.h"

enum {
    WARP_THREADS = 32,
    BLOCK_THREADS = 512, /* Some launches have half as many; see sharing.h. */
    LINE_PAYLOAD_BYTES = 8,
    FAST_DIRECT_RANKS = 8, /* The fastest code serves up to this many ranks. */
    MAX_BATCH = 12,        /* the most collectives in one launch */
};

struct __attribute__((aligned(16))) gpu_link {
    uint64_t slot, credit; /* the next slot, and at a sender the credit last seen */
    struct fifo_end end;
    int32_t peer;
    uint8_t used : 1;     /* The running kernel sets this in its copy when it uses the link. */
    uint8_t labelled : 1; /* see fifo_stride */
    /* These four serve network_lines.cuh. The latest clean_slots + 1 slots held nothing but lines
     * in the bytes of clean_class, unless that is zero. With sends_zeros, the sender has wiped
     * those bytes of the slot that it is filling, and must send them all. */
    uint8_t polls_lines : 1, sends_zeros : 1, clean_class : 2, clean_slots : 2;
    uint8_t depth;
    /* The base-2 logarithms of a slot's size in the bandwidth and in the latency protocol. The
     * second is zero if the link has no memory for the latency protocol. */
    uint8_t slot_shift, lines_shift;
};

/* How the blocks of the running kernel have ended; zero between kernels. */
struct gpu_exits {
    uint32_t clean, failed;
};

struct gpu_status {
    /* Counts the blocks that have ended, outside graphs. A call on another stream waits for it. */
    uint32_t blocks_done;
    /* Collectives and transfers may run side by side, so these two have an entry for each. */
    struct gpu_exits exits[2];
    struct {
        uint64_t in_graphs, outside_graphs; /* the kernels that have ended, as in the journal */
        uint32_t blocks;                    /* the number that have ended in the running kernel */
    } ended[2];
    uint64_t fault_claimed, failure_noted; /* Only the thread that sets one writes the journal. */
    uint64_t waited_until_ns;     /* Waits before this time are already counted in waited_us. */
    uint32_t waited_us;           /* as in the journal */
    uint32_t traced;              /* the number of trace records so far */
    uint64_t aborted, checked_at; /* a copy of the journal's abort word, and when it was made */
};

struct gpu_rank {
    struct gpu_link *links; /* see gpu_link_index */
    /* For each channel, the number of collectives that it has finished. Then follows a word for
     * each block of transfers (work_stealing.cuh). A word is all ones while a kernel has claimed
     * it. */
    uint64_t *sequences;
    const struct route *routes;
    struct gpu_status *status;
    struct journal *journal;
    int32_t rank, nranks, ring_count, channels;

    uint32_t eager; /* The launch is not part of a graph. */
    uint32_t has_proxy;
};

PORTABLE uint32_t gpu_link_index(int nranks, int channel, int peer, bool sending) {
    return (uint32_t)((channel * nranks + peer) * 2 + sending);
}

/* This rank's part of a work on the short path of symmetric.cuh. */
struct gpu_symmetric {
    uint32_t from, to; /* These have a bit for each rank. */
    uint32_t bytes;
    const char *input; /* Rank r's buffer has the part at this address plus r strides. */
    char *output;
    uint64_t input_stride, output_stride;
};

/* A launch of works that have the same kernel and links. A work that may use zero-copy, or that has
 * a gate, gets a launch to itself. */
struct gpu_collectives {
    struct gpu_rank me;
    int32_t count, channels; /* the number of works, and of the channels up to the last in use */
    bool tries_handshake;    /* This rank takes part in the handshake of zero_copy.h. */
    bool is_merged;          /* Some work has a merged_place; see merging.h. */
    uint8_t first_channels[MAX_BATCH];
    uint16_t tags[MAX_BATCH];
    const struct mapped_buffer *mappings;
    struct offer offer;
    struct gpu_symmetric symmetric;
    struct work works[MAX_BATCH];
};

/* A launch of direct_single.cuh. The host computes as much as it can beforehand. */
struct gpu_direct_single {
    struct gpu_rank me;
    struct work work;
    struct phase phases[MAX_PHASES]; /* In a one-shot, the last is empty. */
    uint32_t spread_threads; /* the threads for each move, in a phase that has one for each peer */
    uint32_t spread_reciprocal; /* 2^16 divided by the warps for each move, rounded up */
    bool is_gate; /* This is only the gate, and the collective runs in the next kernel. */
};

/* Records that `count` operations begin or, if `count` is zero, that those before have ended. */
struct gpu_trace_marker {
    struct gpu_rank me;
    struct trace_record *ring;
    uint64_t launched_ns;
    int32_t is_transfer, count;
    int32_t earlier; /* This many collectives of the coming launch are in earlier markers. */
    struct trace_subject subjects[MAX_BATCH];
};

struct gpu_transfer {
    struct transfer transfer;
    uint16_t first_block;   /* the block that takes its channel 0 */
    uint16_t first_to_peer; /* the first transfer of the list with the same peer */
    uint16_t most_channels; /* That first one holds the most channels of any to this peer. */
};

/* A share of a launch's transfers, while the block that has stolen it works on another share. */
struct gpu_parked_share {
    uint64_t starts[2][MAX_TRANSFERS]; /* of each transfer's next piece, by `sending` */
    int32_t next;                      /* The shares of one block form a circular list. */
};

struct gpu_transfers {
    struct gpu_rank me;
    int32_t counts[2]; /* by `sending` */
    /* NULL unless some transfer waits for another. At gpu_passed_index it holds one more than the
     * number of the latest piece that the channel has moved. It starts zeroed. */
    uint64_t *passed;
    struct gpu_parked_share *parked; /* one for each block */
    uint32_t block_limit;            /* the most blocks that any launch of transfers has */
};

/* The kernels' arguments are a gpu_transfers, followed by the receives and the sends. Each byte of
 * them slows a launch, so there is a kernel with room for only a few. */
enum { FEW_TRANSFERS = 16 };

PORTABLE uint32_t gpu_passed_index(int channel, bool sending, int entry) {
    return (uint32_t)((channel * 2 + sending) * MAX_TRANSFERS + entry);
}

PORTABLE size_t gpu_passed_bytes(int channels) {
    return gpu_passed_index(channels, false, 0) * sizeof(uint64_t);
}

#endif
