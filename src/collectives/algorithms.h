/* The table of algorithms. A row holds all that differs between algorithms, so a new one is a
 * pattern header, a kernel file and a row. */
#ifndef COMM_COLLECTIVES_ALGORITHMS_H
#define COMM_COLLECTIVES_ALGORITHMS_H

#include "collectives/demand.h"
#include "collectives/step.h"
#include "topology/plan.h"

/* The functions of a pattern header; see step.h. */
struct pattern {
    const char *name;
    int (*own_port)(const struct route *route);
    /* The member behind a port, or -1. The links that a rank gets follow from this. */
    int (*peer)(const struct route *route, int port, bool sending);
    /* The number of steps for the cursor's piece. */
    int (*steps)(const struct cursor *at);
    /* Move `j` of the cursor's step. */
    struct move (*move)(const struct cursor *at, int j);
    /* The cursor's step, given any one of its moves. */
    struct step (*step)(const struct cursor *at, struct move move);
};

/* The limits within which a chunk is divided into pieces. */
struct piece_limits {
    uint64_t min_bytes; /* A shorter piece is not worth another channel. */
    uint32_t max_bytes;
    uint32_t message_bytes; /* An RDMA message costs as much time as moving this many bytes. */
    int channels, channel_multiple;
    uint64_t least_tiled_bytes; /* A longer part is rounded up to whole tiles. */
    uint64_t chunks_in_series;  /* The pieces of this many chunks are numbered as one series. */
};

/* A field whose name ends in `kinds` has a bit for each enum kind. Fields that are marked optional
 * may be left zero. */
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the fields are grouped by topic
struct algorithm {
    const char *name;
    const char *family; /* COMM_ALGO forces the algorithm by this word. */

    /* When it applies. */
    unsigned kinds;
    bool (*can_run)(const struct plan *plan);
    bool (*is_candidate)(const struct plan *plan); /* It competes when no setting forces one. */

    /* Its steps, and what they run on. */
    struct pattern pattern;
    enum route_kind route;
    enum stages stages;           /* Optional. In rank order, a step may have only one move. */
    unsigned two_direction_kinds; /* optional; see work.has_two_directions */
    unsigned stash_kinds;         /* optional; see stages.h */
    uint8_t parameter;            /* optional; see work.parameter */
    /* Optional: it folds from rank 0 to the last, and rounds narrow floats only at the end. */
    bool folds_in_rank_order;

    /* Optional: its sums cross between hosts in a wire type, which is then work.parameter. Only
     * COMM_WIRE_TYPE chooses such a row. */
    bool has_wire_type;

    /* Optional: within a node its data goes through the NVSwitch, and not through the links. Such a
     * row is chosen only on request or by a tuning file, and only for works that it takes. */
    bool uses_multicast;

    /* Its links. Over a network each channel costs connections, so their number is limited. */
    int rdma_channels, tcp_channels;
    int rdma_links; /* Optional: more channels are allowed while a rank sends on no more links. */
    /* Optional: how many pieces a slot behind one of the pattern's ports holds, if not one. */
    int (*pieces_per_slot)(int members, int port);

    /* Its partition. */
    unsigned chunked_kinds; /* Optional: these have a chunk for each rank, as an all-gather has. */
    bool latency_takes_block; /* Optional: a channel in the latency protocol gets a whole block. */
    /* Optional: the longest piece, if that is not `slot_bytes`, the size of the slots within a
     * host. Zero rules the protocol out. */
    uint32_t (*piece_limit)(const struct algorithm *row, const struct plan *plan, bool latency,
                            uint32_t slot_bytes);
    /* Optional: changes the limits, and sets the work's fields that only this pattern uses. */
    void (*adjust_partition)(struct work *work, const struct plan *plan,
                             struct piece_limits *limits);

    /* Its cost, for a work that has been partitioned. */
    struct demand (*demand)(const struct plan *plan, const struct cost_group *group,
                            const struct work *work);

    /* Its kernel. */
    const char *kernel;             /* the name of its file in kernels/ */
    const char *uneven_kernel;      /* With stages, this one runs on hosts that differ in size. */
    uint8_t rail_pattern;           /* enum rail_pattern, if that file is stages.cu */
    bool has_direct_single_kernels; /* Optional: see kernels/direct_single.cuh. */

    /* Optional: whether the work may run on registered buffers in place of its steps. The kernel
     * must then have the handshake of zero_copy.h. */
    bool (*allows_zero_copy)(const struct plan *plan, const struct work *work);
    bool sends_first; /* Unless the collective has a root, every rank sends before it receives. */
};

/* The NVSwitch loads and stores this many bytes at a time, at their multiples. */
enum { MULTICAST_ALIGNMENT = 16 };

enum { MAX_ALGORITHMS = 20 };
extern const struct algorithm algorithms[];
extern const int algorithm_count;

/* An algorithm, and a protocol to run it in. */
struct variant {
    uint8_t algorithm;
    bool latency;
};

static inline const struct algorithm *algorithm_of(const struct work *work) {
    return &algorithms[work->algorithm];
}

/* Whether the row's pattern runs on hosts that differ in size; see uneven_stages.h. */
static inline bool algorithm_is_uneven(const struct algorithm *row, const struct plan *plan) {
    if (row->stages == STAGES_IN_RANK_ORDER) return plan->has_uneven_chain;
    return row->stages == STAGES_BY_RAIL && plan->host_rows;
}

static inline const char *algorithm_kernel(const struct algorithm *row, const struct plan *plan) {
    return algorithm_is_uneven(row, plan) && row->uneven_kernel ? row->uneven_kernel : row->kernel;
}

/* The most ranks in one member of the group that the row's pattern runs on. */
static inline int algorithm_member_ranks(const struct algorithm *row, const struct plan *plan) {
    if (row->stages == STAGES_NONE) return 1;
    if (algorithm_is_uneven(row, plan)) return plan->nodes.largest;
    return row->stages == STAGES_BY_RAIL ? plan->rail_count : plan->chain_width;
}

/* The number of members in that group. */
static inline int algorithm_members(const struct algorithm *row, const struct plan *plan) {
    if (algorithm_is_uneven(row, plan)) return plan->nodes.count;
    return plan->nranks / algorithm_member_ranks(row, plan);
}

/* The pattern runs this many times side by side, each on a part of every chunk. */
static inline int algorithm_rails(const struct algorithm *row, const struct plan *plan) {
    return algorithm_is_uneven(row, plan) ? plan->rail_count : algorithm_member_ranks(row, plan);
}

/* Whether a work that has been partitioned is a one-shot between up to this many hosts, of up to as
 * many ranks, that is short enough for kernels/small_stages.cu. */
enum { SHORT_ONE_SHOT_WIDTH = 8 };
bool algorithm_is_short_one_shot(const struct work *work, const struct plan *plan);

/* Whether the row can do the work's type and operator. */
bool algorithm_takes(const struct algorithm *row, const struct work *work);

/* The bytes that cross a GPU's busier direction of NVLink, for each byte of the array, when the
 * NVSwitch serves `ranks` ranks. */
float algorithm_multicast_volume(enum kind kind, float ranks);

/* `family` is a value of settings.algorithm. */
bool algorithm_is_in_family(const struct algorithm *row, int family);

/* Sets the fields of `work` that follow from its kind and the variant, whatever its size. */
void algorithm_apply(struct work *work, const struct plan *plan, struct variant variant);

#endif
