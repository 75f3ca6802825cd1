/* What comm_all_reduce_norm reads and writes on one rank: its buffers, inputs and right result. */
#ifndef BENCH_NORM_WORKLOAD_H
#define BENCH_NORM_WORKLOAD_H

#include "library.h"

enum norm_scale { NORM_SCALE_NONE, NORM_SCALE_FIXED, NORM_SCALE_PER_TOKEN };

struct norm_workload {
    size_t tokens, hidden;
    enum norm_scale scale;
    struct call sum; /* Its send buffer has the summands, and its other the new residual. */
    struct device *device;
    char *residual, *weight, *normed;
    float *scales;
};

/* What each of a contender's two buffers must hold. */
size_t norm_workload_bytes(size_t tokens, size_t hidden, comm_type_t type);

/* Completes a workload whose shape, scale and type are set. */
void norm_workload_place(struct norm_workload *workload, const struct contender *contender,
                         int local);

comm_result_t norm_workload_call(const struct norm_workload *workload, comm_t comm);

/* Writes the inputs and poisons the outputs. Each `input_set` gives other inputs. */
void norm_workload_prepare(const struct norm_workload *workload, uint64_t input_set);

/* Without `has_norm`, the output is that of the all-reduce alone. */
uint64_t norm_workload_count_wrong(const struct norm_workload *workload, uint64_t input_set,
                                   bool has_norm);

#endif
