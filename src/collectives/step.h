/* The terms in which a pattern describes an algorithm: routes, ports, steps and moves.
 *
 * A pattern runs on a group, whose members are ranks or hosts. It numbers a member's neighbours as
 * ports, and names sets of ports by bits. One port stands for the member's own buffers: the input
 * as a source, and the output as a target. A step waits for slots, makes its moves, and then sends
 * and releases slots.
 *
 * The pattern NAME is a header with five pure functions, which the kernels, the host engine and the
 * symbolic checker share: NAME_own_port, NAME_peer, NAME_steps, NAME_move and NAME_step. struct
 * pattern in algorithms.h describes them. Shared with kernels. */
#ifndef COMM_COLLECTIVES_STEP_H
#define COMM_COLLECTIVES_STEP_H

#include "collectives/work.h"

enum { MAX_PORTS = 32, TREE_PORTS = 4, TREE_COUNT = 2 };

/* A rank's position in a group, and in a ring or tree over that group. */
struct route {
    int32_t index, size; /* the rank's member, and the number of members */
    int32_t position;    /* in the ring; for ROUTE_RANK_ORDER, among the ranks of the member */
    /* The previous and the next member in a ring, or the children and then the parent in a tree.
     * Those that do not exist are -1. */
    int32_t neighbours[TREE_PORTS];
    /* Where members are hosts: this rank's rail or -1, and the number of rails. */
    int8_t rail, rail_count;
    /* These are zero unless the members are hosts that differ in size; see uneven_stages.h. */
    uint16_t local_index : 5, host_size : 5, largest_host : 5;
    /* A ring's ranks by position. If members are hosts, it is plan.rails or plan.host_rows. */
    const int32_t *ranks;
};

/* Each kind of route is the index of its first route in a rank's table. */
enum route_kind {
    ROUTE_WORLD_TREES = 0,                       /* the two trees over all ranks */
    ROUTE_RAIL_TREES = TREE_COUNT,               /* the two trees over the hosts */
    ROUTE_WORLD = ROUTE_RAIL_TREES + TREE_COUNT, /* all ranks, with no neighbours */
    ROUTE_RAIL,        /* the hosts, as a ring in the order of their numbers */
    ROUTE_RANK_ORDER,  /* runs of plan.chain_width consecutive ranks, with no neighbours */
    ROUTE_WORLD_RINGS, /* the plan.ring_count rings over all ranks */
};

PORTABLE bool route_is_tree(int kind) { return kind < ROUTE_WORLD; }

/* Which of the two trees a channel takes. A rank sends twice as much in one tree as in the other,
 * so each of its NICs must serve both. */
PORTABLE int work_tree(const struct work *work, int channel) {
    return (work->nics > 1 ? channel / work->nics : channel) % TREE_COUNT;
}

/* Where the rank's table has the route that a work takes on `channel`. */
PORTABLE int route_index(const struct work *work, int channel, int ring_count) {
    if (route_is_tree(work->route)) return work->route + work_tree(work, channel);
    bool takes_turns = work->route == ROUTE_WORLD_RINGS && ring_count > 1;
    return work->route + (takes_turns ? channel % ring_count : 0);
}

/* Where hosts differ in size, each channel has routes of its own, which follow the rings. This
 * turns a route_index below ROUTE_WORLD_RINGS into that of the channel's. */
PORTABLE int route_index_on_channel(int index, int channel, int ring_count) {
    return ROUTE_WORLD_RINGS * (1 + channel) + ring_count + index;
}

/* How far one direction of one channel has got. Directions progress independently. */
struct cursor {
    const struct work *work;
    const struct route *route;
    int channel, direction;
    uint64_t piece; /* It starts at `channel`, and the cursor is done at work->pieces. */
    int index;      /* the number of the pattern's step within the piece */
    int first_move; /* With stages, the current batch begins at this move of that step. */
    int stage;      /* enum stage */
    bool is_second; /* The piece is the second of a pair; see stages_next_step. */
};

/* The sets of ports in a step never include the own port. */
struct step {
    uint32_t await, release; /* A slot may be awaited in one step and released in a later one. */
    uint32_t fill, send; /* A slot may be filled over several steps, of which the last sends it. */
    uint32_t sent_bytes; /* This covers all that the moves write into any one slot. */
    uint32_t moves;      /* the number of its moves, which do not depend on each other */
    /* With stages, this is subtracted from a move's offsets for the slots within the host. */
    uint32_t host_offset;
};

/* A move folds its sources in the order of their ports, and writes the result to every target. */
struct move {
    uint32_t from, to;
    uint32_t bytes;
    uint32_t from_offset, to_offset; /* within slots */
    bool finishes;                   /* The fold is complete, so the divisor applies. */
    int32_t chunk;
    uint64_t piece;
    uint64_t input_offset, output_offset;
};

/* Where partial sums are wider than elements (work.widening), they arrive on the first port, so
 * that a fold starts with them, and leave on the last. */
enum { CARRY_IN_PORT = 0, CARRY_OUT_PORT = MAX_PORTS - 1 };

PORTABLE uint32_t port_bit(int port) { return 1U << port; }

PORTABLE bool work_reads_wide(const struct work *work, uint32_t from) {
    return work->widening > 1 && from & port_bit(CARRY_IN_PORT);
}

PORTABLE bool work_writes_wide(const struct work *work, uint32_t to) {
    return work->widening > 1 && to & port_bit(CARRY_OUT_PORT);
}

/* The move of one piece of one chunk. The last chunks of an array may be short or empty. */
PORTABLE struct move work_move(const struct work *work, int chunk, uint64_t piece, uint32_t from,
                               uint32_t to) {
    uint64_t start = piece * work->piece_bytes, before = chunk * work->chunk_bytes;
    uint64_t end = before + work->chunk_bytes;
    if (end > work->total_bytes) end = work->total_bytes;
    struct move move = {from,
                        to,
                        piece_length(before + start, end, work->piece_bytes),
                        0,
                        0,
                        false,
                        chunk,
                        piece,
                        chunk * work->input_stride + start,
                        chunk * work->output_stride + start};
    return move;
}

/* The step that consists of one move. */
PORTABLE struct step step_around(struct move move, int own_port) {
    uint32_t links = ~port_bit(own_port);
    struct step step = {
        move.from & links, move.from & links, move.to & links, move.to & links, move.bytes, 1, 0};
    return step;
}

#endif
