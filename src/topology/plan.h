/* From the facts of all ranks to paths, rails, rings, trees and sizes: a pure function, so that
 * every rank arrives at the same plan. */
#ifndef COMM_TOPOLOGY_PLAN_H
#define COMM_TOPOLOGY_PLAN_H

#include "base/fifo.h"
#include "base/settings.h"
#include "topology/facts.h"

enum {
    PLAN_MAX_DIRECT_RANKS = 32,
    PLAN_MAX_RAILS = 16,
    PLAN_MAX_CHILDREN = 3, /* two hosts below, and the next rank of the own host */
};

struct plan {
    int nranks, host_count;
    const struct rank_facts *facts; /* borrowed, by rank */
    bool on_gpu;
    bool networked;      /* some pair of ranks needs the network */
    bool forces_ring;    /* by COMM_ALGO, which zero-copy must not override */
    bool shares_buffers; /* every two ranks are allowed, and proven, to reach each other's memory */
    bool direct;         /* the direct patterns may be chosen, so every pair needs links */

    int ring_count;  /* channel c runs ring c % ring_count */
    int *rings;      /* ring_count orders of nranks ranks; data flows towards higher positions */
    int *parents[2]; /* of each rank in the two trees; -1 at the root */

    /* Where several hosts have equally many ranks, a rail is one rank of each host: those at the
     * same NIC. Rank rails[h * rail_count + r] is host h's on rail r. */
    int rail_count; /* or zero */
    int *rails, *rail_of;
    int chain_width;      /* rail_count if the ranks are numbered host by host, else one */
    int *host_parents[2]; /* the two trees over the hosts, which every rail follows */
    int most_nics;        /* that one rank uses; at least one */

    /* A thread block drives two channels, or both strands of one in a tree. */
    int blocks;            /* most an operation may use, the same on every rank; 1 on the host */
    int channels;          /* twice `blocks` */
    int transfer_channels; /* for sends and receives to one peer */
    int link_gigabytes_s;  /* what a rank's links carry together, and its blocks must exceed */

    /* The most that the links between any two ranks of a host hold; those of a ring; and those for
     * sends. Lines are zero where the latency protocol is of no use: on the host, and where all
     * links are pumped. */
    struct fifo_size local;
    uint32_t ring_slot_bytes, transfer_slot_bytes;
    struct fifo_size network;
    int network_channels; /* the most that a collective spreads over the network */

    /* Blocks that wait for a late rank must leave it half of a shared GPU: a matrix product may
     * need eight idle multiprocessors side by side. So either an operation keeps to
     * `waiting_blocks`, or all ranks but `early_ranks` first pass a gate, a kernel of one block. */
    int waiting_blocks, early_ranks;

    int *host_of;     /* by rank; hosts are numbered in the order of their lowest ranks */
    int *local_index; /* by rank: its place among the ranks of its host */
    int *members;     /* all ranks, by host and then by rank */
    int *host_start;  /* host h has members[host_start[h]] up to members[host_start[h + 1]] */
    int largest_host; /* most ranks on one host */
    int transports;   /* those that the settings allow */
    int p2p_level;

    enum path local_path;   /* the slowest step of a ring inside a host */
    enum path host_path;    /* the slowest between any two ranks of a host */
    enum path worst_path;   /* the slowest between any two ranks */
    int nvlink_gigabytes_s; /* that all rings together may take from a GPU; zero without NVLink */
    int rdma_gigabytes_s;   /* the same from a host; zero if some rank has no RDMA device */
    float rdma_hop_us;      /* from a send to its receive */
    const char *ring_reason, *tree_reason, *size_reason;
};

/* `settings` are those that the ranks have agreed on. */
comm_result_t plan_create(struct plan **plan, const struct rank_facts *facts, int nranks,
                          const struct settings *settings);
void plan_destroy(struct plan *plan);

static inline int plan_host_size(const struct plan *plan, int host) {
    return plan->host_start[host + 1] - plan->host_start[host];
}

static inline int *plan_ring(const struct plan *plan, int ring) {
    return plan->rings + (size_t)ring * plan->nranks;
}

static inline int plan_ring_position(const struct plan *plan, int ring, int rank) {
    int position = 0;
    while (plan_ring(plan, ring)[position] != rank) position++;
    return position;
}

/* The best path that the hardware has. */
enum path plan_path(const struct plan *plan, int a, int b);

/* The path that data takes, which is a worse one if the transport cannot use the best. */
enum path plan_taken_path(const struct plan *plan, int a, int b);

/* In each direction of the NVLinks that join the two GPUs without a switch. */
int plan_nvlink_gigabytes_s(const struct plan *plan, int a, int b);

/* Whether each of two ranks of a host can read and write the other's GPU memory. */
bool plan_has_peer_access(const struct plan *plan, int a, int b);

static inline int plan_allowed_transports(const struct plan *plan, int a, int b) {
    return plan->transports &
           ~(plan->facts[a].denied_transports | plan->facts[b].denied_transports);
}

/* TRANSPORT_P2P, TRANSPORT_SHM or TRANSPORT_NETWORK; the same in both directions. */
enum transport plan_transport(const struct plan *plan, int a, int b);

/* The RDMA device that `rank` should use on `channel`, or NULL for no preference. Every run of as
 * many channels as it has NICs takes each once, and so does each ring's part of `ring_count` such
 * runs. */
const char *plan_nic(const struct plan *plan, int rank, int channel);

/* Logs this rank's part of the plan at the info level. */
void plan_log(const struct plan *plan, int rank);

#endif
