/* One rank's tokens for moe_perf, with a routing and results that any rank can work out. Each
 * expert returns its token as it is, and the values are small whole numbers, so every check is
 * exact. */
#ifndef BENCH_MOE_WORKLOAD_H
#define BENCH_MOE_WORKLOAD_H

#include "device.h"

struct moe_shape {
    comm_moe_config_t config; /* Every rank has max_tokens tokens. */
    int hot_percent;          /* This share of the choices is drawn among rank 0's experts. */
    bool quantises, uses_window;
};

struct moe_workload {
    struct moe_shape shape;
    const struct device *device;
    int rank, nranks;
    comm_t comm;
    comm_moe_t moe;
    comm_moe_sizes_t sizes;
    comm_moe_dispatch_t dispatch;
    comm_moe_combine_t combine;
    char *values, *narrow_values; /* Each token is a stretch of these. */
};

/* The caller has filled the fields up to `moe`, and frees that one itself. */
void moe_workload_open(struct moe_workload *workload);
void moe_workload_close(struct moe_workload *workload);

/* These two are as in struct subject. */
void moe_workload_prepare(const struct moe_workload *workload, uint64_t input_set);
uint64_t moe_workload_count_wrong(const struct moe_workload *workload, uint64_t input_set);

/* Gives the mean number of tokens that one rank sends to one other, rounded up. */
size_t moe_shape_tokens_per_pair(const struct moe_shape *shape, int nranks);

#endif
