/* The time that a collective takes, as it is really cut. A wrong figure costs time, never a bit. */
#ifndef COMM_COLLECTIVES_COST_H
#define COMM_COLLECTIVES_COST_H

#include "collectives/work.h"
#include "topology/plan.h"

/* The group that a pattern runs on: the world, or a rail, on which each host has one member. */
struct cost_group {
    float size, hosts, largest_host;
    enum path ring_path, any_path; /* the slowest between neighbours, and between any two */
    float crowding;                /* how many pairs share that second path at once */
    float tree_spread;             /* the share of the rings' links that two trees use */
};

/* What a pattern asks of its busiest member. */
struct demand {
    float local_hops, far_hops; /* one after another: inside a host, and on the path below */
    float further_peers;
    float volume; /* bytes over the busiest link, for each byte of the array */
    enum path path;
    float spread;
    bool streams; /* a piece need not wait for the one before to make all its hops */
};

typedef struct demand pattern_demand(const struct cost_group *group, enum kind kind);
pattern_demand cost_of_ring, cost_of_tree, cost_of_exchange, cost_of_one_shot, cost_of_two_shot,
    cost_of_chain;

/* For a work that has been cut. */
float cost_time_us(const struct plan *plan, const struct work *work, pattern_demand *demand_of);

/* Adds a send or receive to the time of a group's others in its direction, which starts at zero. */
void cost_add_transfer(const struct plan *plan, int rank, const struct transfer *transfer,
                       float *time_us);

#endif
