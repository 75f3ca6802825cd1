/* The terms in which an algorithm's row states its cost. cost.c turns them into time. */
#ifndef COMM_COLLECTIVES_DEMAND_H
#define COMM_COLLECTIVES_DEMAND_H

#include "topology/path.h"
#include <stdbool.h>

/* The group that a pattern runs on: all ranks, or a rail, on which each host has one member. */
struct cost_group {
    float size, hosts, largest_host;
    enum path ring_path; /* the slowest path between neighbours in a ring */
    enum path any_path;  /* the slowest path between any two members */
    float crowding;      /* This many pairs share `any_path` at once. */
    float tree_spread;   /* the share of the rings' links that two trees use */
};

/* What a pattern asks of its busiest member. */
struct demand {
    float local_hops;    /* a piece's hops inside a host, one after another */
    float far_hops;      /* the same over `path` */
    float further_peers; /* the peers that it serves beyond one in each hop, over all hops */
    float volume;        /* bytes over the busiest link, for each byte of the array */
    enum path path;
    float spread; /* the share of the rings' NVLinks and NICs that the traffic uses */

    bool is_pipelined;    /* A piece need not wait until the one before has made all its hops. */
    float fill_share;     /* Filling the pipeline adds this share to the time for the bytes. */
    bool has_few_slots;   /* It has no more slots than a ring, so they fit a shared GPU's cache. */
    bool steps_by_chunk;  /* Each step moves one chunk, so stages cannot batch several. */
    float saved_start_us; /* Its kernels start this much sooner than the usual ones. */
    bool starts_twice;    /* The first round takes twice as long. */
    bool restarts;        /* Every round takes as long as the first, with its start. */
};

#endif
