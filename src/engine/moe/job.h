/* The state of a running MoE operation, which run.h explains. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_JOB_H
#define COMM_ENGINE_MOE_JOB_H

#include "engine/moe/call.h"

enum { MAX_STAGES = 12, TABLE_ROWS = 64, TABLE_LINKS = 512, NO_PEER = -1 };

/* How the blocks of a kernel share its work. It is zero between kernels. */
struct moe_progress {
    uint64_t closed[MAX_STAGES];
    uint64_t polling; /* It is one while a block polls the FIFOs. */
    uint32_t taken[MAX_STAGES], done[MAX_STAGES], entered[MAX_STAGES];
    uint32_t exits;
};

/* The addresses of a job. Row r has the links from r * width on. Any of them may be NULL. */
struct row_table {
    char *rows[TABLE_ROWS], *links[TABLE_LINKS];
    const float *row_scales[TABLE_ROWS];
    float *link_scales[TABLE_LINKS];
    float factors[TABLE_LINKS];
};

enum row_move {
    MOVE_NOTHING,
    MOVE_COPY,     /* each row to its links, with its scales */
    MOVE_QUANTISE, /* the same, but it makes 8-bit floats and their scales */
    MOVE_SUM,      /* each row becomes the sum of its links times their factors, in their order */
};

struct moe_job {
    enum row_move move;
    uint32_t rows, width, row_bytes, scale_count;

    /* After the move comes a put to `peer`, unless that is NO_PEER. If it has a turn, it goes after
     * `number` others, and its signal follows theirs. */
    int32_t peer;
    struct comm_message message;
    const char *source;
    uint64_t *turn, number;
    uint64_t slot;   /* The put has taken the FIFO's slots from this one on. */
    bool is_in_slot; /* The job writes its data straight into that slot. */
};

struct moe_stage {
    uint32_t items;                 /* With none, the stage is left out. */
    uint32_t extent, rows_per_item; /* The stage keeps these for its items. */
    bool closes; /* The block that ends the last item closes it, and others may wait for that. */
    bool fills_fifos; /* Some blocks skip it, so that later stages run beside it. */
};

struct moe_run {
    struct comm_threads threads;
    uint32_t blocks;
    const struct moe_launch *launch;
    struct row_table *table;
    const void *engine;

    /* The rest is for a dispatch or a combine. */
    uint64_t step, earlier_calls;
    uint32_t signature;
    bool needs_barrier;
};

/* An 8-bit float is the value times `multiplier`, and stands for itself times `scale`. */
struct quantisation {
    float multiplier, scale;
};

PORTABLE struct quantisation quantisation_of(float largest_magnitude, int float8) {
    const float least = 1e-30F, top = float8 == COMM_FLOAT8_E4M3 ? 448.0F : 57344.0F;
    float magnitude = largest_magnitude > least ? largest_magnitude : least;
    struct quantisation result = {top / magnitude, magnitude / top};
    return result;
}

#endif
