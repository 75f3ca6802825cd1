/* The contents of a plan: hosts, domains, rails, rings, trees and sizes. plan.h makes one. */
#ifndef COMM_TOPOLOGY_PLAN_DATA_H
#define COMM_TOPOLOGY_PLAN_DATA_H

#include "base/fifo.h"
#include "base/settings.h"
#include "topology/grouping.h"
#include "topology/rank_facts.h"

enum {
    PLAN_MAX_DIRECT_RANKS = 32,
    PLAN_MAX_RAILS = 16,
    PLAN_NO_RAIL = -1,
    PLAN_MAX_CHILDREN = 3, /* In a tree these are two other hosts, and the next rank of the own. */
};

struct plan {
    int nranks;

    /* The ranks of a host share an operating system, and so descriptors, host memory and NICs.
     * Those of a domain need no network between them: it is a host, or several that NVLink joins.
     * The stages of hierarchical collectives run within a node: a domain, or some hosts of one that
     * has over PLAN_MAX_RAILS ranks. What is said of hosts for rails and stages holds for nodes. */
    struct grouping hosts, domains, nodes;

    const struct rank_facts *facts; /* borrowed, by rank */
    bool on_gpu;
    bool networked;      /* Some pair of ranks needs the network. */
    bool is_capped;      /* COMM_MAX_BLOCKS or the config limits the blocks. */
    bool forces_ring;    /* COMM_ALGO demands the ring, so zero-copy must not replace it. */
    bool shares_buffers; /* All ranks may reach each other's memory, and have proved that they can.
                          */
    bool direct;         /* The direct algorithms may be chosen, so every pair may need links. */

    int ring_count;  /* Channel c runs ring c % ring_count. */
    int *rings;      /* Each ring is an order of all ranks. Data flows towards higher positions. */
    int *parents[2]; /* each rank's parent in the two trees, or -1 at the top */

    /* A rail is one rank of each of several hosts: those at the same NIC. Rank
     * rails[h * rail_count + r] is host h's on rail r. Where hosts differ in size, the larger have
     * ranks left over, whose rail_of is PLAN_NO_RAIL. */
    int rail_count; /* It is zero without rails. */
    int *rails, *rail_of;
    int chain_width;      /* rail_count if the ranks are numbered host by host, else one */
    int *host_parents[2]; /* the two trees over the hosts, which every rail follows */
    int most_nics;        /* the most NICs that one rank uses, and at least one */

    /* Only rails between hosts that differ in size have these. Each host has a row for each
     * channel. It holds the host's ranks, filled up with -1 to nodes.largest; then the local index
     * of its rank on each rail; then a mask of those indices. `rails` is that of channel 0. */
    int *host_rows;
    int row_channels;      /* It is one if all channels have the same rows. */
    bool has_uneven_chain; /* The ranks are numbered host by host. chain_width is then unused. */

    /* A thread block drives two channels, or both directions of one in a tree. */
    int blocks;            /* the most that an operation may use; one in host memory */
    int channels;          /* twice `blocks` */
    int transfer_channels; /* the channels for sends and receives to one peer */
    int link_gigabytes_s;  /* A rank's links have this speed together. */
    /* Over RDMA, this many blocks fill the NICs in a hierarchical ring, and in one with a wire
     * type. */
    int rail_ring_blocks, wire_ring_blocks;

    /* The largest link between two ranks of a domain. Its line_bytes is zero where the latency
     * protocol is of no use: in host memory, and where all links are TCP links. */
    struct fifo_size local;
    uint32_t ring_slot_bytes;     /* the slots between neighbours in a ring */
    uint32_t transfer_slot_bytes; /* the slots for sends and receives within a domain */
    struct fifo_size network;     /* the largest link over the network */
    int network_channels;         /* the most that a collective spreads over the network */

    /* Blocks that wait for a late rank must leave it half of a shared GPU: a matrix product may
     * need eight idle multiprocessors side by side. So either an operation keeps to
     * `waiting_blocks`, or all ranks but `early_ranks` first pass a gate, a kernel of one block. */
    int waiting_blocks, early_ranks;

    int transports; /* those that the settings allow */
    int p2p_level;

    enum path local_path;   /* the slowest step of a ring inside a domain */
    enum path host_path;    /* the slowest between any two ranks of a domain */
    enum path worst_path;   /* the slowest between any two ranks */
    int nvlink_gigabytes_s; /* the NVLink speed that all rings together get from a GPU, or zero */
    int rdma_gigabytes_s; /* the same from a node's NICs, or zero if some rank has no RDMA device */
    float ring_spread; /* The rings get this many times as much, from the NICs of a whole domain. */
    float rdma_hop_us; /* the time from a send to its receive */
    const char *ring_reason, *tree_reason, *size_reason;
};

/* Whether some domain has several hosts. */
static inline bool plan_has_mnnvl(const struct plan *plan) {
    return plan->domains.count < plan->hosts.count;
}

/* Whether the domain of `rank` has. All its ranks then use p2p, and share memory by fabric handles.
 */
static inline bool plan_uses_mnnvl(const struct plan *plan, int rank) {
    return grouping_size(&plan->domains, plan->domains.of[rank]) >
           grouping_size(&plan->hosts, plan->hosts.of[rank]);
}

static inline size_t plan_host_rows_length(const struct plan *plan) {
    return (size_t)plan->row_channels * plan->nodes.count *
           (plan->nodes.largest + plan->rail_count + 1);
}

static inline int *plan_host_row(const struct plan *plan, int channel, int host) {
    size_t row = (size_t)(channel % plan->row_channels) * plan->nodes.count + host;
    return plan->host_rows + row * (plan->nodes.largest + plan->rail_count + 1);
}

static inline int *plan_ring(const struct plan *plan, int ring) {
    return plan->rings + (size_t)ring * plan->nranks;
}

static inline int plan_ring_position(const struct plan *plan, int ring, int rank) {
    int position = 0;
    while (plan_ring(plan, ring)[position] != rank) position++;
    return position;
}

#endif
