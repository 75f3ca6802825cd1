/* The table of algorithms. A new one is a pattern, a kernel and a row. */
#ifndef COMM_COLLECTIVES_ALGORITHMS_H
#define COMM_COLLECTIVES_ALGORITHMS_H

#include "collectives/cost.h"

struct algorithm {
    const char *name;
    enum algorithm_family family; /* by which COMM_ALGO forces it */
    unsigned kinds;               /* a bit for each collective that it runs */
    enum pattern pattern;         /* which gives its links, and how many pieces each must hold */
    bool staged;
    const char *kernel;              /* the name of its file in kernels/ */
    int rdma_channels, tcp_channels; /* the most over a network, where each costs connections */
    pattern_demand *demand;
    bool (*can_run)(const struct plan *plan);
    bool (*is_candidate)(const struct plan *plan); /* when nothing forces it */
};

enum { ALGORITHM_COUNT = 11 };
extern const struct algorithm algorithms[ALGORITHM_COUNT];

/* A row, and a protocol to run it in. */
struct way {
    uint8_t algorithm;
    bool latency;
};

#endif
